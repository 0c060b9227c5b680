"""`disco-trl sample` loses nothing: no other file, no column, and no row when it is interrupted."""

import csv
import json
import sys
from pathlib import Path

import markov
import pytest
import tiny

from disco_trl.cli import main

JOB = {"model_name_or_path": "base", "dataset_name": "prompts.csv", "max_completion_length": 8, "use_cpu": True}
JOB |= {"features": {"a": "flaky:has_a"}, "moments": {"a": 0.5}, "num_completions": 300}
SCORER = """
import pathlib
def has_a(completions):
    if any(len(path.read_bytes()) > 9000 for path in pathlib.Path().glob("out.*")) and pathlib.Path("stop").exists():
        raise KeyboardInterrupt
    return ["a" in text for text in completions]
"""


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    markov.model(0.05).save_pretrained("base"), tiny.tokenizer(markov.WORDS).save_pretrained("base")
    Path("prompts.csv").write_text('prompt,id,completion\nlow,1,"two\nlines"\nhigh,2,=old\nlow,3,é\n')
    Path("flaky.py").write_text(SCORER)
    Path("job.yaml").write_text(json.dumps(JOB))


def sample(file, *flags):
    return main(["sample", "--config", "job.yaml", "--json", "--output_file", file, *flags])


def rows_of(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_interrupted_file_keeps_its_rows_and_goes_on(name, capsys):
    Path("stop").touch()
    assert sample(name) == 130 and 0 < len(first := rows_of(name)) < 900
    Path("stop").unlink()
    assert sample(name, "--moments", '{"a": 0.6}') == 2 and "another job" in capsys.readouterr().err
    Path(name).write_bytes(Path(name).read_bytes()[:-7])  # As after a kill in the middle of a row.
    assert sample(name) == 0
    rows, summary = rows_of(name), json.loads(capsys.readouterr().out)
    assert [row["id"] for row in rows] == [number for number in "123" for _ in range(300)]
    assert all(row in rows for row in first) and rows[0]["input/completion"] == "two\nlines"
    assert len({row["completion"] for row in rows[:300]}) > 230
    assert summary["moment/a"] == pytest.approx(sum(float(row["feature/a"] in (True, "True")) for row in rows) / 900)
    assert summary["accepted"] == 900 and {path.name for path in Path().glob("*out*")} - {"trainer_output"} == {name}


def test_no_file_is_replaced_unasked(capsys):
    Path("old.jsonl").write_text("mine\n")
    Path("link.csv").symlink_to("prompts.csv")
    before = Path("prompts.csv").read_bytes()
    assert sample("old.jsonl") == 2 and "--overwrite" in capsys.readouterr().err
    assert sample("link.csv", "--overwrite") == 2 and "inputs" in capsys.readouterr().err
    assert sample("old.jsonl", "--overwrite", "--moments", '{"a": 50}') == 2
    assert Path("old.jsonl").read_text() == "mine\n" and Path("prompts.csv").read_bytes() == before
    assert sample("old.jsonl", "--overwrite", "--num_completions", "1") == 0 and len(rows_of("old.jsonl")) == 3
    assert sample("old.jsonl", "--num_completions", "1") == 2


def test_an_interrupted_file_that_was_edited_is_left_alone():
    Path("stop").touch()
    assert sample("out.jsonl") == 130
    Path("stop").unlink()
    Path("out.jsonl").write_text(edited := Path("out.jsonl").read_text().replace("low", "LOW"))
    assert sample("out.jsonl") == 2 and Path("out.jsonl").read_text() == edited
