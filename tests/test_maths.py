import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import poisson

from disco_trl.maths.credit import log_returns
from disco_trl.maths.divergences import pseudo_reward
from disco_trl.maths.dual import Pool, solve
from disco_trl.maths.feasibility import find_conflict
from disco_trl.maths.importance import Weighted, effective_size, interval, log_partition, mean, normalised
from disco_trl.maths.qrs import WeightPool

SEEDS = st.integers(0, 2**31)


def one_prompt(n):
    return torch.zeros(n, dtype=torch.long)


def test_huge_log_weights_do_not_overflow():
    log_weights = torch.tensor([1000, 999, -math.inf])
    assert (normalised(log_weights, one_prompt(3)) / 3).tolist() == pytest.approx([0.731, 0.269, 0], abs=1e-3)
    assert log_partition(log_weights, one_prompt(3)).item() == pytest.approx(999.215, abs=1e-3)


@pytest.mark.parametrize("divergence", ["kl", "js", "tv", "chi2", 0.5, "0.15"])
def test_h_is_finite_at_both_extremes(divergence):
    rewards = pseudo_reward(divergence)(torch.tensor([-math.inf, 0, 1000]).double())
    assert rewards.float().isfinite().all() and rewards[0] == 0 and rewards[2] > rewards[1]


@pytest.mark.parametrize("divergence", ["JS", 0, 1, 1.5, None])
def test_unknown_divergences_are_named(divergence):
    with pytest.raises(ValueError, match="is unknown"):
        pseudo_reward(divergence)


@given(SEEDS, st.floats(-500, 500))
def test_estimates_ignore_the_scale_of_the_target(seed, shift):
    generator = torch.Generator().manual_seed(seed)
    log_weights, values = torch.randn(2, 30, generator=generator).double() * 3
    group = torch.arange(30) % 3
    plain, shifted = Weighted(log_weights, group), Weighted(log_weights + shift, group)
    assert shifted.moment(values) == pytest.approx(plain.moment(values))
    assert shifted.log_z().value == pytest.approx(plain.log_z().value + shift)
    assert ((plain.ess >= 1) & (plain.ess <= 10 + 1e-9)).all()


def test_a_prompt_where_nothing_passes_is_left_out():
    log_weights, group = torch.tensor([0, 0, -math.inf, -math.inf]), torch.tensor([0, 0, 1, 1])
    assert effective_size(log_weights, group).tolist() == [2, 0]
    under_p = Weighted(log_weights, group)
    assert under_p.moment(torch.tensor([1, 3, 9, 9])).value == 2 and not under_p.trusted


def test_standard_errors_match_the_spread_of_repeated_estimates():
    log_q, log_pi = torch.randn(2, 27).double().log_softmax(1)
    log_target, values = torch.randn(2, 27).double()
    log_target[:9] = -math.inf
    log_p = log_target.log_softmax(0)
    exact = [
        log_target.logsumexp(0),
        log_p.exp() @ values,
        (log_p.exp() * (log_p - log_pi))[9:].sum(),
        (log_p.exp() - log_pi.exp()).abs().sum() / 2,
    ]
    scores = []
    for x in torch.multinomial(log_q.exp(), 300 * 4000, replacement=True).view(300, -1):
        pool = Weighted(log_target[x] - log_q[x], one_prompt(4000))
        found = [pool.log_z(), pool.moment(values[x]), pool.kl(log_target[x] - log_pi[x])]
        found.append(pool.tvd((log_pi[x] - log_q[x]).exp()))
        scores.append([(value - truth) / stderr for (value, stderr), truth in zip(found, exact, strict=True)])
    scores = torch.tensor(scores)
    assert (scores.mean(0).abs() < 4 / math.sqrt(300) + 0.1).all()
    assert ((scores.std(0) - 1).abs() < 4 / math.sqrt(600)).all()


def test_clustered_errors_count_clusters_and_rates_of_zero_have_width():
    values, cluster = torch.tensor([0.0] * 50 + [1.0] * 50), torch.arange(100) // 50
    assert mean(values, cluster).stderr == pytest.approx(0.5)
    assert interval(mean(values[:50]), values[:50]) == pytest.approx((0, 0.0714), abs=1e-3)


