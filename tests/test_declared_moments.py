"""What `sample` promises, on models whose true rates are known."""

import math
import warnings

import markov
import numpy as np
import pytest
import tiny
import torch
from markov import COUNT, A, B

from disco_trl import QRS, BudgetError, Target, UnreachableError, scorers
from disco_trl.ebm.drawing import draw_many
from disco_trl.ebm.fitting import Fitter
from disco_trl.ebm.proposal import Sampler
from disco_trl.maths.coverage import overshoot, stopped
from disco_trl.maths.importance import Weighted


def share(samples, name="a"):
    return np.mean([row[name] for row in samples.features])


def near(samples, goal, name="a"):
    """Within the promised bias and three standard errors."""
    deviation = np.std([row[name] for row in samples.features])
    return abs(share(samples, name) - goal) < deviation * (1 / 25 + 3 / math.sqrt(len(samples)))


@pytest.mark.parametrize(
    ("rate", "high", "mix", "prompts", "length", "goal"),
    [
        (0.02, None, 0, 300, 1, 0.5),
        (0.05, 0.95, 0.3, 5000, 1, 0.5),
        (0.003, None, 0, 1, 1, 0.3),
        (0.1, None, 0, 1, 3, 1),
    ],
)
def test_a_rough_fit_is_refined_until_the_samples_have_the_moment(rate, high, mix, prompts, length, goal):
    target = markov.target(rate, high, length, features={"a": COUNT if length > 1 else A}, moments={"a": goal})
    target.fit(rows := markov.prompts(prompts, mix), num_samples=1024)
    samples = QRS(target).sample(math.ceil(900 / prompts), rows, seed=0)
    deviation = np.std([row["a"] for row in samples.features])
    assert abs(markov.moment(target.lambdas["a"], rate, high, mix, length) - goal) < deviation / 25
    assert near(samples, goal) and samples.diagnostics["moment/a"] == pytest.approx(share(samples))
    assert not samples.diagnostics["exact"] and 0 < samples.diagnostics["tvd"] < samples.diagnostics["tvd_high"] < 0.05


def test_rare_features_over_many_prompts_leave_no_bias_and_honest_errors():
    target, rows = markov.target(0.02, 0.1, moments={"a": 0.5}), markov.prompts(400, 0.25)
    misses, errors = [], []
    for seed in range(30):
        fit = target.fit(rows, num_samples=2048, seed=seed).groups[""]
        misses.append(markov.moment(fit.lambdas["a"], 0.02, 0.1, 0.25) - 0.5)
        errors.append(fit.moment_error / 2)
    assert abs(np.mean(misses)) < 3 * np.mean(errors) / math.sqrt(30)
    assert np.mean(np.abs(misses) < 1.96 * np.array(errors)) >= 0.9 and np.std(misses) > np.mean(errors) / 2


@pytest.mark.parametrize("declared", [{}, {"reward_funcs": lambda id, completions: [50 * (i % 7) for i in id]}])
def test_a_poor_proposal_or_a_reward_leaves_the_moment_alone(declared):
    target = markov.target(0.03, 0.3, moments={"a": 0.6}, **declared)
    target.fit(rows := markov.prompts(600, 0.2), num_samples=1024)
    samples = QRS(target, markov.model(0.05)).sample(2, rows, seed=0)
    assert len(samples) == 1200 and near(samples, 0.6)
    assert abs(markov.moment(target.lambdas["a"], 0.03, 0.3, 0.2) - 0.6) < 3 * target.report.groups[""].moment_error / 2


