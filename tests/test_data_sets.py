"""Rows as a dataset: in Python, in a file, and on the Hub."""

import datetime
import io
import json
import sys
from collections import Counter
from pathlib import Path

import markov
import pyarrow.parquet
import pytest
import tiny
from datasets import Dataset, load_dataset
from huggingface_hub import DatasetCard, constants
from servers import Hub, Refusal, serving

from disco_trl import QRS
from disco_trl.cli import main

TOKEN = "hf_dummy_token"
JOB = {"model_name_or_path": "base", "dataset_name": "prompts.parquet", "max_completion_length": 8, "use_cpu": True}
JOB |= {"features": {"start": "starts:first"}, "moments": {"start": {"a": 0.5, "b": 0.25, "c": 0.25}}}
JOB |= {"num_completions": 300, "quota": True, "unique": True}
SCORER = """
import pathlib
def first(completions):
    if pathlib.Path("stop").exists() and any(pathlib.Path().glob(".out.*")):
        raise KeyboardInterrupt
    return [text.split()[0] for text in completions]
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    markov.model(0.3, 0.5).save_pretrained("base"), tiny.tokenizer(markov.WORDS).save_pretrained("base")
    Dataset.from_dict({"prompt": ["low", "high"], "day": [datetime.date(2020, 1, 2)] * 2}).to_parquet("prompts.parquet")
    Path("starts.py").write_text(SCORER)
    Path("job.yaml").write_text(json.dumps(JOB))
    return lambda *flags: main(["sample", "--config", "job.yaml", *flags])


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    hub.down = False
    with serving(
        lambda path, body: Refusal(403, "no") if hub.down and "commit" in path else hub(path, body)
    ) as hub.url:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


def test_to_dataset_keeps_every_column():
    rows = [{"prompt": "low", "a": "mine", "completion": "old"}, {"prompt": "high", "id": 2}]
    target = markov.target(0.5, features={"a": markov.A, "n": markov.COUNT}, constraints=["a"])
    ours = {"completion": " a", "a": True, "n": 1.0}
    assert QRS(target).sample(1, rows).to_dataset().to_list() == [
        {"prompt": "low", "input/a": "mine", "input/completion": "old", "id": None, **ours},
        {"prompt": "high", "input/a": None, "input/completion": None, "id": 2, **ours},
    ]


@pytest.mark.parametrize("kind, flags", [("parquet", []), ("jsonl", ["--moments_by", "prompt"]), ("csv", [])])
def test_an_interrupted_file_ends_with_exact_counts_and_no_repeat(job, kind, flags, capsys):
    Path("stop").touch()
    assert job("--output_file", f"out.{kind}", *flags) == 130
    Path("stop").unlink()
    assert job("--output_file", f"out.{kind}", *flags) == 0 and "Going on" in capsys.readouterr().err
    rows = load_dataset(kind.replace("jsonl", "json"), data_files=f"out.{kind}", split="train", cache_dir="cache")
    assert rows.column_names == ["prompt", "day", "completion", "feature/start"] and len(set(rows["completion"])) == 600
    assert Counter(rows["feature/start"]) == {"a": 300, "b": 150, "c": 150} and not any(Path().glob(".out*"))
    assert list(rows["prompt"]) == ["low"] * 300 + ["high"] * 300
    assert kind != "parquet" or set(rows["day"]) == {datetime.date(2020, 1, 2)}


@pytest.mark.filterwarnings("ignore:.*repeats")
def test_a_set_that_falls_short_fails_and_is_not_pushed(job, hub):
    flags = "--max_completion_length", "2", "--moments_by", "prompt", "--hub_dataset_id", "user/rows"
    assert job(*flags) == 1 and not hub.repositories["user/rows"]


def test_pushed_rows_have_a_card_with_their_own_counts(job, hub, capsys):
    flags = ["--num_completions", "10", "--output_file", "out.jsonl", "--hub_dataset_id", "user/rows"]
    hub.down = True
    assert job(*flags) == 2
    drawn, hub.down = sorted(Path("out.jsonl").read_text().splitlines()), False
    assert job(*flags) == 0 and sorted(Path("out.jsonl").read_text().splitlines()) == drawn
    files = hub.repositories["user/rows"]
    card = DatasetCard(files["README.md"].decode())
    rows = pyarrow.parquet.read_table(io.BytesIO(files[card.data.configs[0]["data_files"][0]["path"]]))
    assert rows["completion"].to_pylist() == [json.loads(line)["completion"] for line in open("out.jsonl")]  # noqa: SIM115
    assert "| a | 10 | 0.5 | 0.5 |" in card.text and "| Distinct completions | 20 |" in card.text
    assert str(Path.cwd()) not in card.content and TOKEN not in card.content
    assert job("--hub_dataset_id", "user/rows") == 2 and "already has files" in capsys.readouterr().err


def test_labels_stay_text_in_the_card(hub):
    target = markov.target(0.5, features={"tag": lambda completions: ["<img src=x> | [a](b)"] * len(completions)})
    QRS(target).sample(2, "low").push_to_hub("user/tags", target)
    card = hub.repositories["user/tags"]["README.md"].decode()
    assert "| &#60;img src=x&#62; &#124; &#91;a&#93;(b) | 2 | 1 |" in card
