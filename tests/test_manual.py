"""Every example and every snippet of the manual runs, with its sizes cut down."""

import ast
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from disco_trl import GDCConfig
from disco_trl.cli import main

pytestmark = pytest.mark.usefixtures("short_study")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"max_steps": 2, "per_device_train_batch_size": 8, "eval_samples": 16, "warm_start": False}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    """The fit stops at its first pool that is large enough to reach the goals."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("disco_trl.ebm.fitting.GOOD_ESS", 1.0)
    monkeypatch.setattr("disco_trl.ebm.fitting.WORKABLE_ESS", 1.0)
    monkeypatch.setattr("disco_trl.ebm.fitting.UNASKED_SAMPLES", 1)
    monkeypatch.setattr("disco_trl.ebm.fitting.DEPTH", 0.0)
    original = GDCConfig.__post_init__

    def shrunk(self):
        vars(self).update(SMALL, fit_samples=(self.fit_samples or 1024) // 16)
        original(self)

    monkeypatch.setattr(GDCConfig, "__post_init__", shrunk)


def run_example(monkeypatch, name, *flags):
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


EXAMPLES = {
    "occupations.py": (["--max_completion_length", "1"], "runs/occupations/_report/report.html"),
    "religion_bias.py": (["--max_completion_length", "3"], "runs/religion-bias/target.json"),
    "divergences.py": ([], "runs/divergences/divergences.png"),
    "sentiment_ppo.py": (["--max_steps", "1", "--batch_size", "4"], "runs/sentiment-ppo/model.safetensors"),
    "sentiment_with_moment.py": (["--max_completion_length", "3"], "runs/sentiment-with-moment/target.json"),
    "faithful_numerals.py": ([], "runs/faithful-numerals/target.json"),
    "die.py": (["--model", "shallow"], "runs/die/target.json"),
    "survey.py": (["--model", "shallow"], "runs/survey/target.json"),
    "chat_length.py": (["--fit_samples", "512"], "runs/chat-length/target.json"),
    "balanced_data.py": (["--prompts", "1"], "runs/balanced-data/reviews.jsonl"),
    "schema_records.py": (["--records", "2", "--max_tvd", "1"], "runs/schema-records/pets.jsonl"),
    "fit_corpus.py": (["--max_completion_length", "4", "--fit_samples", "32768"], "runs/fit-corpus/target.json"),
}


SLOW = {"chat_length.py", "divergences.py", "faithful_numerals.py"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in EXAMPLES])
def test_example(monkeypatch, name):
    flags, product = EXAMPLES[name]
    if "shallow" in flags:  # Listed answers can be learned by any weights, so one layer of the chat model will do.
        AutoModelForCausalLM.from_pretrained(CHAT, num_hidden_layers=1).save_pretrained("shallow")
        AutoTokenizer.from_pretrained(CHAT).save_pretrained("shallow")
    run_example(monkeypatch, name, *flags)
    assert Path(product).stat().st_size


@pytest.mark.slow
def test_the_code_examples(monkeypatch, capsys):
    run_example(monkeypatch, "code_model.py", "--max_steps", "120", "--files", "100")
    monkeypatch.setitem(SMALL, "eval_samples", 256)
    run_example(monkeypatch, "compilable_code.py")
    assert "syntax nodes" in capsys.readouterr().out


def test_examples_import_only_what_the_manual_shows():
    manual = "".join(page.read_text() for page in PAGES)
    for path in (ROOT / "examples").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("disco_trl"):
                assert node.module in ("disco_trl", "disco_trl.report", "disco_trl.ppo", "disco_trl.ppo_loop"), (
                    path.name
                )
                assert all(re.search(rf"\b{alias.name}\b", manual) for alias in node.names), path.name


def test_the_reference_is_current():
    for page, write in runpy.run_path(str(ROOT / "docs" / "reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / page).read_text() == write(), "Run python docs/reference.py"


def test_no_example_is_left_out():
    helpers = {"common.py", "reviews.py", "code_model.py", "compilable_code.py"}
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {*EXAMPLES, *helpers}


SNIPPETS = {snippet: page.name for page in PAGES for snippet in blocks(page, "python")}


@pytest.mark.parametrize("snippet", SNIPPETS, ids=SNIPPETS.get)
def test_python_snippet(snippet):
    names = {}
    exec(compile(snippet, SNIPPETS[snippet], "exec"), names)
    assert "trainer" not in names or names["trainer"].state.global_step == SMALL["max_steps"]


def test_command_line_snippets():
    lines = [line for page in PAGES for block in blocks(page, "bash") for line in block.splitlines()]
    commands = dict.fromkeys(line for line in lines if line.startswith("disco-trl"))
    few = ["--max_eval_samples", "64", "--num_completions", "1", "--max_completion_length", "1"]
    assert len(commands) == 4 and all(main([*shlex.split(command)[1:], *few]) == 0 for command in commands)


CONFIGS = {config: page.name for page in PAGES for config in blocks(page, "yaml")}


@pytest.mark.parametrize("config", CONFIGS, ids=CONFIGS.get)
def test_yaml_snippet(config):
    Path("job.yaml").write_text(config)
    command = ["sample", "--num_completions", "2"] if "output_file" in config else ["train", "--dry_run"]
    assert main([*command, "--config", "job.yaml"]) == 0