@pytest.mark.parametrize("depth", [4.0, 10.0, 20.0])
def test_stopping_at_a_depth_leaves_only_the_bias_that_overshoot_predicts(depth):
    prompts, rate, weight = 4000, 0.002, 100.0
    heavy = torch.rand(prompts * 400, generator=torch.Generator().manual_seed(0)) < rate
    log_weights, group = heavy.double() * math.log(weight), torch.arange(len(heavy)) % prompts
    # One prompt is cut short, so that the common depth is the least one.
    log_weights[(group == 0) & (torch.arange(len(heavy)) > 0)] = -math.inf
    kept, truth = stopped(log_weights, group, depth), rate * weight / (1 - rate + rate * weight)
    found = Weighted(log_weights[kept], group[kept], sampled_prompts=True).moment(heavy[kept])
    lost = float(overshoot(log_weights[kept], group[kept]) @ (heavy[kept].double() - truth))
    assert abs(found.value + lost - truth) < 4 * found.stderr + lost / 4
    assert truth - found.value > 4 * found.stderr if depth == 4 else lost < 0.3 / depth


def test_a_prompt_that_hardly_ever_passes_does_not_hold_back_the_others():
    def seldom(id, completion_ids):
        return [i > 0 or ids == [2, 2, 3, 3] for i, ids in zip(id, completion_ids, strict=True)]

    target = markov.target(0.1, length=4, moments={"a": 0.7}, constraints=seldom)
    with warnings.catch_warnings(action="ignore"):
        assert target.fit(markov.prompts(8)).ess > 1000


def test_many_small_groups_share_no_bias():
    target = markov.target(0.1, moments={"a": 0.5}, moments_by="id")
    target.fit(rows := markov.prompts(150))
    assert np.mean([markov.moment(lam, 0.1) for lam in target.lambdas["a"].values()]) == pytest.approx(0.5, abs=0.02)
    assert near(QRS(target).sample(4, rows, seed=0), 0.5)


def test_a_repeated_prompt_counts_each_time():
    target = markov.target(0.1, 0.7, moments={"a": 0.5})
    target.fit(["low"] * 9 + ["high"])
    pool = draw_many(target, target.reference.encode(["low"] * 9 + ["high"]) * 1000, Sampler(target.reference), 0)
    for found in (target.lambdas, Fitter(target).judge(pool)[""].fit.lambdas):
        assert markov.moment(found["a"], 0.1, 0.7, 0.1) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("proposal", "most"), [(None, 3), (markov.model(0.3), 50)])
def test_one_completion_for_each_of_many_prompts_is_cheap_and_every_draw_is_counted(proposal, most):
    scored = []
    target = markov.target(
        0.2, features={"a": lambda completions: scored.extend(completions) or A(None, completions)}, moments={"a": 0.3}
    )
    target.fit(rows := markov.prompts(500))
    scored.clear()
    samples = QRS(target, proposal).sample(1, iter(rows), seed=0)
    assert [row["id"] for row in samples.columns] == list(range(500))
    assert samples.diagnostics["drawn"] == len(scored) < most * 500


@pytest.mark.parametrize("proposal", [None, markov.model(0.08)], ids=["base", "other"])
def test_max_tvd_holds_where_the_weights_have_a_tail(proposal):
    chances = markov.counts(0.08, 3)
    exact = markov.tilted(chances, math.log((1 / 2) / (0.08 / 0.92)))
    for seed in range(5):
        target = markov.target(0.08, length=3, features={"a": COUNT}, moments={"a": 1})
        target.fit("low", num_samples=256, seed=seed)
        found = QRS(target, proposal).sample(1, "low", max_tvd=0.08, seed=seed).diagnostics
        kept = chances * np.exp(np.minimum(target.lambdas["a"] * np.arange(4), found["log_kappa"]))
        assert np.abs(kept / kept.sum() - exact).sum() / 2 <= found["tvd_high"] <= 0.08 + 1e-9


def test_what_the_budget_cannot_buy_is_an_early_error_that_says_what_would():
    target = markov.target(0.01, moments={"a": 0.5})
    target.fit("low", num_samples=1024)
    with pytest.raises(BudgetError, match=r"5,000 are allowed.*max_fit_samples to (\d+)") as caught:
        QRS(target, max_fit_samples=5000).sample(1000, "low", seed=0)
    enough = int(str(caught.value).split("max_fit_samples to ")[1].split(",")[0])
    assert near(QRS(target, max_fit_samples=enough).sample(700, "low", seed=0), 0.5)


