import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from tiny import ALL, BOS, EOS, HAS, A, B, C, D
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from disco_trl import Proposal, Target, UnreachableError, scorers
from disco_trl.ebm.saving import FORMAT_VERSION
from disco_trl.scorers.calling import ScorerError

SIGNED = scorers.lift(lambda text: text.count("a") - 2.5 * text.count("b"))


def target(network=None, **declaration):
    return Target(network or tiny.model(), tiny.tokenizer(), max_completion_length=3, **declaration)


def close(estimate, stderr, exact):
    return abs(estimate - float(exact)) < 4 * stderr < 0.5


@pytest.mark.parametrize(
    "proposal",
    [None, Proposal(temperature=2.0), Proposal(prompt="c {prompt}"), Proposal(tiny.model(seed=1, spread=0.05))],
    ids=["base", "tempered", "prompted", "separate"],
)
def test_lambda_and_z_match_enumeration_under_any_proposal(proposal):
    log_a, features = tiny.log_probs(tiny.model()), [tiny.has(B), tiny.count(A) - 2.5 * tiny.count(B)]
    _, lambdas = tiny.exact_target([log_a], features, [0.5, -1.2], tiny.has(C))
    fitted = target(features={**HAS, "signed": SIGNED}, moments={"b": 0.5, "signed": -1.2}, constraints=["c"])
    report = fitted.fit(proposal=proposal, num_samples=30_000)
    for name, exact in zip(["b", "signed"], lambdas, strict=True):
        assert close(fitted.lambdas[name], report.stderr[name], exact)
    assert close(*report.groups[""].log_z, fitted.log_score(None, ALL).logsumexp(0))
    assert 100 < report.ess < 30_000


def test_lambdas_standard_error_is_calibrated():
    exact = tiny.exact_target([tiny.log_probs(tiny.model())], [tiny.has(B)], [0.7])[1].item()
    fitted = target(features=HAS, moments={"b": 0.7})
    reports = [fitted.fit(num_samples=256, seed=seed) for seed in range(60)]
    scores = torch.tensor([(report.lambdas["b"] - exact) / report.stderr["b"] for report in reports])
    assert abs(scores.mean()) < 4 / math.sqrt(60) and abs(scores.std() - 1) < 4 / math.sqrt(120)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize(
    ("by", "groups"),
    [(None, {"": [0, 1, 2]}), ("prompt", {"a": [0], "b c": [1], "d": [2]}), ("kind", {"x": [0, 1], "y": [2]})],
)
def test_moments_on_average_or_in_each_group(family, by, groups):
    network = tiny.model(family)
    log_as = [tiny.log_probs(network, ids) for ids in [(A,), (B, C), (D,)]]
    fitted = target(network, features=HAS, moments={"b": 0.6}, moments_by=by)
    report = fitted.fit(Dataset.from_dict({"prompt": ["a", "b c", "d"], "kind": ["x", "x", "y"]}), num_samples=12_000)
    assert report.groups.keys() == groups.keys()
    for group, members in groups.items():
        exact = tiny.exact_target([log_as[i] for i in members], [tiny.has(B)], [0.6])[1]
        assert close(report.groups[group].lambdas["b"], report.groups[group].stderr["b"], exact)


def test_log_score_is_the_product_of_all_factors():
    declared = {"moments": {"b": (0.6, None), "d": (None, 0.9)}, "constraints": ~HAS["c"], "beta": 2.0}
    fitted = target(
        features=HAS, reward_funcs=[SIGNED, scorers.Length()], reward_weights=[0.5, 3], temperature=0.7, **declared
    )
    with pytest.raises(RuntimeError, match="fit"):
        fitted.log_score(None, ALL)
    fitted.fit()
    reward = 0.5 * (tiny.count(A) - 2.5 * tiny.count(B)) + 3 * torch.tensor(list(map(len, ALL)))
    expected = tiny.log_probs(tiny.model(), temperature=0.7) + fitted.lambdas["b"] * tiny.has(B) + reward / 2
    assert fitted.lambdas["b"] > 0 and fitted.lambdas["d"] == 0
    torch.testing.assert_close(fitted.log_score(None, ALL), expected + (1 - tiny.has(C)).log(), atol=1e-4, rtol=0)
    assert torch.equal(fitted.log_score("a", ["b", "a b d"]), fitted.log_score("a", [[B, EOS], [A, B, D]]))
    assert fitted.log_score(None, [[EOS, B]]).item() == -math.inf


