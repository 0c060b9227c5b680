"""Whole runs that put the guard, the early stop, the refit, the warm start and the rate search under strain."""

import math

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig
from test_training import PROMPTS, RUN, Wreck, prompted
from tiny import HAS, A, B, C
from transformers import TrainerCallback


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("separate", [False, True], ids=["lagged", "another model"])
def test_a_policy_that_draws_no_samples_is_still_rolled_back(tmp_path, separate):
    settings = {"max_steps": 24, "max_completion_length": 8, "fit_samples": 1024, "per_device_train_batch_size": 64}
    # At a rate of 0, the policy never takes over from the other model.
    other = {"arguments": {"proposal": tiny.model(vocab_size=200)}, "learning_rate": 0.0}
    proposal = other if separate else {"proposal": "lagged"}
    trainer = tiny.trainer(tmp_path, tiny.model(vocab_size=200), **RUN | settings, moments={"b": 0.1}, **proposal)
    trainer.add_callback(Wreck(16))  # Just before the last good weights are due to be replaced.
    with pytest.warns(UserWarning, match="At step 16 the policy was diverging"):
        trainer.train()
    trainer.args.eval_samples = 256
    assert trainer.evaluate()["eval_kl_pi_a"] < 0.6


@pytest.mark.parametrize("divergence", ["js", "reverse_kl"])
def test_with_one_sample_per_prompt_a_run_stops_only_once_it_has_learned(tmp_path, divergence):
    rows = Dataset.from_dict({"prompt": ["a"] * 64, "number": range(64)})
    reward = {"reward_funcs": lambda completion_ids, **_: [2.0 * (B in ids) for ids in completion_ids]}
    settings = {"max_steps": 400, "warmup_steps": 100, "learning_rate": 1e-3, "beta": 1.0, "num_generations": 1}
    trainer = tiny.trainer(
        tmp_path, None, rows, reward, **settings, divergence=divergence, stop_tolerance=0.05, token_credit=False
    )
    trainer.train()
    log_a = tiny.log_probs(tiny.model(), (A,))
    log_p = tiny.exact_target([log_a], bonus=2 * tiny.has(B))[0]
    assert 64 < trainer.state.global_step < 400
    assert tiny.kl(log_p, tiny.log_probs(trainer.model, (A,))) < 0.1 * tiny.kl(log_p, log_a)


def test_groups_that_miss_in_opposite_ways_do_not_stop_a_run(tmp_path):
    rates = prompted(tiny.model())[[0, 2]].exp() @ tiny.has(B)
    assert (rates - rates.mean()).abs().min() > 0.06
    settings = {"max_steps": 64, "fit_samples": 1024, "learning_rate": 0.0, "token_credit": False}
    declared = {"moments": {"b": float(rates.mean())}, "stop_tolerance": 0.04, "match_moments": False}
    steps = {}
    for by in (None, "prompt"):
        trainer = tiny.trainer(tmp_path, prompts=["a", "d"], **RUN | settings, **declared, moments_by=by)
        steps[by] = trainer.train().global_step
    assert steps[None] < steps["prompt"] == 64


def test_a_run_resumed_while_it_cools_stops_where_an_unbroken_one_does(tmp_path):
    settings = {"max_steps": 400, "warmup_steps": 8, "stop_tolerance": 0.05, "save_strategy": "steps", "save_steps": 10}

    def run(checkpoint=None):
        trainer = tiny.trainer(tmp_path, **RUN | settings | {"fit_samples": 1024}, moments={"b": 0.7})
        return trainer.train(checkpoint).global_step, tiny.log_probs(trainer.model)

    stop, whole = run()
    resumed = run(tmp_path / f"checkpoint-{(stop - 5) // 10 * 10}")
    assert resumed[0] == stop < 400 and torch.equal(resumed[1], whole)


@pytest.mark.parametrize("num_generations", [1, 16])
def test_a_reward_offset_for_each_prompt_leaves_the_correction_small(tmp_path, num_generations):
    rows = Dataset.from_dict({"prompt": ["a"] * 64, "number": range(64)})

    def corrections(offset):
        def reward(completion_ids, number, **_):
            return [0.5 * (C in ids) + offset * (n % 2) for ids, n in zip(completion_ids, number, strict=True)]

        settings = {"max_steps": 32, "beta": 1.0, "logging_steps": 1, "learning_rate": 0.0}
        trainer = tiny.trainer(
            tmp_path,
            None,
            rows,
            {"reward_funcs": reward},
            features=HAS,
            moments={"b": 0.7},
            num_generations=num_generations,
            max_recoveries=None,
            **settings,
        )
        trainer.train()
        return logged(trainer, "correction/b")

    plain = corrections(0)
    assert max(plain) > 1 and corrections(100) == pytest.approx(plain, abs=1e-6)


def test_the_refit_tells_prompts_apart_whatever_the_groups_column_is_called(tmp_path):
    fits = []
    for column in ("kind", "key"):
        rows = PROMPTS.rename_column("kind", column) if column != "kind" else PROMPTS
        settings = {"max_steps": 16, "fit_samples": 64, "moments_by": column}
        trainer = tiny.trainer(tmp_path, prompts=rows, **RUN | settings, moments={"b": 0.8})
        rough = trainer.fit().lambdas
        trainer.train()
        fits.append(trainer.target.lambdas["b"])
        assert fits[-1] != rough["b"]
    assert fits[0] == pytest.approx(fits[1])


class AtStart(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.log_probs = tiny.log_probs(model)


@pytest.mark.parametrize(
    "adapter", [None, LoraConfig(target_modules="all-linear", lora_alpha=400)], ids=["all", "lora"]
)
def test_the_warm_start_stays_within_its_bound(tmp_path, adapter):
    start, rare = AtStart(), lambda completion_ids: [ids[:2] in ([A, B], [B, A]) for ids in completion_ids]
    arguments = {"peft_config": adapter, "callbacks": [start]}
    settings = {"max_steps": 1, "per_device_train_batch_size": 8, "fit_samples": 2048}
    tiny.trainer(tmp_path, arguments=arguments, constraints=[rare], **settings).train()
    assert 0.05 < tiny.kl(tiny.log_probs(tiny.model()), start.log_probs) <= 0.3


def test_no_step_goes_far_past_its_goal_on_an_ill_conditioned_model(tmp_path):
    """Layers that start at zero make a step's length jump a thousandfold from one update to the next."""
    network, moves = tiny.model("llama", num_hidden_layers=1, rms_norm_eps=1e-12, tie_word_embeddings=False), []
    with torch.no_grad():
        network.model.embed_tokens.weight.copy_(torch.eye(6, 32))
        network.lm_head.weight.copy_(torch.tensor([-4, -4, 0.1, math.log(0.03) / 6, 0.1, 0.1])[:, None])
        for layer in (network.model.layers[0].self_attn.o_proj, network.model.layers[0].mlp.down_proj):
            layer.weight.zero_()
    space = tiny.completions(1)

    class Measure(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            self.before = tiny.log_probs(network, space=space)

        def on_step_end(self, args, state, control, **kwargs):
            moves.append(tiny.kl(self.before, tiny.log_probs(network, space=space)))

    settings = {"max_completion_length": 1, "max_steps": 96, "step_kl": 0.05, "warm_start": False}
    arguments = {"callbacks": [Measure()]}
    tiny.trainer(tmp_path, network, arguments=arguments, features=HAS, moments={"b": 0.4}, **settings).train()
    assert 0.02 < max(moves) < 0.5
