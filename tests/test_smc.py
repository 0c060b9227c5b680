"""Steered proposals and SMC, against enumeration on a vocabulary in which most texts have several tokenisations."""

import json
import math
from collections import Counter
from functools import cache

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from disco_trl import QRS, SMC, Prompted, Proposal, Target, Twist, audit, scorers
from disco_trl.cli import main
from disco_trl.ebm.drawing import draw
from disco_trl.ebm.population import Population
from disco_trl.ebm.proposal import as_sampler
from disco_trl.ebm.steered import ready
from disco_trl.maths.particles import inclusion
from disco_trl.sampling.choosing import choose

PIECES, LENGTH = ["<s>", "</s>", "a", "b", "ab", "c"], 4
SPACE = tiny.completions(LENGTH)
PLACES = {ids: place for place, ids in enumerate(SPACE)}
GRAMMAR = scorers.Grammar("ab(c|ab)?|c+b")
NETWORK = tiny.model(spread=0.25)


def tokenizer():
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, [("a", "b")]))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def target_of(**declared):
    return Target(NETWORK, tokenizer(), max_completion_length=LENGTH, **declared)


@cache
def log_a(prompt):
    return tiny.log_probs(NETWORK, tokenizer().encode(prompt), SPACE)


def exact(target, prompt="a"):
    """p and log Z."""
    log_p = log_a(prompt) + target.score(target.given([prompt], SPACE))
    return log_p.softmax(0), float(log_p.logsumexp(0))


def shares(ids):
    counts = Counter(map(tuple, ids))
    return torch.tensor([counts[row] for row in SPACE], dtype=torch.float64) / len(ids)


def assert_near(ids, p, tvd):
    """The distance is within the stated one, plus what exact samples would show with four deviations to spare."""
    noise = float((p * (1 - p) / len(ids)).sqrt().sum()) * 0.4 + 4 * 0.3 / math.sqrt(len(ids))
    found = shares(ids)
    assert not found[p == 0].any() and float((found - p).abs().sum()) / 2 < tvd + noise


class Misled(scorers.Scorer):
    """Wants a "c" and no "bb". Its guesses favour the prefixes that lack the "c"."""

    def score_text(self, text):
        return "c" in text and "bb" not in text

    def prefix(self, completions):
        return [False if "bb" in text else 0.2 if "c" in text else 1.0 for text in completions]


class Long(scorers.Scorer):
    """A reward whose guess has the wrong sign."""

    def score_text(self, text):
        return len(text) / 4

    def prefix(self, completions):
        return [-len(text) / 8 for text in completions]


PROPOSALS = {
    "base": lambda: None,
    "hot": lambda: Proposal(temperature=1.5),
    "other model": lambda: tiny.model(seed=1, spread=0.1),
    "one prompt": lambda: Proposal(prompt="c"),
    "mixed prompts": lambda: Prompted(["c", "{prompt}bb", "ab"], mix=0.3, tokens=2, pilot_samples=64),
    "piloted prompts": lambda: Prompted(["c", "{prompt}bb"], pilot_samples=64),
}
TARGETS = {
    "grammar": {"constraints": GRAMMAR},
    "two grammars": {"constraints": GRAMMAR & scorers.Grammar("[abc]*b")},
    "misleading prefix": {"constraints": Misled()},
    "everything": {
        "constraints": [GRAMMAR, ~scorers.Regex("cc")],
        "features": {"c": scorers.Regex("c")},
        "moments": {"c": 0.5},
        "reward_funcs": Long(),
        "beta": 0.5,
    },
}


