"""No call replaces a file that it was not told to replace, or takes an earlier run's for its own."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from disco_trl import Target
from disco_trl.cli import main
from disco_trl.lm.loading import load_model
from disco_trl.training import checkpoints, folders

pytestmark = pytest.mark.usefixtures("short_study")

QUICK = {"max_steps": 2, "fit_samples": 256, "eval_samples": 64, "per_device_train_batch_size": 8}
JOB = {"model_name_or_path": "base", "output_dir": "run", "prompts": ["a"], "max_completion_length": 3, **QUICK}
JOB |= {"features": {"b": {"type": "keywords", "words": ["b"]}}, "moments": {"b": 0.5}, "use_cpu": True}
JOB |= {"max_eval_samples": 64, "logging_steps": 1}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    tiny.model("llama").save_pretrained("base"), tiny.tokenizer().save_pretrained("base")


def command(name, **changes):
    Path("job.yaml").write_text(json.dumps(JOB | changes))
    return main([name, "--config", "job.yaml"])


def make(folder="run", model="base", lora=True, **changes):
    adapter = {"peft_config": LoraConfig(r=2, target_modules=["q_proj"])} if lora else {}
    settings = {"features": {"b": tiny.HAS["b"]}, "moments": {"b": 0.5}, "save_strategy": "steps", **QUICK}
    return tiny.trainer(folder, model, ["a"], adapter, **settings | {"learning_rate": 0.02} | changes)


def saved(*arguments, **changes):
    trainer = make(*arguments, **changes)
    trainer.train(), trainer.save_model()
    return trainer


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plant(files):
    for name in files:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("mine")
    return dict.fromkeys(files, b"mine")


def as_released():
    """Release 0.3 kept no lists, and recorded the base as it was spelled."""
    for file in Path("run").rglob(folders.LIST):
        file.unlink()
    for file in Path("run").rglob("*.json"):
        file.write_text(file.read_text().replace(str(Path("base").resolve()), "base"))


def same_scores(first, second):
    return torch.allclose(*(tiny.log_probs(model, space=tiny.ALL[::12]) for model in (first, second)), atol=1e-4)


@pytest.mark.parametrize("spelling", ["base", "./base/", "base/../base", "link", "files"])
def test_the_base_is_never_replaced(spelling, capsys):
    Path("link").symlink_to("base")
    shutil.copytree("base", "files", copy_function=lambda source, to: Path(to).symlink_to(Path(source).resolve()))
    before = contents("base")
    assert command("train", model_name_or_path=spelling, output_dir="base", overwrite=True) == 2
    assert "which this run starts from" in capsys.readouterr().err
    trainer = make(model=spelling)
    for save in (trainer.save_model, trainer.save_merged):
        with pytest.raises(FileExistsError, match="starts from"):
            save("base")
    assert contents("base") == before


@pytest.mark.parametrize(("start", "output"), [("run", "run"), ("run", "base"), ("run/checkpoint-2", "run")])
def test_nor_an_adapter_that_a_run_starts_from_nor_its_base(start, output):
    saved()
    before = contents("run"), contents("base")
    assert command("train", model_name_or_path=start, output_dir=output, overwrite=True, use_peft=False) == 2
    with pytest.raises(FileExistsError, match="starts from"):
        make(model=start, lora=False).create_model_card()
    assert (contents("run"), contents("base")) == before


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "config.json", "target.json", "special_tokens_map.json", "checkpoint-9/optimizer.pt"]
)
def test_a_users_file_in_the_way_stops_the_run_before_the_fit(name):
    mine, trainer = plant([name]), make()
    with pytest.raises(FileExistsError, match=name.split("/")[0]):
        trainer.train()
    assert contents("run") == mine and not trainer.target.report.groups


def test_rotation_cannot_reach_a_users_folder_and_their_copy_of_the_tokenizer_may_stay():
    mine = plant(["checkpoint-best/notes.txt"])
    with pytest.raises(FileExistsError, match="checkpoint-best"):
        make(save_total_limit=1).train()
    trainer = make()
    trainer.processing_class.save_pretrained("run")
    trainer.train(), trainer.save_model()
    assert mine.items() <= contents("run").items() and Path("run/tokenizer.json") not in folders.ours(Path("run"))


@pytest.mark.parametrize("released", [False, True])
def test_overwrite_removes_the_earlier_run_and_only_that(released):
    assert command("train", max_steps=4, save_steps=3) == 0
    if released:
        as_released()
    mine = plant(["README.md", "figures/mine.png", "vocab.txt", "checkpoint-3/notes.txt", "samples.jsonl"])
    before = contents("run")
    assert command("train") == 2
    assert command("train", overwrite=True, moments={"b": 0.4}, features={"b": "os:getpid"}) == 2
    assert contents("run") == before
    with pytest.warns(UserWarning, match="disco_card.md"):
        assert command("train", overwrite=True, use_peft=False) == 0
    assert mine.items() <= contents("run").items() and not Path("run/checkpoint-4").exists()
    after = contents("run")
    assert not [name for name in after if "adapter" in name] and not Path("run/_earlier").exists()
    assert [name for name in after if name.startswith("checkpoint-3")] == ["checkpoint-3/notes.txt"]
    assert after["figures/curves.png"] != before["figures/curves.png"] and b"Measured" in after["disco_card.md"]


def test_a_users_figure_is_neither_replaced_nor_shown_in_the_card():
    mine = plant(["figures/moments.png"])
    assert command("train") == 0 and mine.items() <= contents("run").items()
    card = Path("run/README.md").read_text()
    assert "figures/curves.png" in card and "figures/moments.png" not in card


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_in_python_an_earlier_run_is_moved_aside_whole(lora, released):
    saved(lora=lora, max_steps=4)
    if released:
        as_released()
    before = contents("run")
    with pytest.warns(UserWarning, match="earlier run"):
        second = saved(lora=not lora)
    before.pop(folders.LIST, None)
    assert contents("run/_earlier/1") == before and checkpoints.latest("run") == "run/checkpoint-2"
    assert same_scores(AutoModelForCausalLM.from_pretrained("run"), second.model)


def test_a_run_that_fails_in_its_first_step_leaves_the_earlier_one():
    def broken(completions, **_):
        return [1 / (len(completions) > 8)] * len(completions)

    saved()
    before, trainer = contents("run"), make(features={"b": tiny.HAS["b"], "broken": broken})
    trainer.output.overwrite = True
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        trainer.train()
    assert trainer.target.report.groups and contents("run") == before


def test_going_back_to_a_checkpoint_sets_the_later_ones_aside():
    saved(max_steps=6, save_steps=2)
    make(max_steps=3).train("run/checkpoint-2")
    assert checkpoints.latest("run") == "run/checkpoint-3" and Path("run/_earlier/1/checkpoint-6").is_dir()


def test_resuming_a_finished_run_keeps_it():
    first, again = saved(), make()
    again.train(resume_from_checkpoint=True), again.save_model()
    assert Path("run/checkpoint-2").is_dir() and not Path("run/_earlier").exists()
    assert same_scores(load_model("run"), first.model)


def test_old_shards_and_an_adapter_do_not_shadow_a_new_save():
    tiny.model("llama", seed=1).save_pretrained("run", max_shard_size=20_000)
    folders.record(Path("run"), list(Path("run").iterdir()))
    trainer = saved()
    assert not list(Path("run").glob("model*"))
    trainer.save_merged("run")
    assert not list(Path("run").glob("adapter*")) and list(Path("run/_earlier/2").glob("adapter*"))
    assert same_scores(AutoModelForCausalLM.from_pretrained("run"), trainer.model)


def test_a_list_cannot_name_files_outside_its_folder():
    saved()
    listed, before = json.loads(Path("run", folders.LIST).read_text()), contents("base")
    Path("run/link").symlink_to("../base")
    names = ["../base/config.json", "link/config.json", str(Path("base/config.json").resolve())]
    listed |= dict.fromkeys(names, folders._digest(Path("base/config.json")))
    Path("run", folders.LIST).write_text(json.dumps(listed))
    assert command("train", overwrite=True) == 0 and contents("base") == before


@pytest.mark.parametrize("released", [False, True])
def test_a_run_opens_from_elsewhere_and_after_its_project_moves(tmp_path, monkeypatch, released):
    trainer = saved()
    if released:
        as_released()
    monkeypatch.chdir(tmp_path)
    tiny.model("llama", seed=1).save_pretrained("base")  # Another model under the same relative name.
    if not released:
        assert same_scores(AutoModelForCausalLM.from_pretrained("project/run"), trainer.model)
    for folder in ("project", "renamed"):
        Path("project").rename(folder)
        assert same_scores(load_model(f"{folder}/run"), trainer.model)
        scores = [t.log_score("a", ["b"]) for t in (Target.from_pretrained(f"{folder}/run"), trainer.target)]
        torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_opens_and_resumes_with_its_base_moved(dtype):
    assert command("train", dtype=dtype) == 0
    Path("base").rename("moved")
    with pytest.raises(FileNotFoundError, match="If it has moved"):
        load_model("run")
    tiny.model("llama", seed=1).save_pretrained("other")
    with pytest.raises(FileNotFoundError, match="Another model"):
        load_model("run", base="other")
    Path("other").rename("base")  # The old name now holds another model.
    moved = {"model_name_or_path": "moved", "dtype": dtype}
    assert command("audit", **moved) == 0
    assert load_model("run", {"dtype": dtype}, base="moved").config._name_or_path.endswith("moved")
    assert command("train", resume_from_checkpoint="last", max_steps=3, **moved) == 0
    assert load_model("run").config._name_or_path.endswith("moved")


def test_in_fewer_bits_a_renamed_base_is_known_by_its_weights():
    network = tiny.model("llama", spread=1.0)  # Rounding then moves its scores as much as a large model's.
    network.save_pretrained("base")
    make(model_init_kwargs={"dtype": "bfloat16"}).save_model()
    Path("base").rename("moved")
    Target.from_pretrained("run", "moved")
    network.model.layers[0].mlp.up_proj.weight.data *= 1.01
    network.save_pretrained("moved")
    with pytest.raises(ValueError, match="made for the base model"):
        Target.from_pretrained("run", "moved")


def test_a_released_folder_with_two_policies_is_refused():
    saved()
    as_released()
    tiny.model("llama", seed=1).save_pretrained("run")
    with pytest.raises(ValueError, match="both full weights and an adapter"):
        load_model("run")
