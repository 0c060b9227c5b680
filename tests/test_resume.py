import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import HAS
from transformers import TrainerCallback

from disco_trl import Target
from disco_trl.critics import token_critic
from disco_trl.critics.features import Lexicon
from disco_trl.training.formats import upgraded

pytestmark = pytest.mark.usefixtures("short_study")

FIXTURES = Path(__file__).parent / "fixtures"
RUN = {"features": HAS, "moments": {"b": 0.7}, "constraints": ["a"], "max_steps": 20, "fit_samples": 256}
RUN |= {"save_strategy": "steps", "save_steps": 7, "per_device_train_batch_size": 16, "num_generations": 4}


def make(folder, kind="lora", **changes):
    network, prompts = tiny.model("llama"), Dataset.from_dict({"prompt": ["a", "b c", "d", "c", "b", "d a", "a a"]})
    if kind != "all weights":
        torch.manual_seed(1)
        network = get_peft_model(
            network, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=kind == "lora")
        )
    if kind == "two adapters":
        network.add_adapter("second", LoraConfig(r=2, target_modules=["q_proj"]))
        network.base_model.set_adapter(["default", "second"])
    prompts = prompts.to_iterable_dataset(2).shuffle(0) if kind == "stream" else prompts
    return tiny.trainer(folder, network, prompts, **{**RUN, **changes})


def same_weights(first, second):
    return all(map(torch.equal, first.model.parameters(), second.model.parameters(), strict=True))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("lora", {"constraint_rate": 0.99, "gradient_accumulation_steps": 2, "fit_samples": 64}),
        ("all weights", {"proposal": "lagged"}),
        ("two adapters", {"moments_by": "prompt"}),
        ("stream", {"num_iterations": 2, "num_mini_batches": 2}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind, settings):
    whole = make(tmp_path, kind, **settings)
    whole.train()
    resumed = make(tmp_path / "again", kind, **settings)
    resumed.train(tmp_path / "checkpoint-7")
    assert same_weights(whole, resumed) and resumed.fit_samples_drawn == 0
    assert resumed.target.lambdas == whole.target.lambdas
    assert resumed.learner.estimator.partition.known == whole.learner.estimator.partition.known


@pytest.mark.parametrize("where", ["a scorer", "the backward pass"])
def test_a_step_that_fails_can_be_taken_again(tmp_path, where):
    def fail(*_):
        if armed and broken.state.global_step == 9:
            raise RuntimeError("Out of order.")

    def scorer(completions, **columns):
        if where == "a scorer":
            fail()
        return HAS["c"](completions=completions, **columns)

    armed, settings = False, {"features": {**HAS, "c": scorer}, "max_steps": 12}
    whole, broken, resumed = (make(tmp_path / name, **settings) for name in ("whole", "broken", "broken"))
    whole.train()
    armed = True
    next(p for p in broken.model.parameters() if p.requires_grad).register_hook(fail)
    with pytest.raises(Exception, match="Out of order"):
        broken.train()
    armed = False
    resumed.train(tmp_path / "broken/checkpoint-9")
    assert same_weights(whole, resumed)


def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(tmp_path):
    script = (
        "import os, signal, sys, torch, test_resume\n"
        "torch.set_num_threads(1)\n"
        f"sys.modules['disco_trl.critics.token_critic']._STUDY_STEPS = {token_critic._STUDY_STEPS}\n"
        "trainer = test_resume.make(sys.argv[1], save_total_limit=1)\n"
        "save = trainer._save_rng_state\n"
        "trainer._save_rng_state = lambda to: os.kill(os.getpid(), signal.SIGKILL) if '-14' in to else save(to)\n"
        "trainer.train()"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent, capture_output=True)
    assert killed.returncode == -signal.SIGKILL and (tmp_path / "checkpoint-14/optimizer.pt").exists()
    with pytest.raises(ValueError, match="not a complete checkpoint"):
        make(tmp_path).train(tmp_path / "checkpoint-14")
    resumed, whole = make(tmp_path), make(tmp_path / "whole")
    resumed.train(resume_from_checkpoint=True), whole.train()
    assert same_weights(whole, resumed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moments": {"b": 0.6}}, "its moments was"),
        ({"features": {**HAS, "b": HAS["c"]}}, "its features was"),
        ({"temperature": 0.9}, "its temperature was"),
        ({"kind": "stream"}, "made for the base model"),
    ],
)
def test_resuming_toward_another_target_is_refused(tmp_path, change, message):
    make(tmp_path, max_steps=1).train()
    with pytest.raises(ValueError, match=message):
        make(tmp_path, **change).train(resume_from_checkpoint=True)