def pool_of(*columns):
    features = np.column_stack(columns).astype(float)
    return Pool.of(features, np.zeros(len(features)), np.zeros(len(features), dtype=int))


def test_signed_features():
    goal = np.array([math.tanh(0.5)])
    assert solve(pool_of([1, -1]), goal, goal).lambdas == pytest.approx([0.5], abs=1e-5)


@given(SEEDS, st.integers(1, 4), st.integers(1, 3), st.floats(-4, 4))
def test_the_fit_recovers_any_lambda_at_any_scale(seed, features, prompts, magnitude):
    generator, scale = np.random.default_rng(seed), 10**magnitude
    pool = Pool.of(generator.normal(size=(90, features)) * scale, generator.normal(size=90), np.arange(90) % prompts)
    lambdas = generator.normal(size=features) / 2 / scale
    goal = pool.tilted(lambdas)[2].mean(0)
    assert solve(pool, goal, goal).lambdas * scale == pytest.approx(lambdas * scale, abs=1e-3)
    assert find_conflict(pool, goal, goal) is None


@pytest.mark.parametrize(("low", "high", "mean"), [(0.1, 0.9, 0.25), (0.5, np.inf, 0.5), (-np.inf, 0.1, 0.1)])
def test_an_inequality_binds_only_if_it_must(low, high, mean):
    solution = solve(pool_of([1, 0, 0, 0]), np.array([low]), np.array([high]))
    assert solution.lambdas == pytest.approx([math.log(3 * mean / (1 - mean))], abs=1e-5)


def test_collinear_features_that_agree_share_their_lambda():
    x = np.arange(100) < 20
    pool, goal = pool_of(x, x, ~x), np.array([0.6, 0.6, 0.4])
    solution = solve(pool, goal, goal)
    assert solution.interior and np.isfinite(solution.stderr).all()
    assert pool.tilted(solution.lambdas)[2][0] == pytest.approx(goal, abs=1e-6)


def test_a_conflict_names_only_the_features_in_it():
    x, bystander = np.arange(100) < 20, np.arange(100) % 2
    goal = np.array([0.7, 0.5, 0.6])
    conflict = find_conflict(pool_of(x, bystander, ~x), goal, goal)
    assert (conflict.feature, conflict.given) == (2, [0])
    assert (conflict.low, conflict.high) == pytest.approx((0.3, 0.3))


@given(SEEDS, st.floats(0.05, 0.99))
def test_returns_follow_their_recursion(seed, gamma):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.tensor([5, 1, 3])
    ratios, values = torch.randn(2, 3, 5, generator=generator).double() * (torch.arange(5) < lengths[:, None])
    scores = torch.tensor([0.3, -1.0, -math.inf]).double()
    found = log_returns(ratios, values, scores, lengths, gamma).exp()
    for row, length in enumerate(lengths):
        following = scores[row].exp()
        for t in reversed(range(length)):
            expected = ratios[row, t].exp() * following
            assert found[row, t].item() == pytest.approx(expected.item())
            following = (1 - gamma) * values[row, t].exp() + gamma * expected


def test_qrs_reproduces_the_poisson_case():
    x = np.random.default_rng(0).poisson(10, 200_000)
    curve = WeightPool(poisson.logpmf(x, 11) - poisson.logpmf(x, 10)).curve(np.log([2.0]), resamples=60)
    for name, exact in {"acceptance_rate": 0.49818, "tvd": 0.0035311, "kl": 4.8655e-4}.items():
        value, low, high = curve.estimates[name][:, 0]
        assert abs(value - exact) < high - low < exact / 4  # The interval is four standard errors wide.
    assert curve.estimates["tvd"][0] <= curve.estimates["tvd_bound"][0]


@given(SEEDS, st.floats(0.01, 0.7), st.floats(0.1, 100))
def test_kappa_gives_the_acceptance_rate_asked_for(seed, rate, spread):
    log_weights = np.r_[np.random.default_rng(seed).normal(size=80) * spread, [-np.inf] * 20]
    log_kappa = WeightPool(log_weights).kappa_for_acceptance(rate)
    assert np.exp(np.minimum(log_weights - log_kappa, 0)).mean() == pytest.approx(rate)
