"""QRS, audits and corpora, against enumeration."""

import math
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from scipy.stats import chisquare
from tiny import ALL, HAS, A, B, C

from disco_trl import QRS, Target, audit, descriptive_gap, measure_moments, scorers
from disco_trl.maths.qrs import WeightPool

LOG_A, LOG_Q = tiny.log_probs(tiny.model()), tiny.log_probs(tiny.model(seed=1))
SETTINGS = {"processing_class": tiny.tokenizer(), "max_completion_length": 3}


def hybrid(**changes):
    target = Target(
        tiny.model(), **SETTINGS, **{"features": HAS, "moments": {"b": 0.6}, "constraints": ["a"], **changes}
    )
    target.fit(num_samples=4000)
    return target


def fits(completion_ids, log_p):
    counts, expected = Counter(map(tuple, completion_ids)), log_p.softmax(0) * len(completion_ids)
    observed, common = torch.tensor([counts[ids] for ids in ALL]).double(), expected >= 5
    assert not observed[expected == 0].any()
    cells = [[*values[common], values[~common].sum() + 1e-9] for values in (observed, expected)]
    return chisquare(*cells).pvalue > 1e-3


@pytest.mark.parametrize("rule", [{"acceptance_rate": 0.15}, pytest.param({"max_tvd": 0.15}, marks=pytest.mark.slow)])
def test_samples_follow_p_kappa_and_the_diagnostics_describe_it(rule):
    target = hybrid()
    result = QRS(target, tiny.model(seed=1)).sample(3000, **rule, calibration_samples=4000, seed=0)
    row, log_target = result.diagnostics["per_prompt"][0], target.log_score(None, ALL)
    capped = torch.minimum(log_target, LOG_Q + row["log_kappa"])
    assert len(result) == 3000 and fits(result.completion_ids, capped) and not fits(result.completion_ids, log_target)
    exact = {
        "acceptance_rate": (capped.logsumexp(0) - row["log_kappa"]).exp(),
        "tvd": (capped.softmax(0) - log_target.softmax(0)).abs().sum() / 2,
        "kl": tiny.kl(log_target.log_softmax(0), capped.log_softmax(0)),
        "moment/b": capped.softmax(0) @ tiny.has(B),
    }
    for name, value in exact.items():
        assert abs(row[name] - value) < row[f"{name}_high"] - row[f"{name}_low"], name
    assert row["acceptance_rate"] == pytest.approx(0.15) if "acceptance_rate" in rule else row["tvd_high"] <= 0.15
    assert len(result.diagnostics["curve"]) > 5 and not result.diagnostics["exact"]


def test_the_intervals_cover_the_truth_95_times_in_100():
    log_target = hybrid().log_score(None, ALL)
    log_kappa = float(log_target.logsumexp(0)) + 1.5
    capped = torch.minimum(log_target, LOG_Q + log_kappa)
    exact = {
        "acceptance_rate": (capped.logsumexp(0) - log_kappa).exp(),
        "tvd": (capped.softmax(0) - log_target.softmax(0)).abs().sum() / 2,
        "tvd_bound": 1 - (capped.logsumexp(0) - log_target.logsumexp(0)).exp(),
        "kl": tiny.kl(log_target.log_softmax(0), capped.log_softmax(0)),
        "b": capped.softmax(0) @ tiny.has(B),
    }
    covered, runs = Counter(), 150
    for seed, x in enumerate(torch.multinomial(LOG_Q.exp(), runs * 3000, replacement=True).view(runs, -1)):
        pool = WeightPool((log_target - LOG_Q)[x].numpy(), {"b": tiny.has(B)[x].numpy()})
        for name, (_, low, high) in pool.curve(np.array([log_kappa]), seed, 200).estimates.items():
            covered[name] += bool(low[0] <= exact[name] <= high[0])
    for name in exact:
        assert abs(covered[name] / runs - 0.95) < 4 * math.sqrt(0.95 * 0.05 / runs), name


def test_the_base_model_gives_exact_samples_with_no_reference_pass(monkeypatch):
    target = hybrid()
    with monkeypatch.context() as patch:
        patch.setattr(target.reference, "score", None)
        patch.setattr(target.reference, "agreement", None)  # Its checks score a few samples.
        result, plain = QRS(target).sample(3000, seed=0), hybrid(moments=None)
    assert fits(result.completion_ids, target.log_score(None, ALL)) and result.diagnostics["tvd_bound"] < 1e-6
    # What is left is λ's error, which a target of constraints alone does not have.
    assert not result.diagnostics["exact"] and result.diagnostics["tvd"] == target.report.groups[""].tvd_error
    result = QRS(plain).sample(3000, seed=0)
    assert result.diagnostics["exact"] and result.diagnostics["tvd_high"] == 0
    assert fits(result.completion_ids, plain.log_score(None, ALL))


def test_samples_that_fail_a_constraint_skip_the_reference():
    target, scored = hybrid(), []
    score = target.reference.score
    target.reference.score = lambda prompts, ids, lengths: scored.append(ids) or score(prompts, ids, lengths)
    QRS(target, tiny.model(seed=1)).sample(20, acceptance_rate=0.1)
    assert scored and all((ids == A).any(1).all() for ids in scored)


def test_each_prompt_has_its_own_kappa_and_results_are_in_order():
    prompts = ["a", "b c", "d"] * 7
    result = QRS(hybrid(), tiny.model(seed=1)).sample(3, prompts, acceptance_rate=0.05)
    assert result.prompts == [prompt for prompt in prompts for _ in range(3)]
    assert all("a" in text for text in result.completions)
    assert len({row["log_kappa"] for row in result.diagnostics["per_prompt"]}) == 3