@pytest.mark.parametrize("name", PROPOSALS)
def test_importance_weights_give_each_completion_its_mass(name):
    target, prompts, count = target_of(constraints=GRAMMAR), ["a", "bc"], 768
    sampler = ready(as_sampler(PROPOSALS[name](), target.reference), target, Population.of(target, prompts), 0)
    batch = draw(target, target.reference.encode(prompts) * count, sampler, 0)
    for group, prompt in enumerate(prompts):
        own, (p, log_z) = batch[batch.group == group], exact(target, prompt)
        rows = torch.tensor([PLACES.get(tuple(ids), 0) for ids in own.completion_ids])
        weights = (target.log_weights(own) - log_z).exp()
        assert torch.allclose(own.log_a.sum(1).double()[weights > 0], log_a(prompt)[rows[weights > 0]], atol=1e-4)
        q = torch.zeros_like(p).index_put_((rows[weights > 0],), own.log_q.sum(1).double().exp()[weights > 0])
        found, seen = torch.zeros_like(p).index_add_(0, rows, weights) / count, q > 0
        assert (
            (found - p).abs()[seen] < 4.5 * (p * ((1 - q) / q / count).sqrt())[seen] + p[seen] / q[seen] / count
        ).all()
        assert p[~seen].sum() < 0.02


@pytest.mark.parametrize(
    ("declared", "proposal"),
    [*((name, "base") for name in TARGETS), ("grammar", "other model"), ("misleading prefix", "mixed prompts")],
)
def test_smc_gives_p_and_bounds_log_z(declared, proposal):
    target = target_of(**TARGETS[declared])
    if target.declaration.moments:
        target.fit("a", num_samples=1024)
    samples = SMC(target, PROPOSALS[proposal]()).sample(300, "a", seed=0)
    found, (p, log_z) = samples.diagnostics, exact(target)
    assert len(samples) == 300 and found["ess"] > 150 and found["method"] == "smc"
    assert_near(samples.completion_ids, p, found["tvd"])
    assert found["log_z_low"] < log_z < found["log_z_high"] < found["log_z_low"] + 0.6


def test_plain_masking_is_far_from_p():
    target = target_of(constraints=GRAMMAR)
    sampler = ready(as_sampler(None, target.reference), target, Population.of(target, "a"), 0)
    batch = draw(target, target.reference.encode(["a"]) * 1024, sampler, 0)
    p = exact(target)[0]
    assert (shares(batch[target.passes(batch)].completion_ids) - p).abs().sum() / 2 > 0.2
    samples = QRS(target).sample(200, "a", max_tvd=0.05, seed=0)
    assert_near(samples.completion_ids, p, 0.05)


def test_z_is_unbiased_in_small_runs_and_its_bounds_hold():
    target = target_of(constraints=[GRAMMAR, Misled()])
    rows, log_z = SMC(target).diagnose(["a"] * 60, 64, seed=0), exact(target)[1]
    ratios = torch.tensor([row["log_z"] - log_z for row in rows]).exp()
    assert ratios.std() > 0 and abs(ratios.mean() - 1) < 4 * ratios.std() / math.sqrt(len(rows))
    assert sum(row["log_z_low"] <= log_z <= row["log_z_high"] for row in rows) >= 54


def test_one_completion_for_each_of_many_prompts():
    target = target_of(constraints=GRAMMAR)
    samples = SMC(target).sample(1, ["a", "bc"] * 60, seed=0)
    assert samples.prompts == ["a", "bc"] * 60
    for start, prompt in enumerate(["a", "bc"]):
        assert_near(samples.completion_ids[start::2], exact(target, prompt)[0], samples.diagnostics["tvd"])


def test_a_smaller_error_takes_more_particles():
    sampler = SMC(target_of(constraints=GRAMMAR))
    rough, fine = (sampler.sample(100, "a", max_tvd=tvd, seed=0).diagnostics for tvd in (0.5, 0.03))
    assert rough["drawn"] < fine["drawn"] and fine["tvd_high"] <= 0.03 and rough["tvd_high"] <= 0.5


def test_dead_completions_stop_at_once_and_are_never_scored():
    seen = []

    class Watched(Misled):
        def score_text(self, text):
            seen.append(text)
            return super().score_text(text)

    SMC(target_of(constraints=Watched())).diagnose("a", 256, seed=0)
    assert seen and not any("bb" in text[:-1] for text in seen)


