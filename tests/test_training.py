"""Whole runs on an enumerable model."""

import itertools
import math

import pytest
import tiny
import torch
from datasets import Dataset, IterableDataset
from peft import LoraConfig
from tiny import HAS, A, B, C, D
from transformers import TrainerCallback

from disco_trl import Proposal, scorers

PROMPTS = Dataset.from_dict({"prompt": ["a", "b c", "d"], "kind": ["x", "x", "y"]})
PROMPT_IDS = [(A,), (B, C), (D,)]
RUN = {"features": HAS, "max_steps": 96, "per_device_train_batch_size": 192, "fit_samples": 6000}
LOG_A = tiny.log_probs(tiny.model())


def removed(log_p, log_a, log_pi):
    return 1 - tiny.kl(log_p, log_pi) / tiny.kl(log_p, log_a)


def prompted(network):
    return torch.stack([tiny.log_probs(network, ids) for ids in PROMPT_IDS])


@pytest.mark.parametrize(
    ("declared", "exact"),
    [
        ({"constraints": ["a"]}, {"allowed": tiny.has(A)}),
        ({"moments": {"b": 0.8}}, {"features": [tiny.has(B)], "moments": [0.8]}),
        ({"moments": {"b": 0.6, "a": 1}}, {"features": [tiny.has(B)], "moments": [0.6], "allowed": tiny.has(A)}),
    ],
    ids=["pointwise", "distributional", "hybrid"],
)
def test_training_removes_95_percent_of_the_distance(tmp_path, declared, exact):
    trainer = tiny.trainer(tmp_path, **RUN, **declared)
    trainer.train()
    assert removed(tiny.exact_target([LOG_A], **exact)[0], LOG_A, tiny.log_probs(trainer.model)) > 0.95


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        pytest.param("gpt2", None, marks=pytest.mark.slow),
        ("t5", None),
        ("llama", LoraConfig(target_modules="all-linear")),
    ],
)
def test_each_prompt_reaches_its_own_target(tmp_path, family, adapter):
    log_as = prompted(tiny.model(family))
    declared = {"moments": {"b": 0.85}, "moments_by": "prompt", "step_kl": 0.1}
    trainer = tiny.trainer(tmp_path, tiny.model(family), PROMPTS, {"peft_config": adapter}, **RUN, **declared)
    trainer.train()
    log_p = torch.cat([tiny.exact_target([log_a], [tiny.has(B)], [0.85])[0] for log_a in log_as])
    assert removed(log_p, log_as, prompted(trainer.model)) > 0.95


@pytest.mark.parametrize(
    "settings",
    [
        *({"divergence": name} for name in ("kl", "reverse_kl", 0.5)),
        *(pytest.param({"divergence": name}, marks=pytest.mark.slow) for name in ("tv", "chi2", torch.sigmoid)),
        {"proposal": "lagged"},
        {"arguments": {"proposal": Proposal(prompt="b b", temperature=1.5)}},
        {"num_iterations": 2, "num_mini_batches": 2},
        {"bf16": True},
    ],
)
def test_every_divergence_and_proposal_gets_there(tmp_path, settings):
    trainer = tiny.trainer(tmp_path, **{**RUN, "max_steps": 48}, moments={"b": 0.8}, match_moments=False, **settings)
    trainer.train()
    assert removed(tiny.exact_target([LOG_A], [tiny.has(B)], [0.8])[0], LOG_A, tiny.log_probs(trainer.model)) > 0.9
    assert trainer.learner.collector.handed_over == ("proposal" in str(settings))


def test_one_sample_per_prompt_is_enough_even_if_no_prompt_repeats(tmp_path):
    def rows():
        for number in range(10**9):
            yield {"prompt": PROMPTS[number % 3]["prompt"], "number": number, "wanted": "abc"[number % 3]}

    def has_wanted(completions, wanted, **columns):
        return [word in text for word, text in zip(wanted, completions, strict=True)]

    stream = IterableDataset.from_generator(rows)
    trainer = tiny.trainer(tmp_path, prompts=stream, **RUN, constraints=[has_wanted], num_generations=1)
    trainer.train()
    log_as = prompted(tiny.model())
    log_p = torch.cat([tiny.exact_target([a], allowed=tiny.has(t))[0] for a, t in zip(log_as, (A, B, C), strict=True)])
    assert removed(log_p, log_as, prompted(trainer.model)) > 0.9