def test_a_loaded_target_is_refined_only_on_prompts_like_its_own(tmp_path):
    target, rows = markov.target(0.05, 0.9, moments={"a": 0.5}), markov.prompts(2000, 0.2)
    saved = target.fit(rows, num_samples=1024).lambdas
    target.save_pretrained(tmp_path)

    def loaded():
        return Target.from_pretrained(tmp_path, markov.model(0.05, 0.9), tiny.tokenizer(markov.WORDS))

    with pytest.warns(UserWarning, match="differ from those that the target was fitted on"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'a' is")
        samples = QRS(again := loaded()).sample(700, "high", seed=0)
    assert again.lambdas == saved and share(samples) > 0.95
    assert near(QRS(again := loaded()).sample(1, rows, seed=0), 0.5) and again.lambdas != saved


@pytest.mark.parametrize("goal", [1, (1, None)])
@pytest.mark.parametrize("scorer", [COUNT, scorers.lift(lambda text: float(text.count("a")))])
def test_a_rare_count_with_a_goal_of_one_is_no_constraint(goal, scorer):
    target = markov.target(0.01, length=3, features={"a": scorer}, moments={"a": goal})
    with warnings.catch_warnings(action="ignore"):
        report = target.fit("low", num_samples=256, max_samples=60_000)
    assert not report.pinned and report.lambdas["a"] > 3


def test_a_rare_binary_feature_with_a_goal_of_one_is_a_constraint_at_once():
    report = markov.target(0.01, moments={"a": 1}).fit("low")
    assert report.pinned == {"a": 1} and report.groups[""].samples <= 2048


def test_a_count_that_was_taken_for_binary_still_has_its_mean():
    target = markov.target(0.05, length=2, features={"a": COUNT}, moments={"a": 1})
    with pytest.warns(UserWarning, match="taken to be binary"):
        target.fit("low", num_samples=64, max_samples=128)
    assert {row["a"] for row in QRS(target).sample(500, "low", seed=0).features} == {1}


@pytest.mark.parametrize("shares", [(0.3, 0.7), (0.334, 0.667), ((0.3, None), (0.7, 0.9))])
def test_exclusive_shares_that_sum_to_one_forbid_the_rest(shares, tmp_path):
    target = markov.target(0.05, b=0.1, features={"a": A, "b": B}, moments=dict(zip("ab", shares, strict=True)))
    assert target.fit("low", num_samples=1024).groups[""].samples <= 4096
    target.save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path, markov.model(0.05, b=0.1), tiny.tokenizer(markov.WORDS))
    samples = QRS(target).sample(1500, "low", seed=0)
    assert set(samples.completions) <= {" a", " b"} and near(samples, target.bounds[0, 0])


def test_shares_that_only_happen_to_sum_to_one_forbid_nothing():
    target = markov.target(0.02, length=2, b=0.03, features={"a": A, "b": B}, moments={"a": 0.5, "b": 0.5})
    assert not target.fit("low", num_samples=128).exhaustive


@pytest.mark.parametrize("goal", [5, (None, 5), (-0.1, 0.5)])
def test_a_goal_outside_a_binary_features_range_is_refused(goal):
    with pytest.raises(UnreachableError, match="between 0 and 1"):
        markov.target(0.001, moments={"a": goal}).fit("low")


def test_a_long_fit_says_why_and_how_long(capsys, monkeypatch):
    monkeypatch.setattr("disco_trl.ebm.fitting.QUIET_SECONDS", 0)
    markov.target(0.005, moments={"a": 0.5}).fit("low")
    shown = capsys.readouterr().err
    assert "samples were worth" in shown and "<00:0" in shown