@pytest.mark.parametrize("stop", ["budget", "interrupt"])
def test_stopping_early_keeps_what_meets_the_error(stop):
    calls, kept = [], []

    def interrupted(completions):
        calls.append(len(completions))
        if len(calls) == 2 and stop == "interrupt":
            raise KeyboardInterrupt
        return [True] * len(completions)

    sampler = SMC(target_of(constraints=[GRAMMAR, interrupted]))
    with pytest.warns(match="ran out") if stop == "budget" else pytest.raises(KeyboardInterrupt):
        kept.extend(sampler.stream(200, "a", max_samples=300 if stop == "budget" else None, seed=0))
    assert 10 < len(kept) < 200
    assert len(kept) + len(list(sampler.stream(200, "a", earlier=kept, seed=0))) == 200


def test_a_grammar_that_cannot_end_in_time_is_given_up_soon():
    with pytest.warns(match="room in 4 tokens"):
        samples = SMC(target_of(constraints=scorers.Grammar("c{9}"))).sample(1000, "a", seed=0)
    assert not samples and samples.diagnostics["drawn"] < 5000


def test_allowed_tokens_keep_their_mass_however_unlikely():
    target = target_of(constraints=scorers.Grammar("ccc"), temperature=0.005)
    expected = float(tiny.log_probs(NETWORK, [2], [(5, 5, 5, tiny.EOS)], 0.005))
    assert expected < -200 and SMC(target).diagnose("a", 8)[0]["log_z"] == pytest.approx(expected, rel=1e-4)


RARE = scorers.Regex("c")


def rare_target(**declared):
    network = tiny.model(spread=0.25)
    network.lm_head = torch.nn.Linear(32, 6)
    network.lm_head.weight.data = NETWORK.lm_head.weight.data.clone()
    network.lm_head.bias.data = torch.tensor([0, -1.0, 0, 0, 0, -5.0])
    target = Target(network, tokenizer(), max_completion_length=LENGTH, **declared)
    return target, tiny.log_probs(network, [2], SPACE)


def test_a_rare_constraint_gets_a_twist_and_a_common_one_rejection(monkeypatch):
    monkeypatch.setattr(Twist.__init__, "__defaults__", (1, 256, 64))
    target, log_p = rare_target(constraints=RARE)
    log_p += target.score(target.given(["a"], SPACE))
    samples = choose(target, None, 150, "a").sample(150, "a", max_samples=4096, seed=0)
    found = samples.diagnostics
    assert found["method"] == "smc" and found["drawn"] < 150 / log_p.exp().sum() / 5
    assert found["log_z_low"] < log_p.logsumexp(0) < found["log_z_high"]
    assert_near(samples.completion_ids, log_p.softmax(0), found["tvd"])
    assert choose(target_of(constraints=scorers.Regex("a")), None, 150, "a").method == "qrs"
    assert choose(target_of(constraints=GRAMMAR), None, 1, "a").method == "smc"


def test_the_base_model_proposes_where_it_costs_less_than_a_policy():
    def proposes(share, n, **more):
        target = target_of(features={"c": scorers.Regex("c")}, moments={"c": share}, **more)
        target.fit("a", num_samples=1024)
        return choose(target, tiny.model(seed=1), n, "a").sampler.lm is target.reference

    # The base model's share is a third.
    assert proposes(0.4, 1000) and not proposes(0.4, 1000, constraints=scorers.Regex("a|b"))
    assert proposes(0.95, 1) and not proposes(0.95, 1000)


def test_a_twist_fits_a_rare_moment():
    target, log_p = rare_target(features={"rare": RARE}, moments={"rare": 0.5})
    report = target.fit("a", Twist(rounds=1, samples=256), num_samples=512, max_samples=4096)
    base = float(log_p.exp() @ target.given(["a"], SPACE).features[:, 0])
    fit = report.groups[""]
    assert abs(fit.lambdas["rare"] - math.log(1 / base - 1)) < 4 * fit.stderr["rare"] < 1.5 and fit.samples <= 1024


