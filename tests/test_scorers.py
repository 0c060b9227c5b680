import asyncio
import json
import math

import datasets
import evaluate
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from disco_trl import scorers
from disco_trl.scorers.calling import ScorerError, call_scorers


def run(scorer, *texts, prompt="", **columns):
    batch = {"prompts": [prompt] * len(texts), "completions": list(texts), "completion_ids": [[1, 2]] * len(texts)}
    return call_scorers({"mine": scorer}, batch | columns)["mine"].tolist()


@pytest.mark.parametrize(
    ("word", "found", "absent"),
    [
        ("she", ["She left.", "(she)", "she's here", "SHE"], ["shed", "ashes", "she_x", ""]),
        ("été", ["L'ÉTÉ vient", "e\u0301te\u0301"], ["société", "ete"]),
        ("straße", ["STRASSE"], ["straßenbahn"]),
        ("она", ["Она ушла"], ["корона"]),
        ("कम", ["यह कम है"], ["कमी", "कमल"]),
        ("科学", ["我喜欢科学。", "科学者です"], ["学科"]),
        ("AI", ["我喜欢AI技术"], ["SAID"]),
        ("istanbul", ["İstanbul'da"], ["istanbullu"]),
        ("c++", ["I use C++.", "c++17"], ["abc++", "c+"]),
        ("new york", ["New\n York"], ["new yorker"]),
        ("don't", ["Don’t"], ["dont"]),
    ],
)
def test_keywords_match_whole_words(word, found, absent):
    assert run(scorers.Keywords([word]), *found, *absent) == [1] * len(found) + [0] * len(absent)


def test_counts_and_majority():
    assert run(scorers.Keywords(["her", "herself"], count=True), "her, herself, hers") == [2]
    majority = scorers.Majority(["she"], over=["he"])
    assert run(majority, "she", "she he", "he", "", "she he she") == [1, 0, 0, 0, 1]
    assert run(majority, [{"role": "assistant", "content": "she"}]) == [1]


def test_form_scorers():
    assert run(scorers.Regex(r"\d+", count=True), "1 and 22", "none") == [2, 0]
    assert run(scorers.Length(), "x") == [2]
    assert run(scorers.Length("words", minimum=2, maximum=3), "a", "a b", "a b c d") == [0, 1, 0]
    assert run(scorers.ValidJSON(), '{"a": [1]}', "{a}", "NaN", "", "[" * 100_000, "9" * 5000) == [1, 0, 0, 0, 0, 1]
    assert (
        run(scorers.Compiles(), "x = 1", "x =", "return 1", " ", "\0", "(" * 5000, "-" * 10**5 + "1") == [1] + [0] * 6
    )
    assert run(scorers.Compiles(with_prompt=True), " return 1", prompt="def f():") == [1]


def test_generated_code_is_never_run(tmp_path):
    assert run(scorers.Compiles(), f"open({str(tmp_path / 'ran')!r}, 'w')") == [1]
    assert not list(tmp_path.iterdir())


def test_logic_combines_built_in_plain_and_async_scorers():
    async def short(completions, **columns):
        await asyncio.sleep(0)
        return [len(text) < 4 for text in completions]

    a, b = tiny.HAS["a"], tiny.HAS["b"]
    texts = ("a", "b", "a b", "c", "a b c")
    assert run(a & ~b | scorers.lift(lambda text: text == "c"), *texts) == [1, 0, 0, 1, 0]
    assert run(short & a, *texts) == [1, 0, 1, 0, 0]
    with pytest.raises(TypeError, match="&"):
        assert a and b
    with pytest.raises(ScorerError, match="must be 0 or 1"):
        run(a & scorers.Length(), "a")


def test_async_scorers_work_inside_a_running_loop():
    async def length(text):
        return len(text)

    async def notebook():
        return run(scorers.lift(length), "ab", "c")

    assert asyncio.run(notebook()) == [2, 1]


@pytest.mark.parametrize("bad", [None, math.nan, math.inf, "1", [1, 2], 1j, torch.tensor(math.nan)])
def test_a_bad_value_names_the_scorer_and_the_sample(bad):
    with pytest.raises(ScorerError, match=r"'mine' returned .* for sample 1 \('second'\)"):
        run(lambda completions: [1, bad, 0], "first", "second", "third")


@pytest.mark.parametrize("result", [[1], 1.0, None, {"a": 1, "b": 2}, "ab"])
def test_a_wrong_shape_is_refused(result):
    with pytest.raises(ScorerError, match="'mine' returned .* for 2 samples"):
        run(lambda **columns: result, "x", "y")


@pytest.mark.parametrize("make", [np.array, torch.tensor, tuple, lambda values: [np.bool_(v) for v in values]])
def test_arrays_and_tensors_are_accepted(make):
    assert run(lambda **columns: make([1.0, 0.0]), "x", "y") == [1, 0]


