"""Verdicts, intervals and `trusted`, on models whose true rates are known."""

import math

import markov
import numpy as np
import pytest
import tiny
import torch
from markov import COUNT, A

from disco_trl import UnreachableError, audit, scorers
from disco_trl.measuring.verdicts import Measure
from disco_trl.report import write_report


def audited(rate, high=None, prompts="low", length=1, feature=A, **arguments):
    table = audit(markov.model(rate, high), {"a": feature}, prompts, **markov.settings(length), **arguments)
    return {(row["quantity"], row.get("group")): row for row in table}


@pytest.mark.parametrize(
    ("rate", "goal", "tolerance", "verdict"),
    [
        (0.5, 0.5, None, "met"),
        (0.47, 0.5, None, "met"),
        (0.42, 0.5, None, "missed"),
        (0.42, 0.5, 0.1, "met"),
        (0.04, (None, 0.01), None, "missed"),
        (0.009, (None, 0.01), None, "met"),
        (1e-6, 0.02, None, "missed"),
        (0.98, 1, None, "missed"),
        (1 - 1e-6, 1, None, "met"),
        (0.5, 0.5, 0.001, "inconclusive"),
    ],
)
def test_the_whole_interval_decides(rate, goal, tolerance, verdict):
    row = audited(rate, moments={"a": goal}, tolerance=tolerance)["moment", None]
    assert row["verdict"] == verdict and row["met"] == (verdict == "met")


def test_a_real_features_tolerance_follows_its_scale():
    for unit in (1e-3, 1e3):
        scaled = scorers.lift(lambda text, unit=unit: unit * text.count("a"))
        found = [audited(0.5, length=4, feature=scaled, moments={"a": g * unit})["moment", None] for g in (2.03, 2.2)]
        assert [row["verdict"] for row in found] == ["met", "missed"]


def test_less_evidence_is_inconclusive_and_more_is_drawn_until_it_decides():
    settings = {"prompts": markov.prompts(200, 0.5), "group_by": "id", "moments": {"a": 0.5}, "num_samples": 256}
    few, enough = (audited(0.1, 0.9, **settings, max_samples=most) for most in (256, 20_000))
    assert {few["moment", str(i)]["verdict"] for i in range(200)} == {"inconclusive"}
    assert {enough["moment", str(i)]["verdict"] for i in range(200)} == {"missed"}


def test_chance_misses_none_of_many_groups_that_are_on_their_goal():
    rows = audited(0.5, prompts=markov.prompts(40), length=2, feature=COUNT, group_by="id", moments={"a": 1})
    assert {row["verdict"] for (kind, _), row in rows.items() if kind == "moment"} == {"met"}


def test_grouping_leaves_the_overall_row_alone():
    prompts = markov.prompts(5000, 0.02)
    plain, grouped = (audited(0.1, 0.9, prompts, group_by=by) for by in (None, "prompt"))
    assert plain["moment", None] == grouped["moment", None] and plain["moment", None]["high"] < 0.15
    assert grouped["moment", "high"]["stderr"] < 0.02 and abs(grouped["moment", "high"]["value"] - 0.9) < 0.06


def test_percentages_are_refused_also_where_a_scorer_returns_floats():
    for feature in (A, scorers.lift(lambda text: float("a" in text))):
        with pytest.raises(UnreachableError, match="For 5%, write 0.05"):
            audited(0.3, feature=feature, moments={"a": (None, 5)})
    assert audited(0.3, feature=COUNT, moments={"a": (None, 5)})["moment", None]["met"]


@pytest.mark.parametrize(("prompts", "high"), [(2, 0.8), (3000, 0.8), (3000, 0.2)])
def test_the_spread_between_prompts_is_not_their_noise(prompts, high):
    rows = audited(0.2, high, markov.prompts(prompts, 0.5), moments={"a": (0.1, None)}, num_samples=2048)
    for kind, truth in (("spread", (high - 0.2) / 2), ("highest_prompt", high), ("lowest_prompt", 0.2)):
        row = rows[kind, None]
        assert abs(row["value"] - truth) <= row["high"] - row["low"] < 0.35, kind


@pytest.mark.parametrize("rate", [0.003, 0.05, 0.5])
@pytest.mark.parametrize("kind", ["binary", "count", "skewed"])
def test_intervals_cover_the_truth(rate, kind):
    hits = torch.rand(400, 1024, 4, generator=torch.Generator().manual_seed(0)) < rate
    values = {"binary": hits[..., 0], "count": hits.sum(2), "skewed": hits.sum(2) ** 2 / 3}[kind].double()
    truth = {"binary": rate, "count": 4 * rate, "skewed": (4 * rate + 12 * rate**2) / 3}[kind]
    assert np.mean([(found := Measure.of_mean(row)).low <= truth <= found.high for row in values]) >= 0.9


@pytest.mark.parametrize(
    ("rate", "prompts", "least_trusted"), [(1e-4, 1000, 0), (0.005, 1000, 0), (0.02, 1, 0), (0.2, 50, 15)]
)
def test_trusted_estimates_are_right(rate, prompts, least_trusted):
    target = markov.target(rate, features=None, reward_funcs=A, beta=1 / math.log((1 - rate) / rate))
    truth, trusted, wrong = -math.log(4 * rate * (1 - rate)) / 2, 0, 0
    for seed in range(20):
        table = audit(target.reference, prompts=markov.prompts(prompts), target=target, seed=seed)
        rows = {row["quantity"]: row for row in table}
        trusted += rows["trusted"]["value"]
        wrong += rows["trusted"]["value"] and abs(rows["kl_p_pi"]["value"] - truth) > 3 * rows["kl_p_pi"]["stderr"]
    assert trusted >= least_trusted and not wrong


def test_the_report_and_the_card_show_what_was_cut_off_and_how_prompts_differ(tmp_path):
    trainer = tiny.trainer(tmp_path, prompts=["a", "d"], features=tiny.HAS, moments={"b": 0.95}, max_steps=1)
    record = write_report(trainer)
    rows = {row["quantity"]: row for row in record["results"]}
    cut = torch.tensor([ids[-1] != tiny.EOS for ids in tiny.ALL])
    truth = np.mean([float(tiny.log_probs(tiny.model(), (word,)).exp()[cut].sum()) for word in (tiny.A, tiny.D)])
    assert abs(rows["truncated"]["after"] - truth) < rows["truncated"]["after_high"] - rows["truncated"]["after_low"]
    assert record["outcome"] == "missed" and "not met" in record["verdict"] and "cut off" in record["verdict"]
    trainer.create_model_card()
    for page in ((tmp_path / "_report/report.html").read_text(), (tmp_path / "README.md").read_text()):
        assert "cut off at the length cap" in page and "between prompts" in page and "missed" in page
