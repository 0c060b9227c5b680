"""CDPG on t5-small: a translation must hold exactly the numerals of its source. The scorer reads a dataset column."""

import random
import re

from common import configure, lora, train_and_compare
from datasets import Dataset

from disco_trl import DistributionalTrainer

SENTENCES = (
    "I bought {} apples and {} pears.",
    "She has {} cats and {} dogs.",
    "We saw {} ships in {} days.",
    "He read {} of the {} books.",
)


def faithful(completions, numerals, **columns):
    return [sorted(re.findall(r"\d+", text)) == sorted(own) for text, own in zip(completions, numerals, strict=True)]


def rows(count, seed):
    generator = random.Random(seed)
    pairs = [[str(generator.randint(2, 12)) for _ in range(2)] for _ in range(count)]
    prompts = [f"translate English to French: {generator.choice(SENTENCES).format(*pair)}" for pair in pairs]
    return Dataset.from_dict({"prompt": prompts, "numerals": pairs})


model, config = configure(
    "google-t5/t5-small",
    output_dir="runs/faithful-numerals",
    features={"faithful": faithful},
    constraints=["faithful"],
    max_completion_length=20,
    max_steps=32,
    eval_samples=512,
)
train_and_compare(
    DistributionalTrainer(config, model=model, train_dataset=rows(400, 0), eval_dataset=rows(16, 1), peft_config=lora())
)
