"""The exact path of a `Choice`, against enumeration."""

import math

import pytest
import tiny
import torch
from torch.nn.utils import parameters_to_vector

from disco_trl import QRS, Target, UnreachableError, audit, scorers

# "b c" is listed in two tokens. Another word spells it in one, which no list holds.
WORDS = ["<s>", "</s>", "a", "b", "B C", "c"]
PLAIN, UNLISTED, C = [*WORDS[:4], "d", "c"], 4, 5
OPTIONS, SHARES = ["a", "b c", "c"], {"a": 0.2, "b c": 0.5, "c": 0.3}
CHOICE = {"answer": scorers.Choice(OPTIONS)}
TEXTS = [" ".join(WORDS[token] for token in ids[:-1]).lower() if ids[-1] == tiny.EOS else "" for ids in tiny.ALL]
IS = {option: torch.tensor([text == option for text in TEXTS]).double() for option in OPTIONS}


def target_of(network, words=WORDS, **declared):
    return Target(network, tiny.tokenizer(words), max_completion_length=3, **{"features": CHOICE, **declared})


def rare(network, token=tiny.EOS, by=14.0):
    """The same model, but it next to never ends an answer."""
    network.lm_head.bias = torch.nn.Parameter(-by * (torch.arange(6) == token))
    return network


def test_a_listed_fit_is_exact_however_rare_the_answers():
    network = rare(tiny.model())
    target = target_of(network, features={"answer": scorers.Choice(["a", "c"])}, moments={"answer": "uniform"})
    fit, a = target.fit().groups[""], tiny.log_probs(network).exp()
    base = [float(a @ IS[option]) for option in "ac"]
    assert max(base) < 1e-6 and fit.samples <= 256
    ratios = [math.log(0.5 / share) for share in base]
    assert [value - fit.log_z[0] for value in fit.lambdas.values()] == pytest.approx(ratios, abs=1e-4)
    assert fit.kl[0] == pytest.approx(sum(ratios) / 2, abs=1e-4)
    labels = [features["answer"] for features in QRS(target).sample(400, seed=0).features]
    assert set(labels) == {"a", "c"} and labels.count("a") / 400 == pytest.approx(0.5, abs=4 * 0.5 / 20)


def test_samples_account_for_unlisted_spellings_in_the_fit_the_sampler_and_the_audit():
    network = tiny.model()
    target, a = target_of(network, moments={"answer": SHARES}), tiny.log_probs(network).exp()
    fit, p = target.fit().groups[""], target.log_score("", tiny.ALL).softmax(0)
    assert [float(p @ IS[option]) for option in OPTIONS] == pytest.approx(
        list(SHARES.values()), abs=2 * fit.moment_error
    )
    unlisted = float(p[tiny.ALL.index((UNLISTED, tiny.EOS))])
    assert unlisted > 0.2 and fit.unlisted == pytest.approx(unlisted, abs=2 * fit.moment_error)

    drawn = QRS(target).sample(600, seed=0).completion_ids
    assert drawn.count([UNLISTED, tiny.EOS]) / 600 == pytest.approx(unlisted, abs=4 * 0.5 / math.sqrt(600))

    rows = {row["feature"]: row for row in audit(network, target=target) if row["quantity"] == "moment"}
    assert rows["answer=a"]["value"] == pytest.approx(float(a @ IS["a"]), rel=1e-4)
    assert rows["answer=b c"]["value"] == pytest.approx(float(a @ IS["b c"]), abs=4 * rows["answer=b c"]["stderr"])