def test_audit_gives_a_probability_that_plain_samples_miss():
    features = {"pattern": scorers.Grammar("cc(a|b)"), "letter": RARE}
    target, log_p = rare_target(features=features)
    settings = {"processing_class": tokenizer(), "max_completion_length": LENGTH, "num_samples": 128}
    rare = {"pattern": None, "letter": Twist(rounds=1, samples=256)}
    table = audit(target.reference.network.model, features, "a", rare=rare, **settings)
    rows = [row for row in table if row["quantity"] == "probability"]
    for row, truth in zip(rows, log_p.exp() @ target.given(["a"], SPACE).features, strict=True):
        assert row["low"] < truth < row["high"] < 3 * row["low"] and truth < 0.005
    with pytest.raises(ValueError, match="Did you mean 'letter'"):
        audit(NETWORK, features, "a", rare="leter", **settings)


def test_a_policy_learns_a_grammar_that_the_base_seldom_meets(tmp_path):
    grammar = scorers.Grammar(" d (a|b) d")
    settings = {"max_completion_length": 4, "max_steps": 2, "fit_samples": 64}
    trainer = tiny.trainer(tmp_path, prompts=["a"], constraints=grammar, **settings)
    passing = [(tiny.D, token, tiny.D, tiny.EOS) for token in (tiny.A, tiny.B)]
    assert tiny.log_probs(trainer.model, [tiny.A], passing).exp().sum() < 0.01
    trainer.train()
    assert tiny.log_probs(trainer.model, [tiny.A], passing).exp().sum() > 0.3
    samples = trainer.sample(4, seed=0)
    assert samples.diagnostics["method"] == "smc" and all(grammar(completions=samples.completions))


def test_records_have_their_schema_and_their_shares():
    target = target_of(
        constraints=GRAMMAR,
        features={"first": scorers.lift(lambda text: text[:1])},
        moments={"first": {"a": 0.25, "c": 0.75}},
    )
    samples = SMC(target).sample(20, "a", quota=True, seed=0)
    assert Counter(text[0] for text in samples.completions) == {"a": 5, "c": 15}
    assert all(GRAMMAR(completions=samples.completions)) and samples.diagnostics["method"] == "smc"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(-30, 30), min_size=1, max_size=12), st.integers(1, 12))
def test_chances_of_inclusion_follow_the_weights_up_to_a_cap(log_weights, count):
    log_weights = torch.tensor(log_weights, dtype=torch.float64)
    chances = inclusion(log_weights, count)
    assert float(chances.sum()) == pytest.approx(min(count, len(chances))) and chances.max() <= 1
    gaps = (chances.log() - log_weights)[chances < 1 - 1e-9]
    assert not len(gaps) or gaps.max() - gaps.min() < 1e-9


def test_the_command_line_samples_and_audits_a_grammar(tmp_path, capsys):
    NETWORK.save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "form.lark").write_text('start: "c"+ "b"')
    form = {"type": "grammar", "lark": {"file": str(tmp_path / "form.lark")}}
    job = {"model_name_or_path": str(tmp_path / "model"), "output_dir": str(tmp_path / "run"), "prompts": ["a"]}
    job |= {"features": {"form": form}, "constraints": ["form"], "max_completion_length": LENGTH, "eval_samples": 64}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    flags = ["--config", str(tmp_path / "job.yaml"), "--json"]
    assert main(["sample", *flags, "--output_file", str(tmp_path / "rows.jsonl"), "--instructions", "c"]) == 0
    assert json.loads(capsys.readouterr().out)["method"] == "smc"
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert len(rows) == 8 and {row["completion"] for row in rows} <= {"cb", "ccb"}
    assert main(["audit", *flags, "--rare", "form"]) == 0
    found = json.loads(capsys.readouterr().out)["audit"][-1]
    truth = math.exp(exact(target_of(constraints=scorers.Grammar("c+b")))[1])
    assert abs(found["value"] - truth) < 4 * found["stderr"] < truth
