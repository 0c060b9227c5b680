"""Asking the scorers about single tokens, and the guide that is built on their answers."""

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification

from disco_trl import Target, scorers
from disco_trl.critics.guide import Guide
from disco_trl.ebm.drawing import draw
from disco_trl.ebm.proposal import Sampler
from disco_trl.ebm.records import total
from disco_trl.scorers.grading import grades

SIZE = 1500
WORDS = [*tiny.WORDS, *(f"w{index}" for index in range(SIZE - 6))]


@pytest.fixture(scope="module")
def lm():
    return tiny.language_model(tiny.model(vocab_size=SIZE), 3, words=WORDS, stop_ids=[])


@pytest.fixture(scope="module")
def tone(lm):
    """A meaning that the embeddings carry, as a real model's do."""
    values = lm.network.base.get_input_embeddings().weight.data[:, :4].sum(1)
    return values / values.std()


def studied(lm, scorer, calls, samples=512):
    target = Target(lm, constraints=[scorer])
    pool = draw(target, lm.encode([""]) * samples, Sampler(lm), "pool")
    return target, Guide.study(target, pool, calls)


def gain(lm, target, guide):
    """The share of KL(p‖a) that a·e^Q closes, on fresh samples."""
    fresh = draw(target, lm.encode([""]) * 2048, Sampler(lm), "fresh")
    passing = fresh[target.passes(fresh)]
    inputs = torch.cat([torch.full((len(passing), 1), tiny.BOS), passing.ids[:, :-1]], 1)
    log_a = lm.network.model(inputs).logits.detach().log_softmax(2)
    q = torch.stack([guide.following(passing.prompts, passing.ids[:, :t])[:, guide.kinds] for t in range(3)], 1)
    log_guided = (log_a + q).log_softmax(2).gather(2, passing.ids[..., None])[..., 0]
    return float((total(log_guided) - total(passing.log_a)).mean()) / np.log(len(fresh) / len(passing))


def test_a_few_answers_guide_over_words_that_no_sample_held(lm, tone):
    def warm(completion_ids):
        return [bool(tone[ids].max() > 1.5) for ids in completion_ids]

    asked, unasked = (gain(lm, *studied(lm, warm, calls)) for calls in (512, 0))
    assert asked > 0.4 and asked > unasked + 0.3


def test_words_that_decide_are_asked_about_however_seldom_the_model_writes_them():
    network, asked = tiny.model("phi", vocab_size=SIZE), set()
    tone = network.get_input_embeddings().weight.data[:, :4].sum(1) / 0.3
    network.lm_head.bias.data = -20.0 * ((tone > 1.8) | (torch.arange(SIZE) % 2 == 0))
    lm = tiny.language_model(network, 3, words=WORDS, stop_ids=[])

    def warmth(completion_ids):
        asked.update(ids[0] for ids in completion_ids if len(ids) == 1)
        return [float(tone[ids].max()) for ids in completion_ids]

    target = Target(lm, features={"warmth": warmth}, moments={"warmth": 1.2})
    target.fit(num_samples=512)
    Guide.study(target, draw(target, lm.encode([""]) * 512, Sampler(lm), "pool"), 384)
    assert len(asked & set(tone.topk(20).indices.tolist())) >= 15


def test_a_word_list_is_known_exactly_when_the_budget_covers_the_vocabulary(lm):
    listed = range(100, SIZE, 25)
    target, guide = studied(lm, scorers.Keywords([WORDS[token] for token in listed]), SIZE)
    assert guide.critic.features.regression.lexicon.kind.nonzero()[:, 0].tolist() == list(listed)
    assert guide.calls == SIZE and gain(lm, target, guide) > 0.7


@pytest.mark.parametrize("kind", ["raises", "constant", "misleading"])
def test_a_scorer_whose_answers_are_no_use_is_asked_one_round(lm, kind):
    alone = set()

    def ordered(completion_ids):
        alone.update(ids[0] for ids in completion_ids if len(ids) == 1)
        if kind != "raises" and len(completion_ids[0]) == 1:
            return [kind == "misleading" and ids[0] % 2 == 0 for ids in completion_ids]
        return [(ids[0] + ids[2]) % 3 == 0 for ids in completion_ids]

    guide = studied(lm, ordered, 512)[1]
    assert len(alone) == guide.calls == 128 and not guide.critic.features.regression.lexicon.rows.any()


def test_words_to_avoid_seed_the_regression_with_no_guesses(lm):
    listed = range(100, SIZE, 5)
    guide = studied(lm, ~scorers.Keywords([WORDS[token] for token in listed]), 1024)[1]
    lexicon = guide.critic.features.regression.lexicon
    found = lexicon.rows[lexicon.kind, 0].nonzero()[:, 0].tolist()
    assert len(found) > len(listed) / 2 and set(found) <= set(listed) and not lexicon.fixed.any()


def test_many_shares_take_one_column(lm):
    def last(completion_ids):
        return [str(ids[-1] % 20) for ids in completion_ids]

    target = Target(lm, features={"last": last}, moments={"last": {str(label): 0.05 for label in range(20)}})
    target.fit(num_samples=512)
    guide = Guide.study(target, draw(target, lm.encode([""]) * 128, Sampler(lm), "pool"))
    assert guide.critic.features.regression.weights.shape[1] == 1
    assert guide.following(lm.encode([""]), torch.zeros(1, 0, dtype=torch.long)).isfinite().all()


def test_a_pool_in_which_nothing_passes_gives_a_flat_guide(lm):
    guide = studied(lm, scorers.Keywords(["absent"]), 256, samples=128)[1]
    assert guide.level is None and not guide.trust
    assert not guide.following(lm.encode([""]), torch.zeros(1, 0, dtype=torch.long)).any()


def test_grades_see_past_a_threshold_through_labels_and_through_logic():
    network = tiny.model(auto=AutoModelForSequenceClassification, pad_token_id=tiny.EOS)
    columns = {"prompts": [""] * 4, "completions": list("abcd")}

    def classifier(**settings):
        return scorers.Classifier(network, tokenizer=tiny.tokenizer(), **settings)

    odds = torch.tensor(classifier(label="LABEL_1")(**columns), dtype=torch.float64).logit()[:, None].numpy()
    strict = classifier(label="LABEL_1", threshold=0.999)
    np.testing.assert_allclose(grades("", strict, columns, {}), odds)
    np.testing.assert_allclose(grades("", ~strict, columns, {}), 1 - odds)
    np.testing.assert_allclose(grades("", classifier(), columns, {}, ["LABEL_1", "LABEL_0"]), odds * [1, -1])
    assert grades("", lambda completions: completions, columns, {}, ["b"])[:, 0].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("setting", "calls"), [({}, 6), ({"token_calls": 0}, 0), ({"token_credit": False}, 0)], ids=str
)
def test_a_run_keeps_to_its_budget(tmp_path, setting, calls):
    seen = []

    def counted(completions):
        seen.extend(completions)
        return ["a" in text for text in completions]

    trainer = tiny.trainer(tmp_path, constraints=[counted], max_steps=4, fit_samples=128, **setting)
    trainer.train()
    assert len(seen) == trainer.scorer_calls == 128 + 4 * 64 + calls
