"""Learning from samples that already exist, against enumeration."""

import pytest
import tiny
import torch
from datasets import Dataset
from tiny import ALL, HAS, A, B

from disco_trl import QRS, Target

LOG_A = tiny.log_probs(tiny.model())
LOG_P = tiny.exact_target([LOG_A], [tiny.has(B)], [0.6], allowed=tiny.has(A))[0]
DECLARED = {"features": HAS, "constraints": ["a"], "moments": {"b": 0.6}}


def from_base(size):
    drawn = torch.multinomial(LOG_A.exp(), size, True, generator=torch.Generator().manual_seed(0))
    return [ALL[index] for index in drawn.tolist()]


def taught(folder, samples):
    """A run's first step has a rate of 0, so it changes nothing."""
    trainer = tiny.trainer(folder, arguments={"samples": samples}, max_steps=1, warm_start=False, **DECLARED)
    trainer.train()
    return trainer, tiny.kl(LOG_P, tiny.log_probs(trainer.model)) / tiny.kl(LOG_P, LOG_A)


def test_a_dataset_from_the_base_model_is_weighed_and_scored_once(tmp_path):
    texts = [" ".join(tiny.WORDS[token] for token in ids if token != tiny.EOS) for ids in from_base(3000)]
    trainer, left = taught(tmp_path, Dataset.from_dict({"prompt": [""] * 3000, "completion": texts}))
    assert left < 0.15 and trainer.scorer_calls == trainer.fit_samples_drawn + 3000 + 64


def test_a_samplers_result_is_neither_weighed_nor_scored_again(tmp_path):
    target = Target(tiny.language_model(tiny.model()), **DECLARED)
    target.fit()
    trainer, left = taught(tmp_path, QRS(target).sample(800))
    assert left < 0.15 and trainer.scorer_calls == trainer.fit_samples_drawn + 64


def test_a_few_samples_are_not_learned_by_heart(tmp_path):
    trainer, left = taught(tmp_path, [{"completion_ids": ids} for ids in from_base(60)])
    assert left < 1 and tiny.kl(LOG_A, tiny.log_probs(trainer.model)) < 0.3


def test_samples_that_all_fail_teach_nothing(tmp_path):
    with pytest.warns(UserWarning, match="None of the given samples"):
        assert taught(tmp_path, [{"completion": "b c"}] * 8)[1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "is empty"),
        (["a b"], "Row 0 of samples"),
        ("a.csv", "one dataset"),
        ([{"completion": None}], "Row 0"),
    ],
)
def test_bad_samples_are_refused_before_training(tmp_path, samples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.trainer(tmp_path, arguments={"samples": samples}, **DECLARED)