@pytest.mark.parametrize("unlisted", [False, True])
def test_the_gradient_is_that_of_the_divergence_from_p(tmp_path, unlisted):
    """Without unlisted answers, only the rounding of 512 evenly spaced draws is left."""
    network, words, draws = tiny.model(), WORDS if unlisted else PLAIN, 2048
    declared = {"features": CHOICE, "moments": {"answer": SHARES}, "per_device_train_batch_size": draws}
    steps = {"max_steps": 1, "learning_rate": 1.0, "optim": "sgd", "warmup_steps": 0, "max_grad_norm": 0}
    a = tiny.log_probs(network).exp()
    masks = {option: IS[option] * (1 if unlisted else 1 - tiny.has(UNLISTED)) for option in OPTIONS}
    p = sum(share * a * masks[option] / (a @ masks[option]) for option, share in SHARES.items())
    likelihood = sum(p[i] * tiny.log_prob(network, (tiny.BOS,), tiny.ALL[i]) for i in p.nonzero()[:, 0].tolist())
    exact = parameters_to_vector(torch.autograd.grad(likelihood, list(network.parameters())))
    before = parameters_to_vector(network.parameters()).detach()

    tiny.trainer(tmp_path, network, words=words, fit_samples=8192, **declared, **steps).train()
    error = (parameters_to_vector(network.parameters()).detach() - before - exact).norm() / exact.norm()
    assert error < (4 / math.sqrt(draws * a @ IS["b c"]) if unlisted else 32 / draws)


ROWS = [
    {"prompt": "a", "options": "a | c", "want": [0.9, 0.1]},
    {"prompt": "b", "options": ["b c", "a"], "want": "B C: 70%; a: 29%"},
    {"prompt": "c", "options": "a|b|c", "want": "uniform"},
]
BY_ROW = {"features": {"answer": scorers.Choice(column="options")}, "moment_columns": {"answer": "want"}}


def test_each_row_learns_its_own_answers_and_stops_after_them(tmp_path):
    trainer = tiny.trainer(tmp_path, rare(tiny.model()), ROWS, words=PLAIN, max_steps=48, eval_samples=96, **BY_ROW)
    trainer.train()
    policy = tiny.log_probs(trainer.model, (tiny.B,)).exp()
    wanted = {(tiny.B, C, tiny.EOS): 70 / 99, (tiny.A, tiny.EOS): 29 / 99}
    assert {ids: float(policy[tiny.ALL.index(ids)]) for ids in wanted} == pytest.approx(wanted, abs=0.02)
    metrics = trainer.evaluate()
    assert metrics["eval_moment/answer=b c/b"] == pytest.approx(
        float(policy[tiny.ALL.index((tiny.B, C, tiny.EOS))]), rel=1e-4
    )
    assert metrics["eval_share_distance/answer"] < 0.02 and trainer.evaluation.verdict(0.05) == "met"
    held_out = [{"prompt": "d", "options": "c|d", "want": {"c": 0.01, "d": 0.99}}]
    assert trainer.evaluate(held_out)["eval_share_distance/answer"] > 0.1


@pytest.mark.parametrize("feature", [scorers.Choice(["a", "b"]), scorers.Bins(scorers.Length("words"), [2])])
def test_many_rows_are_not_fitted_up_front(tmp_path, feature):
    prompts = (" ".join("abcd"[row >> 2 * place & 3] for place in range(5)) for row in range(1000))
    rows = [{"prompt": prompt, "want": [0.3, 0.7]} for prompt in prompts]
    trainer = tiny.trainer(tmp_path, None, rows, features={"f": feature}, moment_columns={"f": "want"}, max_steps=2)
    trainer.train()
    assert 0 < len(trainer.target.report.groups) <= 24 and trainer.fit_samples_drawn < 8192


def test_an_answer_that_cannot_be_given_is_named():
    with pytest.raises(ValueError, match="'a b c' and a stop token do not fit"):
        target_of(tiny.model(), features={"f": scorers.Choice(["a", "a b c"])}, moments={"f": "uniform"}).fit()
    with pytest.raises(UnreachableError, match="'answer' was never 'a'"):
        target_of(tiny.model(), moments={"answer": SHARES}, constraints=~tiny.HAS["a"]).fit(num_samples=64)