def test_moments_land_when_the_policy_cannot_express_the_target(tmp_path):
    """One rank in one layer leaves the policy short of its goals, unless the correction closes the loop."""
    declared = {
        "moments": {"b": (0.75, None), "count": 1.0, "d": (None, 0.9)},
        "features": {**HAS, "count": scorers.Keywords("a", count=True)},
    }
    misses = {}
    for match in (False, True):
        adapter = {"peft_config": LoraConfig(r=1, target_modules=["1.mlp.c_proj"])}
        trainer = tiny.trainer(
            tmp_path, arguments=adapter, **{**RUN, **declared, "max_steps": 160}, match_moments=match
        )
        fitted = trainer.fit().lambdas
        trainer.train()
        pi = tiny.log_probs(trainer.model).exp()
        misses[match] = max(0.75 - pi @ tiny.has(B), abs(pi @ tiny.count(A) - 1))
        assert trainer.target.lambdas == fitted
    assert misses[True] < min(0.05, misses[False] / 2)
    assert trainer.learner.moments.integrals[""][2] == 0


@pytest.mark.parametrize(
    "settings", [pytest.param({}, marks=pytest.mark.slow), {"stop_tolerance": 0.1}, {"prompts": PROMPTS}], ids=str
)
def test_training_leaves_a_precise_lambda_whatever_the_correction_did(tmp_path, settings):
    adapter = {"peft_config": LoraConfig(r=1, target_modules=["1.mlp.c_proj"])}
    run = RUN | {"fit_samples": 64, "per_device_train_batch_size": 48}
    trainer = tiny.trainer(tmp_path, arguments=adapter, **run, moments={"b": 0.8}, **settings)
    rough = trainer.fit().stderr["b"]
    trainer.train()
    log_as = prompted(tiny.model()) if "prompts" in settings else [LOG_A]
    exact, report = tiny.exact_target(log_as, [tiny.has(B)], [0.8])[1].item(), trainer.target.report
    assert report.stderr["b"] < rough / 2 and abs(report.lambdas["b"] - exact) < 4 * report.stderr["b"]


def test_the_correction_is_bounded(tmp_path):
    trainer = tiny.trainer(tmp_path, **RUN | {"max_steps": 48}, moments={"b": 0.95}, learning_rate=0.0, logging_steps=1)
    trainer.train()
    assert max(entry.get("correction/b", 0) for entry in trainer.state.log_history) == pytest.approx(
        4 / (2.2 * math.sqrt(0.95 * 0.05))
    )


def test_constraint_rate_sharpens_a_policy_that_falls_short(tmp_path):
    rates = []
    for goal in (None, 0.98):
        adapter = {"peft_config": LoraConfig(r=2, target_modules=["1.mlp.c_proj"])}
        trainer = tiny.trainer(tmp_path, arguments=adapter, **RUN, constraints=["a"], constraint_rate=goal)
        trainer.train()
        rates.append(float(tiny.log_probs(trainer.model).exp() @ tiny.has(A)))
    assert rates[0] < 0.96 and rates[1] == pytest.approx(0.98, abs=0.01)


def test_a_constraint_met_once_in_ten_thousand_draws(tmp_path):
    words = [*tiny.WORDS, *(f"w{index}" for index in range(24))]
    network, space = tiny.model(vocab_size=30), [(A, B, x) for x in range(30)]
    rare = lambda completion_ids: [ids[:2] == [A, B] and ids[2] % 8 == 0 for ids in completion_ids]  # noqa: E731
    odd = lambda completion_ids: [ids[-1] == 8 for ids in completion_ids]  # noqa: E731
    allowed = torch.arange(30) % 8 == 0
    log_a = tiny.log_probs(network, space=space)
    assert 2e-5 < log_a[allowed].exp().sum() < 1.5e-4
    declared = {"features": {"odd": odd}, "moments": {"odd": 0.5}, "constraints": [rare]}
    trainer = tiny.trainer(
        tmp_path, network, words=words, **RUN | declared | {"max_steps": 128, "max_fit_samples": 300_000}
    )
    trainer.train()
    log_p, exact = tiny.exact_target([log_a], [(torch.arange(30) == 8).double()], [0.5], allowed)
    assert removed(log_p, log_a, tiny.log_probs(trainer.model, space=space)) > 0.95
    fit = trainer.target.report.groups[""]
    assert fit.ess > 40 and abs(fit.lambdas["odd"] - exact) < 4 * fit.stderr["odd"]
    assert abs(fit.log_z[0] - trainer.target.log_score(None, space).logsumexp(0)) < 4 * fit.log_z[1]


def test_a_reward_of_hundreds_of_beta_trains_and_respects_a_moment(tmp_path):
    reward = scorers.lift(lambda text: 30 + text.count("a"))
    trainer = tiny.trainer(
        tmp_path, arguments={"reward_funcs": reward}, **RUN | {"max_steps": 200}, beta=0.1, moments={"b": (0.3, None)}
    )
    trainer.train()
    pi = tiny.log_probs(trainer.model).exp()
    assert pi @ tiny.count(A) > 2.5 and pi @ tiny.has(B) > 0.25


