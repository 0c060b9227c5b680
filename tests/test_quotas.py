"""`quota` and `unique` give exact counts, and leave the rest of p as it is."""

from collections import Counter

import markov
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from disco_trl import QRS, SMC, Proposal, Target, scorers
from disco_trl.maths.quotas import count_bounds

SHARES = {"a": 0.2, "b": 0.5, "c": 0.3}


def first(completions):
    return [(text.split() or ["none"])[0] for text in completions]


def last(completions):
    return [text.split()[-1] for text in completions]


def labelled(length=1, moments=None, **declared):
    features = {"first": first, "last": last}
    return markov.target(0.6, 0.1, length, features=features, moments=moments or {"first": SHARES}, **declared)


def counted(samples, feature="first", prompt=None):
    rows = zip(samples.prompts, samples.features, strict=True)
    return Counter(features[feature] for own, features in rows if prompt in (None, own))


@pytest.mark.parametrize("sampler, proposal", [(QRS, None), (SMC, None), (QRS, Proposal(temperature=1.3))])
def test_one_prompts_rows_are_ps_given_their_labels(sampler, proposal):
    space = tiny.completions(2)
    target = Target(
        tiny.model(), tiny.tokenizer(), features={"first": first}, moments={"first": SHARES}, max_completion_length=2
    )
    samples = sampler(target, proposal).sample(3000, "b", max_tvd=proposal and 0.1, quota=True, seed=0)
    assert counted(samples) == {"a": 600, "b": 1500, "c": 900}
    assert samples.diagnostics["exact"] == (sampler is QRS and not proposal)
    assert bool(target.report.groups) == bool(proposal)
    a, found = tiny.log_probs(tiny.model(), (tiny.B,), space).exp(), Counter(map(tuple, samples.completion_ids))
    starts = torch.tensor([ids[0] for ids in space])
    masks = {label: starts == tiny.WORDS.index(label) for label in SHARES}
    p = sum(a * mask * SHARES[label] / a[mask].sum() for label, mask in masks.items())
    observed, expected = np.array([found[ids] for ids in space]), 3000 * p.numpy()
    if proposal is None:
        assert chisquare(observed[p > 0], expected[p > 0], ddof=2).pvalue > 1e-3
    assert abs(observed - expected).sum() / 6000 < 0.1
    # The scarce label is not left to the end.
    assert Counter(row["first"] for row in samples.features[-500:])["a"] == pytest.approx(100, abs=4 * 9)


@pytest.mark.parametrize("sampler, n, rows", [(QRS, 1, 3000), (QRS, 1500, 2), (SMC, 1500, 2)])
def test_an_average_leaves_each_prompt_its_rows_and_its_own_shares(sampler, n, rows):
    prompts, a = markov.prompts(rows, high=0.5), np.array([[0.6, 0.2, 0.2], [0.1, 0.45, 0.45]])
    tilt = np.ones(3)
    for _ in range(200):
        p = a * tilt / (a @ tilt)[:, None]
        tilt *= np.array(list(SHARES.values())) / p.mean(0)
    samples = sampler(labelled()).sample(n, prompts, quota=True, seed=0)
    assert counted(samples) == {"a": 600, "b": 1500, "c": 900}
    assert Counter(row["id"] for row in samples.columns) == dict.fromkeys(range(rows), n)
    for prompt, shares in zip(("low", "high"), p, strict=True):
        found = np.array([counted(samples, prompt=prompt)[label] for label in SHARES]) / 1500
        # Fixed totals halve the variance, or better.
        assert (abs(found - shares) < 4 * np.sqrt(p.mean(0) * (1 - p.mean(0)) / 3000)).all()


def test_rounding_in_groups_adds_up():
    prompts = [{"prompt": "low", "id": number} for number in range(40)]
    samples = QRS(labelled(moments_by="id")).sample(3, prompts, quota=True, seed=0)
    assert counted(samples) == {"a": 24, "b": 60, "c": 36}
    for number in range(40):
        own = Counter(row["first"] for row in samples.features[3 * number : 3 * number + 3])
        assert all(abs(own[label] - 3 * share) < 1 for label, share in SHARES.items())


def test_each_row_may_have_its_own_counts():
    rows = [{"prompt": "low", "want": {"a": 0.25, "b": 0.75}}, {"prompt": "high", "want": {"a": 0.5, "c": 0.5}}]
    target = markov.target(0.6, 0.1, features={"first": first}, moment_columns={"first": "want"})
    samples = QRS(target).sample(8, rows, quota=True, seed=0)
    assert [counted(samples, prompt=row["prompt"]) for row in rows] == [{"a": 2, "b": 6}, {"a": 4, "c": 4}]


