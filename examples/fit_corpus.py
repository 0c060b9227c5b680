"""Fit a model to the statistics of a real corpus: the sentences of the Python reference that ships with Python."""

import random
import re
from pydoc_data.topics import topics

from common import configure, lora, train_and_compare

from disco_trl import DistributionalTrainer, descriptive_gap, measure_moments, scorers

FEATURES = {
    "starts_with_the": scorers.Regex(r"^The\b"),
    "copula": scorers.Keywords(["is", "are"]),
    "quotes": scorers.Regex('"'),
    "digit_or_break": scorers.Regex(r"\n") | scorers.Regex(r"\d"),
    "words": scorers.Length("words"),
}
paragraphs = {" ".join(block.split()) for text in topics.values() for block in text.split("\n\n")}
sentences = sorted({s for block in paragraphs for s in re.split(r"(?<=\.) ", block) if re.match(r"[A-Z].{60,}\.$", s)})
random.Random(0).shuffle(sentences)
corpus, held_out = sentences[::2], sentences[1::2]

model, config = configure(
    "EleutherAI/pythia-14m",
    output_dir="runs/fit-corpus",
    features=FEATURES,
    moments=corpus,
    max_completion_length=8,
    max_steps=64,
    fit_samples=8192,
)
cap = {"max_completion_length": config.max_completion_length}
gap = descriptive_gap(corpus, FEATURES, model, config.fit_samples, **cap)
print(gap.features)

trainer = DistributionalTrainer(config, model=model, peft_config=lora())
fit = trainer.fit().groups[""]


def log_ratio(completions):
    """log p − log a = λ·φ − log Z."""
    terms = [[weight * value for value in FEATURES[name](None, completions)] for name, weight in fit.lambdas.items()]
    return [sum(row) - fit.log_z[0] for row in zip(*terms, strict=True)]


(gain,) = measure_moments(held_out, {"gain": log_ratio}, model, **cap)
print(f"Predicted gain: {gap.gap:.3f} ± {gap.stderr:.3f} nats.")
print(f"On {len(held_out)} held-out sentences: {gain['value']:.3f} ± {gain['stderr']:.3f}.")
train_and_compare(trainer)