class Wreck(TrainerCallback):
    def __init__(self, *steps):
        self.steps = steps

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step in self.steps:
            for parameter in model.parameters():
                parameter.data += torch.randn_like(parameter)


@pytest.mark.parametrize(("wrecks", "last_step"), [pytest.param((20,), 96, marks=pytest.mark.slow), ((20, 40, 60), 61)])
def test_a_diverging_run_recovers_or_stops_with_its_last_good_weights(tmp_path, wrecks, last_step):
    network = tiny.model(vocab_size=200)
    trainer = tiny.trainer(
        tmp_path, network, arguments={"callbacks": [Wreck(*wrecks)]}, **RUN, moments={"b": 0.1}, max_completion_length=8
    )
    with pytest.warns(UserWarning, match="diverging.*last good weights"):
        trainer.train()
    assert abs(trainer.state.global_step - last_step) <= 3 and trainer.evaluate()["eval_kl_pi_a"] < 0.6


def test_a_non_finite_gradient_is_rolled_back(tmp_path):
    class Poison(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 3:
                next(model.parameters()).grad.fill_(math.nan)

    trainer = tiny.trainer(tmp_path, arguments={"callbacks": [Poison()]}, features=HAS, moments={"b": 0.6}, max_steps=8)
    with pytest.warns(UserWarning, match="non-finite.*last good weights"):
        trainer.train()
    assert trainer.state.global_step == 8 and tiny.log_probs(trainer.model).isfinite().all()


def test_a_settled_run_stops_early(tmp_path):
    trainer = tiny.trainer(
        tmp_path, **RUN | {"max_steps": 400}, moments={"b": 0.5}, stop_tolerance=0.03, warmup_steps=8
    )
    trainer.train()
    assert trainer.state.global_step < 320
    assert tiny.log_probs(trainer.model).exp() @ tiny.has(B) == pytest.approx(0.5, abs=0.03)


def test_the_rate_follows_the_model(tmp_path):
    found = []
    for alpha in (4, 400):
        adapter = {"peft_config": LoraConfig(lora_alpha=alpha, target_modules="all-linear")}
        schedule = {"max_steps": 41, "warmup_steps": 0, "lr_scheduler_type": "constant", "logging_steps": 1}
        trainer = tiny.trainer(tmp_path, arguments=adapter, **RUN | schedule, moments={"b": 0.8}, step_kl=0.01)
        trainer.train()
        moved = [entry["step_kl"] for entry in trainer.state.log_history if "step_kl" in entry]
        assert abs(math.log(sum(moved[-3:]) / 3 / 0.01)) < math.log(5)
        found.append(trainer.learner.rate.peak)
    assert found[0] > 10 * found[1]


def test_evaluation_matches_enumeration(tmp_path):
    declared = {"moments": {"b": 0.6}, "constraints": ["a"], "max_steps": 8, "eval_samples": 9000}
    trainer = tiny.trainer(tmp_path, prompts=PROMPTS, **RUN | declared)
    trainer.train()
    metrics, log_a, log_pi = trainer.evaluate(), prompted(tiny.model()), prompted(trainer.model)
    log_target = torch.stack([trainer.target.log_score(prompt, tiny.ALL) for prompt in PROMPTS["prompt"]])
    log_p, pi = log_target.log_softmax(1), log_pi.exp()
    exact = {
        "moment/b": (pi @ tiny.has(B)).mean(),
        "moment_passing/b": (pi @ (tiny.has(B) * tiny.has(A))).sum() / (pi @ tiny.has(A)).sum(),
        "constraint_rate": (pi @ tiny.has(A)).mean(),
        "kl_p_pi": tiny.kl(log_p, log_pi),
        "kl_pi_a": tiny.kl(log_pi, log_a),
        "kl_p_a": tiny.kl(log_p, log_a),
        "tvd": (log_p.exp() - pi).abs().sum(1).mean() / 2,
        "log_z": log_target.logsumexp(1).mean(),
    }
    for name, value in exact.items():
        assert abs(metrics[f"eval_{name}"] - value) < 4 * metrics[f"eval_{name}_se"] < 0.1, name
    assert metrics["eval_moment/b_goal"] == 0.6 and metrics["eval_trusted"]
    pairs = [pair for ids in trainer.evaluation.samples.completion_ids for pair in itertools.pairwise(ids)]
    assert metrics["eval_distinct_2"] == pytest.approx(len(set(pairs)) / len(pairs))
    trainer.args.eval_samples = 6
    with pytest.warns(UserWarning, match="too biased to trust"):
        assert not trainer.evaluate()["eval_trusted"]