def test_resampling_nears_the_target_at_a_fixed_cost():
    target = hybrid()
    result = QRS(target).resample(600, pool_size=128, seed=0)
    assert result.diagnostics["drawn"] == 600 * 128 and fits(result.completion_ids, target.log_score(None, ALL))


def test_a_budget_returns_what_it_has_and_why():
    target = Target(tiny.model(), **SETTINGS, constraints=lambda prompts: [prompt == "a" for prompt in prompts])
    with pytest.warns(UserWarning, match="1 of 2 prompts have fewer than 5"):
        result = QRS(target).sample(5, ["a", "b"], max_samples=300)
    assert result.prompts == ["a"] * 5 and "max_samples=300" in result.diagnostics["stopped"]


def test_streaming_is_lazy_and_seeds_repeat():
    sampler = QRS(hybrid())
    assert "a" in next(sampler.stream(10**9)).completion
    first, again, other = (sampler.sample(30, seed=seed).completions for seed in (1, 1, None))
    assert first == again != other != sampler.sample(30).completions


@pytest.mark.parametrize("arguments", [{"n": 0}, {"acceptance_rate": 25}, {"acceptance_rate": 0.1, "max_tvd": 0.1}])
def test_bad_requests_are_refused_at_once(arguments):
    with pytest.raises(ValueError, match=list(arguments)[-1]):
        QRS(hybrid()).stream(**{"n": 1, **arguments})


def test_the_trainer_samples_from_its_target(tmp_path):
    trainer = tiny.trainer(
        tmp_path, features=HAS, moments={"b": 0.6}, constraints=["a"], max_steps=30, fit_samples=8000
    )
    trainer.train()
    result = trainer.sample(1500, max_tvd=0.02, calibration_samples=2000, seed=0)
    assert all(row["a"] for row in result.features)
    assert np.mean([row["b"] for row in result.features]) == pytest.approx(0.6, abs=4 * math.sqrt(0.24 / 1500) + 0.02)


def test_an_audit_compares_models_by_group():
    models = {"first": tiny.model(), "second": tiny.model(seed=1)}
    table = audit(
        models,
        HAS,
        ["a", "b c"],
        group_by="prompt",
        num_samples=6000,
        moments={"a": (None, 0.999), "b": 0.99},
        **SETTINGS,
    )
    rows = {(row["model"], row["feature"], row["group"]): row for row in table if row["quantity"] == "moment"}
    for label, network in models.items():
        row = rows[label, "b", "b c"]
        assert abs(row["value"] - tiny.log_probs(network, (B, C)).exp() @ tiny.has(B)) < 4 * row["stderr"]
        assert row["low"] < row["value"] < row["high"] and row["met"] is False and rows[label, "a", None]["met"]
    assert "second" in str(table) and len(table.to_pandas()) == len(table)


def test_an_audit_against_a_target_adds_the_divergences():
    target = hybrid()
    rows = {row["quantity"]: row for row in audit(tiny.model(seed=1), target=target, num_samples=6000)}
    log_p = target.log_score(None, ALL).log_softmax(0)
    exact = {"kl_p_pi": tiny.kl(log_p, LOG_Q), "kl_pi_a": tiny.kl(LOG_Q, LOG_A)}
    exact["tvd"] = float((log_p.exp() - LOG_Q.exp()).abs().sum() / 2)
    assert all(abs(rows[name]["value"] - value) < 4 * rows[name]["stderr"] for name, value in exact.items())
    assert rows["ess"]["value"] > 100


def test_a_corpus_is_cut_and_ended_as_samples_are():
    features = {"d": HAS["d"], "length": scorers.Length()}
    for corpus in (["a", "a b c d"], Dataset.from_dict({"prompt": ["d", "d"], "completion": ["a", "a b c d"]})):
        table = measure_moments(corpus, features, tiny.model(), **SETTINGS)
        assert [row["value"] for row in table] == [0, 2.5] and table[0]["high"] > 0
    with pytest.raises(ValueError, match="Row 2 of the corpus"):
        measure_moments(["a", None], features, tiny.model(), **SETTINGS)


def test_the_pythagorean_identity(tmp_path):
    drawn = torch.multinomial((LOG_A + 2 * tiny.has(B) + tiny.count(C) * 0.3).softmax(0), 4000, replacement=True)
    corpus, log_data = (
        [{"completion": list(ALL[i])} for i in drawn],
        (drawn.bincount(minlength=len(ALL)) / 4000).double().log(),
    )
    features = {"c": HAS["c"], "b": HAS["b"], "same": HAS["b"]}
    moments = [float(log_data.exp() @ tiny.has(token)) for token in (B, C)]
    log_p = tiny.exact_target([LOG_A], [tiny.has(B), tiny.has(C)], moments)[0][0]
    assert tiny.kl(log_data, LOG_A) == pytest.approx(tiny.kl(log_data, log_p) + tiny.kl(log_p, LOG_A), abs=1e-5)

    gap = descriptive_gap(corpus, features, tiny.model(), 20_000, **SETTINGS)
    assert abs(gap.gap - tiny.kl(log_p, LOG_A)) < 4 * gap.stderr < 0.1
    assert [row["feature"] for row in gap.features][1:] in (["c", "same"], ["c", "b"]) and gap.features[2][
        "added"
    ] < 1e-6

    trainer = tiny.trainer(tmp_path, features=features, moments=corpus, fit_samples=20_000, max_steps=1)
    trainer.fit()
    ours = trainer.target.log_score(None, ALL).log_softmax(0)
    assert abs(tiny.kl(log_data, LOG_A) - tiny.kl(log_data, ours) - tiny.kl(ours, LOG_A)) < 4 * gap.stderr