def test_sampled_pieces_are_not_retokenised():
    core = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4, "c": 5}, [("a", "b")]))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    fitted = Target(tiny.model(), tokenizer, constraints=scorers.Regex("^ab$"), max_completion_length=3)
    expected = tiny.log_probs(tiny.model(), space=[(2, 3, EOS), (4, EOS)])
    torch.testing.assert_close(fitted.log_score(None, [[2, 3, EOS], [4, EOS]]), expected, atol=1e-4, rtol=0)


def test_a_moment_of_zero_or_one_on_a_binary_feature_is_a_constraint():
    fitted = target(features={**HAS, "length": scorers.Length()}, moments={"a": 1, "b": 0, "length": 2.8})
    fitted.fit()
    assert list(fitted.lambdas) == ["length"]
    assert torch.equal(fitted.log_score(None, ALL).isfinite(), (tiny.has(A) * (1 - tiny.has(B))).bool())


def test_collinear_features_that_agree_just_work():
    fitted = target(
        features={"b": HAS["b"], "same": HAS["b"], "not": ~HAS["b"]}, moments={"b": 0.7, "same": 0.7, "not": 0.3}
    )
    fitted.fit(num_samples=8000)
    assert fitted.log_score(None, ALL).softmax(0) @ tiny.has(B) == pytest.approx(0.7, abs=0.03)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (
            {"moments": {"b": 0.7, "a": 0.5, "not_b": 0.6}},
            "'not_b' a mean of 0.6 together with 'b' at 0.7.* 0.3 and 0.3",
        ),
        ({"moments": {"length": (5, None)}}, "'length' a mean of at least 5.* 1 and 3"),
        ({"moments": {"b": 1.5}}, "'b' a mean of 1.5.* 0 and 1"),
        ({"moments": {"b": 0.5}, "constraints": ["not_b"]}, "'b'.*constraint on 'not_b'.* 0 and 0"),
        ({"constraints": ["b", "not_b"]}, r"None of \d+ samples met every constraint \('b' in \d+, 'not_b' in \d+\)"),
    ],
)
def test_unreachable_targets_name_the_features_and_the_range(declared, message):
    fitted = target(features={**HAS, "not_b": ~HAS["b"], "length": scorers.Length()}, **declared)
    with pytest.raises(UnreachableError, match=message):
        fitted.fit(max_samples=4096)
    assert not fitted.report.groups


def test_a_plain_contradiction_is_found_on_the_first_pool():
    seen = []
    features = {"b": HAS["b"], "not_b": scorers.lift(lambda text: seen.append(text) or "b" not in text)}
    with pytest.raises(UnreachableError):
        target(features=features, moments={"b": 0.7, "not_b": 0.6}).fit()
    assert len(seen) == 1024