def test_a_checkpoint_of_the_model_alone_is_not_resumed(tmp_path):
    make(tmp_path, max_steps=1).train()  # Its state must not pass for the later run's.
    make(tmp_path, max_steps=1, save_only_model=True).train()
    with pytest.raises(ValueError, match="save_only_model"):
        make(tmp_path).train(resume_from_checkpoint=True)


def test_a_disk_without_room_for_a_checkpoint_stops_the_run_before_the_fit(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=100_000))
    trainer = make(tmp_path, "all weights")
    with pytest.raises(OSError, match="needs 0.3 MiB or more, but its disk has 0.1"):
        trainer.train()
    assert trainer.fit_samples_drawn == 0


@pytest.mark.parametrize(
    ("kind", "method"), [("all weights", "save_model"), ("lora", "save_model"), ("lora", "save_merged")]
)
def test_a_save_that_runs_out_of_room_leaves_the_earlier_one(tmp_path, kind, method):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    trainer = make(tmp_path, kind, max_steps=2, save_strategy="no")
    getattr(trainer, method)(str(tmp_path))
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer.train()
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(Exception, match="too large"):
            getattr(trainer, method)(str(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before
    getattr(trainer, method)(str(tmp_path))
    assert contents().keys() == before.keys() and contents() != before


class Rates(TrainerCallback):
    def __init__(self):
        self.used = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.used.append(optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_still_opens(tmp_path, version):
    """Each fixture was written by the first release with its format, and must never be regenerated."""
    shutil.copytree(FIXTURES / "format-1/base", tmp_path / "base")
    shutil.copytree(FIXTURES / f"format-{version}/checkpoint-7", tmp_path / "checkpoint-7")
    target = Target.from_pretrained(tmp_path / "checkpoint-7", str(tmp_path / "base"))
    expected = (
        tiny.log_probs(target.reference.network.model, (tiny.D,), [(tiny.A, tiny.B, tiny.EOS)]) + target.lambdas["b"]
    )
    torch.testing.assert_close(target.log_score("d", ["a b"]), expected, atol=1e-4, rtol=0)
    trainer = fixture_trainer(tmp_path)
    rates = Rates()
    trainer.add_callback(rates)
    trainer.train(resume_from_checkpoint=True)
    assert (
        trainer.state.global_step == 20 and trainer.fit_samples_drawn == 0 and trainer.target.lambdas == target.lambdas
    )
    assert trainer.learner.critic.v.replay.additions > 20 and trainer.learner.critic.trust.twist > 0
    # The first step goes on at the saved rate, and the record has the same fields as when the format was fixed.
    saved = torch.load(FIXTURES / f"format-{version}/checkpoint-7/optimizer.pt")["param_groups"][0]["lr"]
    assert saved / 2 <= rates.used[0] <= saved
    fields = torch.load(FIXTURES / "format-3/checkpoint-7/disco_state_0.pt")["state"]
    gained = {f"brake/{key}" for key in trainer.learner.brake.saved}  # A component that a record lacks starts anew.
    gained |= {f"solved/{key}" for key in trainer.learner.solved.saved}
    gained |= {f"critic/features/regression/lexicon/{key}" for key in Lexicon.saved}
    assert trainer.learner.state_dict().keys() == {key for key in fields if not key.startswith("baseline/")} | gained


def test_format_2_migrates_to_the_fields_of_format_3():
    old, new = (torch.load(FIXTURES / f"format-{n}/checkpoint-7/disco_state_0.pt")["state"] for n in (2, 3))
    migrated = upgraded(old, 2)
    assert migrated.keys() == {key for key in new if not key.startswith("stopping/")}
    assert migrated["estimator/partition/known"] == old["engine"]["objective"]["normaliser"]["memory"] != {}
    # The rate that the search had found is in the saved scheduler, and must not be applied twice.
    peak = torch.load(FIXTURES / "format-2/checkpoint-7/scheduler.pt")["base_lrs"][0]
    assert migrated["rate/base"] == pytest.approx(peak) and migrated["rate/found"] == 1


def fixture_trainer(folder):
    adapter = {"peft_config": LoraConfig(r=1, target_modules=["q_proj"])}
    return tiny.trainer(folder, str(folder / "base"), ["a", "d"], adapter, **RUN)
