"""A run outlives a scorer's hiccup, and whatever ends it leaves a checkpoint."""

import asyncio
import signal
import time
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from disco_trl.scorers import calling, lift
from disco_trl.scorers.calling import ScorerError, call_scorers
from disco_trl.training import rescue

pytestmark = pytest.mark.usefixtures("short_study")

BATCH = {"completions": ["a", "b", "c", "d"]}


class Refused(Exception):
    def __init__(self, status):
        self.response = SimpleNamespace(status_code=status)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(calling, "time", SimpleNamespace(sleep=(seconds := []).append))
    return seconds


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("error", "patient"),
    [(TimeoutError(), True), (ConnectionResetError(), True), (Refused(429), True), (KeyError("choices"), False)],
)
def test_a_passing_failure_is_tried_again(waits, error, patient, asynchronous):
    left = [error] * 3

    def judge(completions):
        if left:
            raise left.pop()
        return [text == "b" for text in completions]

    async def remote(completions):
        await asyncio.sleep(0)
        return judge(completions)

    with pytest.warns(UserWarning, match="then worked"):
        found = call_scorers({"judge": remote if asynchronous else judge}, BATCH)
    assert found["judge"].tolist() == [False, True, False, False] and (sum(waits) > 5) == patient


@pytest.mark.parametrize("error", [ZeroDivisionError(), Refused(401)])
def test_a_bug_fails_fast_with_its_sample_even_inside_logic(waits, error):
    def judge(text):
        if text == "c":
            raise error
        return True

    with pytest.raises(ScorerError, match=r"sample 2 \('c'\)"):
        call_scorers({"judge": ~~lift(judge)}, BATCH)
    assert sum(waits) < 2


def make(folder, at_step_3=lambda: None, callbacks=(), **changes):
    def judge(completions, trainer_state, **_):
        if trainer_state.global_step == 3:
            at_step_3()
        return [0] * len(completions)

    arguments = {"peft_config": LoraConfig(r=2, target_modules="all-linear"), "callbacks": list(callbacks)}
    settings = {"max_steps": 6, "fit_samples": 256, "per_device_train_batch_size": 16, "save_strategy": "steps"}
    features = {"b": tiny.HAS["b"], "judge": judge}
    prompts = ["a", "b", "c", "d", "a a", "b b", "c c"]
    return tiny.trainer(
        folder, tiny.model("llama"), prompts, arguments, features=features, moments={"b": 0.6}, **settings | changes
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer = make(tmp_path_factory.mktemp("unbroken"))
    trainer.train()
    return list(trainer.model.parameters())


@pytest.fixture(autouse=True)
def default_handlers():
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    earlier = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in earlier.items()} == defaults


def terminated_while_hanging():
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60)


@pytest.mark.parametrize(
    ("event", "ending", "step", "settings"),
    [
        (lambda: 1 / 0, ScorerError, 3, {"save_strategy": "no"}),
        (lambda: 1 / 0, ScorerError, 3, {"save_only_model": True, "save_steps": 3}),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, 4, {}),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit, 4, {}),
        (terminated_while_hanging, SystemExit, 3, {}),
    ],
)
def test_a_broken_run_resumes_to_the_same_weights(tmp_path, monkeypatch, unbroken, event, ending, step, settings):
    monkeypatch.setattr(rescue, "GRACE_SECONDS", 0.1 if event is terminated_while_hanging else 60)
    with pytest.raises(ending) as raised:
        make(tmp_path, event, **settings).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{step}"]
    assert ending is not SystemExit or raised.value.code == 143
    resumed = make(tmp_path)
    resumed.train(resume_from_checkpoint=True)
    assert all(map(torch.equal, resumed.model.parameters(), unbroken, strict=True))


@pytest.mark.parametrize(("event", "step"), [("on_pre_optimizer_step", 0), ("on_step_begin", 5), ("on_step_end", 6)])
def test_an_error_anywhere_in_a_step_resumes_to_the_same_length(tmp_path, event, step):
    def fail(self, args, state, control, **_):
        if state.global_step == step:
            raise MemoryError

    broken = make(tmp_path, callbacks=[type("Failing", (TrainerCallback,), {event: fail})()])
    with pytest.raises(MemoryError):
        broken.train()
    assert broken.rescued == tmp_path / f"checkpoint-{step}"
    assert make(tmp_path).train(resume_from_checkpoint=True).global_step == 6


def test_broken_weights_do_not_displace_a_good_checkpoint(tmp_path):
    def spoil():
        next(weight for weight in trainer.model.parameters() if weight.requires_grad).data.fill_(torch.nan)
        raise RuntimeError

    trainer = make(tmp_path, spoil, save_steps=2, save_total_limit=1)
    with pytest.raises(ScorerError):
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_the_clock_keeps_one_checkpoint_besides_those_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(rescue, "SAVE_SECONDS", 0)
    seen = []
    make(tmp_path, lambda: seen.extend(tmp_path.glob("checkpoint-*")), save_steps=4).train()
    assert [path.name for path in seen] == ["checkpoint-3"]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
