"""Label features and their shares, against enumeration."""

import math

import pytest
import tiny
import torch

from disco_trl import QRS, Target, audit, scorers

SHARES = {"a": 0.5, "b": 0.3, "c": 0.2}


def first_word(completions, **_):
    return [(text.split() or ["none"])[0] for text in completions]


def starts(word):
    return torch.tensor([ids[0] == tiny.WORDS.index(word) for ids in tiny.ALL]).double()


def target_of(network=None, **declared):
    declared = {"features": {"first": first_word}, **declared}
    return Target(network or tiny.model(), tiny.tokenizer(), max_completion_length=3, **declared)


def enumerated(target, prompt=""):
    return target.log_score([prompt], tiny.ALL).softmax(0)


def test_shares_that_sum_to_one_forbid_other_labels_and_keep_a_within_each():
    network = tiny.model()
    target, a = target_of(network, moments={"first": SHARES}), tiny.log_probs(network).exp()
    fit = target.fit().groups[""]
    exact = sum(share * a * starts(word) / (a @ starts(word)) for word, share in SHARES.items())
    p = enumerated(target)
    assert (p[exact == 0] == 0).all()
    assert 0 < (p - exact).abs().sum() / 2 < 4 * fit.tvd_error
    for word in SHARES:
        ratios = (p / a)[starts(word) == 1]
        assert ratios.max() / ratios.min() == pytest.approx(1, abs=1e-4)


def test_ranges_bind_only_where_needed_and_a_share_of_zero_is_forbidden():
    network = tiny.model()
    a = tiny.log_probs(network).exp()
    target = target_of(network, moments={"first": {"a": (0.6, None), "b": (None, 0.9), "c": 0}})
    fit, p = target.fit().groups[""], enumerated(target)
    assert fit.lambdas["first=b"] == pytest.approx(0, abs=1e-9) and p @ starts("c") == 0
    assert p @ starts("a") == pytest.approx(0.6, abs=4 * fit.moment_error * 0.49)
    assert (p @ starts("b")) / (p @ starts("d")) == pytest.approx(float(a @ starts("b") / (a @ starts("d"))), rel=1e-4)


@pytest.mark.parametrize("with_mean", [False, True])
def test_shares_hold_on_average_over_prompts_with_a_constraint_and_a_reward(with_mean):
    features = {"first": first_word, "d": tiny.HAS["d"], "long": scorers.Length(minimum=2)}
    moments = {"first": SHARES, **({"d": 0.4} if with_mean else {})}
    target = target_of(features=features, moments=moments, constraints="long", reward_funcs=tiny.HAS["b"], beta=1.0)
    error = target.fit(["a", "b c"]).groups[""].moment_error / 2
    p = (enumerated(target, "a") + enumerated(target, "b c")) / 2
    assert [float(p @ starts(word)) for word in SHARES] == pytest.approx(list(SHARES.values()), abs=4 * error)
    assert not with_mean or p @ tiny.has(tiny.D) == pytest.approx(0.4, abs=4 * error)


def test_samples_audits_and_saved_targets_carry_labels(tmp_path):
    network, bins = tiny.model(), scorers.Bins(scorers.Length("words"), [2, 3])
    target = target_of(
        network, features={"kind": scorers.Joint(bins, tiny.HAS["a"]), "size": bins}, moments={"size": "uniform"}
    )
    target.fit()
    error = math.sqrt(2 / 9 / 600)
    sizes = [features["size"] for features in QRS(target).sample(600, seed=0).features]
    assert [sizes.count(label) / 600 for label in bins.labels] == pytest.approx([1 / 3] * 3, abs=4 * error)

    a, labels = tiny.log_probs(network).exp(), [own["size"] for own in target.given("", tiny.ALL).labels]
    base = {label: float(a[[own == label for own in labels]].sum()) for label in bins.labels}
    rows = {(row["quantity"], row["feature"]): row for row in audit(network, target=target)}
    for label, share in base.items():
        row = rows["moment", f"size={label}"]
        assert row["value"] == pytest.approx(share, abs=4 * row["stderr"])
    distance = rows["share_distance", "size"]
    assert distance["low"] < sum(abs(share - 1 / 3) for share in base.values()) / 2 < distance["high"]
    assert ("moment", "kind=>=3 & True") in rows

    target.save_pretrained(tmp_path)
    loaded = Target.from_pretrained(tmp_path, network, tiny.tokenizer())
    assert torch.equal(enumerated(loaded), enumerated(target))


def test_a_corpus_gives_its_shares():
    target = target_of(moments=["a b", "a", "c d", "a a"])
    assert target.declaration.shares == {"first": {"a": (0.75, 0.75), "c": (0.25, 0.25)}}


ROWS = [
    {"prompt": "a", "want": {"a": 0.7, "b": 0.3, "c": None}, "rate": 0.2},
    {"prompt": "b", "want": "c: 25%; d: 0,75", "rate": "80%"},
    {"prompt": "c", "want": {"a": (0.5, None)}, "rate": 1},
]


def test_each_row_has_its_own_shares():
    target = target_of(moment_columns={"first": "want"})
    error = max(fit.moment_error for fit in target.fit(ROWS).groups.values()) / 2
    for row, wanted in zip(ROWS, [{"a": 0.7, "b": 0.3}, {"c": 0.25, "d": 0.75}, {"a": 0.5}], strict=True):
        p = enumerated(target, row)
        assert {word: float(p @ starts(word)) for word in wanted} == pytest.approx(wanted, abs=4 * error)
    changed = {**ROWS[0], "want": {"a": 0.1, "b": 0.9}}
    with pytest.raises(ValueError, match="no λ for the goals"):
        enumerated(target, changed)
    words = [features["first"] for features in QRS(target).sample(400, [changed], seed=0).features]
    assert words.count("b") / 400 == pytest.approx(0.9, abs=4 * 0.3 / 20)


def test_each_row_has_its_own_mean_and_always_is_a_constraint():
    target = target_of(features={"d": tiny.HAS["d"]}, moment_columns={"d": "rate"})
    error = max(fit.moment_error for fit in target.fit(ROWS).groups.values()) / 2
    means = [float(enumerated(target, row) @ tiny.has(tiny.D)) for row in ROWS]
    assert means == pytest.approx([0.2, 0.8, 1], abs=4 * error) and means[2] == pytest.approx(1)


@pytest.mark.parametrize("token_credit", [False, True])
def test_training_on_labels_moves_the_shares(tmp_path, token_credit):
    declared = {"features": {"first": first_word}, "moments": {"first": SHARES}}
    trainer = tiny.trainer(tmp_path, max_steps=48, token_credit=token_credit, **declared)
    trainer.train()
    policy = tiny.log_probs(trainer.model).exp()
    assert [float(policy @ starts(word)) for word in SHARES] == pytest.approx(list(SHARES.values()), abs=0.1)
    assert trainer.evaluate()["eval_share_distance/first"] < 0.2