def test_an_exception_names_the_sample_that_raised_it():
    with pytest.raises(ScorerError, match=r"'mine' raised ValueError on sample 3 \('x'\)"):
        run(scorers.lift(float), "1", "2", "3", "x", "5")
    with pytest.raises(ScorerError, match="scorers.lift"):
        run(lambda text: 1, "x")


WORDS = st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=3)
BINARY = st.recursive(
    st.builds(scorers.Keywords, WORDS) | st.builds(scorers.Majority, WORDS, WORDS) | st.just(scorers.ValidJSON()),
    lambda inner: st.builds(lambda a, b: a & ~b, inner, inner) | st.builds(lambda a, b: a | b, inner, inner),
    max_leaves=4,
)


@given(BINARY, st.text())
def test_plain_data_round_trips(scorer, text):
    rebuilt = scorers.from_dict(json.loads(json.dumps(scorer.to_dict())))
    assert rebuilt.to_dict() == scorer.to_dict() and run(rebuilt, text) == run(scorer, text)


def test_code_has_no_plain_data_form():
    class Mine(scorers.Keywords):
        pass

    assert (tiny.HAS["a"] & scorers.lift(len)).to_dict() is None and Mine(["a"]).to_dict() is None
    with pytest.raises(ValueError, match="Did you mean 'words'"):
        scorers.from_dict({"type": "keywords", "word": ["a"]})


def classifier(kind="gpt2", **settings):
    return tiny.model(kind, auto=AutoModelForSequenceClassification, **settings)


@pytest.mark.parametrize("pad", [None, 0])
def test_a_reward_model_reads_text_with_its_own_tokenizer(pad):
    network, own = classifier(num_labels=1, pad_token_id=pad), tiny.tokenizer(["<s>", "</s>", "d", "c", "b", "a"])
    texts = [" b", " c d a b", " b"]
    expected = [network(**own("a" + text, return_tensors="pt")).logits.item() for text in texts]
    assert run(scorers.RewardModel(network, own), *texts, prompt="a") == pytest.approx(expected, abs=1e-5)


def test_a_full_window_keeps_the_completion_and_says_so():
    scorer = scorers.RewardModel(classifier(num_labels=1, n_positions=8), tiny.tokenizer())
    with pytest.warns(UserWarning, match="lose their start"):
        first, second = run(scorer, " b", " c", prompt="a " * 20)
    assert abs(first - second) > 1e-3


def test_a_classifier_picks_its_label_by_name(tmp_path):
    network, tokenizer = classifier(id2label={0: "POSITIVE", 1: "NEGATIVE"}), tiny.tokenizer()
    network.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    texts = ["a", "b c", "d", "c"]
    expected = [network(**tokenizer(text, return_tensors="pt")).logits.softmax(1)[0, 1].item() for text in texts]
    scorer = scorers.from_dict(scorers.Classifier(str(tmp_path), "negative").to_dict())
    assert run(scorer, *texts) == pytest.approx(expected, abs=1e-5)
    middle = float(np.median(expected))
    assert run(scorers.Classifier(network, "NEGATIVE", middle, tokenizer=tokenizer), *texts) == [
        p > middle for p in expected
    ]
    with pytest.raises(ValueError, match="Did you mean 'negative'"):
        scorers.Classifier(network, "negativ", tokenizer=tokenizer)
    with pytest.raises(ValueError, match="Classifier"):
        scorers.RewardModel(network, tokenizer)


class Overlap(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("string"), references=datasets.Value("string"))
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references):
        return {"shared": len(set(predictions[0].split()) & set(references[0].split())), "other": -1}


def test_metrics_score_each_sample_and_share_no_cache_file(tmp_path):
    first, second = (scorers.Metric(Overlap(cache_dir=str(tmp_path)), "shared", references="gold") for _ in range(2))
    second.module.add_batch(predictions=["a"], references=["a"])  # Another process, in the middle of its own batch.
    assert run(first, "a b", "c", gold=["a b", "a"]) == [2, 0]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    tables, add_batch = [], first.module.add_batch
    first.module.add_batch = lambda **batch: tables.append(add_batch(**batch))
    assert run(first, *["a b", "c", "a"] * 9, gold=["a b"] * 27) == [2, 0, 1] * 9 and len(tables) == 1
    with pytest.raises(ScorerError, match="no column 'gold'"):
        run(first, "a")


@pytest.mark.parametrize("relative", [False, True])
def test_a_metric_that_lists_its_values_is_batched_unless_that_changes_them(tmp_path, relative):
    class Lengths(Overlap):
        def _compute(self, predictions, references):
            sizes.append(len(predictions))
            longest = max(map(len, predictions)) if relative else 1
            return {"lengths": [len(text) / longest for text in predictions]}

    sizes, metric = [], scorers.Metric(Lengths(cache_dir=str(tmp_path)), references="gold")
    assert run(metric, *("a" * n for n in range(1, 9)), gold=["a"] * 8) == ([1] * 8 if relative else [*range(1, 9)])
    assert relative or sizes == [1, 8, 1]