def test_a_prompt_where_nothing_passes_is_reported_and_costs_no_more_draws():
    fitted = target(constraints=lambda prompts: [prompt == "a" for prompt in prompts])
    with pytest.warns(UserWarning, match="1 of the 2 prompts that the fit tried, such as 'b'"):
        assert fitted.fit(["a", "b"], num_samples=128).groups[""].samples == 128


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"features": HAS, "moments": {"aa": 0.5}}, "Did you mean 'a'"),
        ({"features": HAS, "moments": {"a": (0.6, 0.4)}}, "at least 0.6 and at most 0.4"),
        ({"features": HAS, "moments": {"a": "half"}}, "a number or"),
        ({"features": HAS, "moments": {"a": math.nan}}, "a number or"),
        ({"features": HAS, "moments": {"a": 0.5}, "constraints": "a"}, "is a constraint"),
        ({"features": {"a": scorers.Compiles}}, "Pass an instance"),
        ({"features": {"a": ["word"]}}, "must be a scorer"),
        ({"reward_funcs": SIGNED, "reward_weights": [1, 2]}, "each of 1 rewards"),
        ({"reward_funcs": SIGNED, "beta": -1}, "must be positive"),
        ({"features": HAS, "moments": {"a": 0.5}, "moments_by": "kind"}, "not a column"),
        ({"constraints": scorers.Length()}, "must be 0 or 1"),
    ],
)
def test_bad_declarations_name_their_fault(declared, message):
    with pytest.raises((ValueError, TypeError, ScorerError), match=message):
        target(**declared).fit()


def test_a_proposal_needs_the_same_vocabulary():
    with pytest.raises(ValueError, match="another vocabulary"):
        target(constraints=HAS["a"]).fit(proposal=tiny.model(vocab_size=8))


@pytest.fixture
def saved(tmp_path):
    tiny.model().save_pretrained(tmp_path / "base"), tiny.tokenizer().save_pretrained(tmp_path / "base")
    declared = {"moments": {"b": (0.6, None), "mine": 0.1}, "constraints": ~HAS["c"], "moments_by": "prompt"}
    fitted = Target(
        str(tmp_path / "base"),
        features={**HAS, "mine": SIGNED},
        max_completion_length=3,
        **declared,
    )
    fitted.fit(["a", "b"])
    fitted.save_pretrained(tmp_path)
    return fitted


def test_a_saved_target_scores_alike_in_another_process(saved, tmp_path):
    script = (
        "import sys; from disco_trl import Target, scorers\n"
        "mine = scorers.lift(lambda text: text.count('a') - 2.5 * text.count('b'))\n"
        "target = Target.from_pretrained(sys.argv[1], scorers={'mine': mine})\n"
        "print(target.log_score('b', ['a b', 'd', 'b b a']).tolist())"
    )
    output = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True).stdout
    assert json.loads(output.splitlines()[-1]) == pytest.approx(saved.log_score("b", ["a b", "d", "b b a"]).tolist())


def test_a_saved_target_refuses_what_it_cannot_reproduce(saved, tmp_path):
    file, mine = tmp_path / "target.json", {"mine": SIGNED}
    text = file.read_text()
    with pytest.raises(ValueError, match=r"Pass \['mine'\] again"):
        Target.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="made for the base model"):
        Target.from_pretrained(tmp_path, tiny.model(seed=1), tiny.tokenizer(), mine)
    for damaged in (text[: len(text) // 2], "", "[]", "[" * 100_000, '{"format_version": 1}'):
        file.write_text(damaged)
        with pytest.raises(ValueError, match="truncated or is not a saved target"):
            Target.from_pretrained(tmp_path, scorers=mine)
    file.write_text(text.replace(f'"format_version": {FORMAT_VERSION}', f'"format_version": {FORMAT_VERSION + 1}'))
    with pytest.raises(NotImplementedError, match="Upgrade"):
        Target.from_pretrained(tmp_path, scorers=mine)


def test_a_full_disk_leaves_the_saved_target_whole(saved, tmp_path):
    before = (tmp_path / "target.json").read_bytes()
    if not Path("/dev/full").exists():
        pytest.skip("This system has no device that is always full.")
    (tmp_path / "_target.json.part").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        saved.save_pretrained(tmp_path)
    assert (tmp_path / "target.json").read_bytes() == before


def test_an_unconditional_prompt_is_the_start_token():
    assert target(constraints=HAS["a"]).reference.encode([""])[0].ids == (BOS,)
