import csv
import json
import os
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tiny
from datasets import Dataset

from disco_trl.cli import main
from disco_trl.cli.files import load_rows

pytestmark = pytest.mark.usefixtures("short_study")

WORDS = ["<s>", "</s>", "a", "b", "<script>alert(1)</script>", "=1+1"]
CONFIG = """
model_name_or_path: base
output_dir: run
dataset_name: prompts.csv
features:
  b: {type: keywords, words: {file: words.txt}}
  short: mine:short
  "$x^$<b>": {type: not, scorers: [{type: keywords, words: [no, a]}]}
moments: {b: 7e-1}
moments_by: kind
max_completion_length: 3
max_steps: 48
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    tiny.model().save_pretrained("base"), tiny.tokenizer(WORDS).save_pretrained("base")
    Path("job.yaml").write_text(CONFIG)
    Path("words.txt").write_text("\ufeffb\r\n\r\n")
    Path("prompts.csv").write_text("prompt,kind\na,x\nb a,y\n")
    Path("mine.py").write_text(
        "def short(completions, **columns):\n    return [len(text) < 4 for text in completions]\n"
    )


def run(capsys, command, *flags):
    status = main([command, "--config", "job.yaml", *flags])
    return status, *capsys.readouterr()


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_audit_train_sample_and_report_from_one_file(job, capsys):
    status, out, _ = run(capsys, "audit", "--check", "--json")
    assert status == 1 and {row["group"] for row in json.loads(out)["audit"]} == {None, "x", "y"}
    status, out, _ = run(capsys, "train", "--dry_run")
    assert status == 0 and "lambda" in out and "estimated_minutes" in out and not Path("run/target.json").exists()

    status, out, err = run(capsys, "train", "--json", "--tolerance", "0.08")
    assert status == 0 and json.loads(out)["verdict"].startswith("The target was met") and "kl_p_a" in err
    assert run(capsys, "train")[0] == 2 and Path("run/adapter_model.safetensors").exists()
    status, out, _ = run(capsys, "audit", "--check", "--tolerance", "0.08")
    assert status == 0 and "kl_p_pi" in out

    assert run(capsys, "sample", "--num_completions", "60", "--output_file", "out.csv")[0] == 0
    cells = [row["completion"] for row in csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())]
    assert (
        len(cells) == 120
        and any(cell.startswith("' =1+1") for cell in cells)
        and not any(c.lstrip().startswith("=") for c in cells)
    )
    _, out, _ = run(capsys, "sample", "--num_completions", "2", "--max_tvd", "0.2")
    assert sorted(json.loads(line)["prompt"] for line in out.splitlines()) == ["a", "a", "b a", "b a"]
    assert "another target" in run(capsys, "sample", "--moments", '{"b": 0.1}')[2]

    Path("run/_report/report.html").unlink()
    assert run(capsys, "report")[0] == 0
    page = Tags(Path("run/_report/report.html").read_text())
    assert "<script>alert(1)</script>" in page.text and not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    assert [attributes["src"][:14] for tag, attributes in page.tags if tag == "img"] == ["data:image/png"] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_step: 3", "Did you mean 'max_steps'"),
        ("max_steps: 3", "given twice"),
        ("temperature: warm", "invalid float value: 'warm'"),
        ("temperature: [1]", "takes one value"),
        ("constraints: bb", "Did you mean 'b'"),
        ("reward_funcs: mine:missing", "cannot be found"),
        ("prompts: [a]", "not both"),
        ("corpus: absent.txt", "not both"),
        ("run_name: !!python/object/apply:os.getcwd []", "not a valid config"),
        ("run_name: " + "[" * 5000, "not a valid config"),
        ("run_name: &a [*a, *a]", "unfolds"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_names_its_fault(job, capsys, line, message):
    Path("job.yaml").write_text(CONFIG + line)
    status, out, err = run(capsys, "train")
    assert (status, out) == (2, "") and message in err


def test_help_imports_nothing_heavy():
    script = "import sys; from disco_trl.cli import main; main(['train', '--help']); assert 'torch' not in sys.modules"
    assert (
        "usage: disco-trl"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


def test_every_option_has_help_and_a_misspelt_flag_a_suggestion(job, capsys):
    assert main(["--help-all"]) == 0 and "--lora_r" in capsys.readouterr().out
    assert "Did you mean 'lora_r'" in run(capsys, "train", "--lorar", "4")[2]


def test_ctrl_c_leaves_a_checkpoint_that_resumes(job, capsys):
    Path("mine.py").write_text(
        "import pathlib, time\n"
        "def short(completions, trainer_state, **columns):\n"
        "    if trainer_state.global_step == 3:\n"
        "        pathlib.Path('ready').touch(), time.sleep(2)\n"
        "    return [0] * len(completions)\n"
    )
    with subprocess.Popen(
        [sys.executable, "-m", "disco_trl", "train", "--config", "job.yaml"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while not Path("ready").exists() and process.poll() is None:
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGINT)
    assert process.returncode == 130 and len(list(Path("run").glob("checkpoint-*/trainer_state.json"))) == 1
    assert run(capsys, "train", "--resume_from_checkpoint", "last")[0] == 0 and Path("run/checkpoint-48").exists()


ROWS = [{"prompt": "NA", "kind": "007"}, {"prompt": 'one, "two"', "kind": "é"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,kind\nNA,007\n"one, ""two""",é\n'),
        ("a.CSV", '\ufeffPrompt ; KIND\r\nNA ; 007\r\n;\r\n\r\n"one, ""two""";é'),
        ("a.csv", 'My prompts,,\nprompt\n\n,prompt,kind,\n0,NA,007,\n,prompt,kind,\n1,"one, ""two""",é,\n'),
        ("a.tsv", 'prompt\tkind\nNA\t007\none, "two"\té\n'),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)).replace("prompt", "Prompt", 1) + "\n\n"),
        ("a.json", json.dumps(ROWS, indent=2)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(load_rows(str(tmp_path / name), ["prompt"], ["kind"])) == ROWS


def test_one_column_text_parquet_and_saved_datasets(tmp_path):
    (
        (tmp_path / "a.csv").write_text('prompt\nNA\n\none, "two"\n'),
        (tmp_path / "a.txt").write_text('NA\r\n\r\none, "two"'),
    )
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet"), Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for name in ("a.csv", "a.txt", "a.parquet", "saved"):
        assert list(load_rows(str(tmp_path / name), ["prompt"])["prompt"]) == [row["prompt"] for row in ROWS]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"text,kind\na,b", "no header row with a column 'prompt'"),
        ("a.csv", b"prompt,kind\none, two,b", "line 2, has a value under no heading"),
        ("a.csv", b"prompt,kind\na,b\nTotal: 1", "line 3, has fewer values"),
        ("a.csv", b"prompt,kind\n,b", "line 2, has no 'prompt'"),
        ("a.csv", b'prompt,kind\n"a,b\nc,d', "unclosed quote"),
        ("a.csv", "prompt\né".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n{"promt": "b"}', "line 2, has no 'prompt'.*'promt'"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2"),
        ("a.xlsx", b"", "Save it as"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        load_rows(str(tmp_path / name), ["prompt"])
