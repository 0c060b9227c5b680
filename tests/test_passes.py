"""pass@k against enumeration, and prompts that nothing solves."""

import math
from itertools import combinations

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import A, B, C

from disco_trl import audit
from disco_trl.measuring.passes import chance_of_any
from disco_trl.report import write_report


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_the_estimate_is_the_mean_over_all_subsets(right, data):
    k = data.draw(st.integers(1, len(right)))
    subsets = list(combinations(right, k))
    assert chance_of_any(sum(right), len(right), k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def starts_right(completion_ids, **columns):
    """It turns on the first token, which stratified samples would hit too regularly."""
    return [ids[0] == A and B not in ids for ids in completion_ids]


@pytest.mark.parametrize("role", ["constraints", "reward_funcs"])
def test_pass_at_k_and_distinct_answers_match_enumeration(role):
    settings = {"processing_class": tiny.tokenizer(), "max_completion_length": 3, role: starts_right}
    rows = audit(tiny.model(), prompts="c", num_samples=4096, max_samples=4096, max_pass_k=8, **settings)
    found = {row["quantity"]: row for row in rows}
    chances = tiny.log_probs(tiny.model(), (C,)).exp()[torch.tensor(starts_right(tiny.ALL))]
    exact = {f"pass@{k}": 1 - (1 - chances.sum()) ** k for k in (1, 2, 4, 8)}
    exact |= {"distinct_right@8": (1 - (1 - chances) ** 8).sum(), "unsolved": (1 - chances.sum()) ** 8}
    for name, value in exact.items():
        row = found[name]
        assert abs(row["value"] - value) < 3.5 * row["stderr"], name
        assert 1.9 * row["stderr"] < (row["high"] - row["low"]) / 2 < 3 * row["stderr"], name


def test_a_graded_reward_has_no_pass_at_k():
    def length(completion_ids, **columns):
        return list(map(len, completion_ids))

    settings = {"processing_class": tiny.tokenizer(), "max_completion_length": 3, "num_samples": 64}
    rows = audit(tiny.model(), reward_funcs=[length, starts_right], **settings)
    assert {row["feature"] for row in rows if "@" in row["quantity"]} == {"starts_right"}


@pytest.mark.filterwarnings("ignore:With", "ignore:No sample in a batch")
def test_unsolvable_prompts_are_counted_cost_little_and_do_not_hold_back_the_rate(tmp_path, caplog):
    def solves(completion_ids, number, **columns):
        return [A in ids and own >= 16 for ids, own in zip(completion_ids, number, strict=True)]

    rows = [{"prompt": "c", "number": number} for number in range(40)]
    sizes = {"max_steps": 60, "eval_samples": 640, "max_pass_k": 16, "logging_steps": 10, "token_credit": False}
    trainer = tiny.trainer(tmp_path, prompts=rows, constraints=[solves], constraint_rate=0.8, **sizes)
    with pytest.warns(UserWarning, match=r"of the 16 prompts that the fit tried.*the other 24"):
        trainer.train()
    last = trainer.state.log_history[-2]
    assert (last["prompts_unsolved"], last["prompts_tried"]) == (16, 40) and "16 of the 40 prompts" in caplog.text
    assert trainer.fit_samples_drawn == 1024
    assert last["constraint_rate"] < 0.65 and last["constraint_rate_solvable"] > 0.8 and last["sharpening"] < 0.5

    results = {row["quantity"]: row for row in write_report(trainer)["results"]}
    assert math.isclose(results["unsolved"]["after"] * 40, 16)
    assert results["pass@1"]["before_high"] < results["pass@1"]["after"]
    assert (tmp_path / "figures" / "passes.png").stat().st_size


@pytest.mark.parametrize("role", ["constraints", "reward_funcs"])
def test_an_audit_takes_one_scorer_with_no_features(role):
    settings = {"processing_class": tiny.tokenizer(), "max_completion_length": 3, role: tiny.HAS["a"]}
    table = audit(tiny.model(), num_samples=64, max_samples=64, max_pass_k=4, **settings)
    assert any(row["quantity"] == "pass@4" for row in table)