def test_two_features_both_get_their_counts():
    target = labelled(2, {"first": SHARES, "last": {"a": 0.1, "b": (0.6, 0.7)}})
    samples = QRS(target).sample(100, ["low", "high"], quota=True, seed=0)
    ends = counted(samples, "last")
    assert counted(samples) == {"a": 40, "b": 100, "c": 60} and ends["a"] == 20 and 120 <= ends["b"] <= 140


def test_booleans_are_labels_too():
    features = {"a": markov.A, "b": markov.B, "n": markov.COUNT}
    target = markov.target(0.6, features=features, moments={"a": 0.5, "b": 0.5})
    dataset = QRS(target).sample(5, ["low", "high", "low"], quota=True, seed=0).to_dataset()
    assert sorted([sum(dataset["a"]), sum(dataset["b"])]) == [7, 8] and dataset.features["a"].dtype == "bool"
    with pytest.raises(ValueError, match="quota needs shares"):
        QRS(markov.target(0.6, features=features, moments={"n": 0.5})).sample(4, "low", quota=True)


def test_a_choice_that_the_model_seldom_gives_is_filled_too():
    options = ["a b c a b", "b", "c"]
    declared = {"features": {"first": scorers.Choice(options)}, "moments": {"first": "uniform"}}
    samples = QRS(Target(tiny.model(), tiny.tokenizer(), **declared, max_completion_length=7)).sample(
        30, "a", quota=True
    )
    assert counted(samples) == dict.fromkeys(options, 10)


def test_unique_is_sampling_without_replacement():
    """Texts "a", "b" and "c" have chances 0.6, 0.2 and 0.2, so two draws miss "a" with a chance of 0.1."""
    sampler = QRS(markov.target(0.6))
    pairs = [sampler.sample(2, "low", unique=True, seed=seed).completions for seed in range(150)]
    assert all(left != right for left, right in pairs)
    assert sum(" a" in pair for pair in pairs) / 150 == pytest.approx(0.9, abs=4 * 0.3 / 150**0.5)


@pytest.mark.parametrize("moments_by", [None, "prompt"])
def test_an_interrupted_stream_goes_on_to_the_same_counts(moments_by):
    sampler, options = QRS(labelled(7, moments_by=moments_by)), {"quota": True, "unique": True, "drafts": True}
    whole = list(sampler.stream(50, ["low", "high"], seed=0, **options))
    for cut in (30, 101, len(whole) - 20):
        rest = list(sampler.stream(50, ["low", "high"], seed=0, earlier=whole[:cut], **options))
        rows = [sample for sample in whole[:cut] + rest if not sample.draft]
        assert Counter(row.features["first"] for row in rows) == {"a": 20, "b": 50, "c": 30}
        assert len({row.text for row in rows}) == 100 and sum(row.index for row in rows) == 50
        assert len(rest) < len(whole) - cut + 25


def test_what_cannot_be_had_stops_soon_and_says_why():
    with pytest.warns(UserWarning, match="repeats"):
        samples = QRS(markov.target(0.6)).sample(50, "low", unique=True, seed=0)
    assert len(samples) == 3 and 1000 <= samples.diagnostics["repeats"] < samples.diagnostics["drawn"] < 3000
    with pytest.warns(UserWarning, match="lack 5 of 'first=z'"):
        samples = QRS(labelled(moments={"first": {"a": 0.5, "z": 0.5}})).sample(10, "low", quota=True, seed=0)
    assert counted(samples) == {"a": 5} and samples.diagnostics["drawn"] < 5000
    with pytest.warns(UserWarning, match="max_samples=12 draws"):
        target = labelled(moments={"first": {"a": 0.05, "b": 0.9, "c": 0.05}})
        samples = QRS(target).sample(10, ["low", "high"], quota=True, max_samples=12, seed=0)
    assert counted(samples) <= Counter(a=1, b=18, c=1) and len(samples) < 20


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2)), min_size=1, max_size=6),
    st.integers(1, 40),
    st.integers(0, 3),
)
def test_some_counts_meet_the_bounds(parts, rows, rest):
    weights, widths = np.array(parts).T
    shares = (weights + 0.1) / (weights.sum() + 0.1 * len(parts) + rest)
    ranges = np.stack([shares - widths / 30, shares + widths / 30]).clip(0, 1)
    (low, high), _ = count_bounds(ranges, not rest, rows, np.zeros(len(parts) + 1))
    assert (low <= high).all() and low.sum() <= rows <= high.sum()
    assert (low[:-1] > ranges[0] * rows - 1).all() and (high[:-1] < ranges[1] * rows + 1).all()
