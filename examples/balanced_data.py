"""A synthetic data set with exactly as many positive as negative reviews, and no training.

Each label is a constraint, so rejection sampling gives the model's own distribution given that label.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from reviews import SST2, openings

from disco_trl import QRS, Target, scorers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output_dir", default="runs/balanced-data")
parser.add_argument("--prompts", type=int, default=16)
options = parser.parse_args()

rows = []
for label in ("POSITIVE", "NEGATIVE"):
    confident = scorers.Classifier(SST2, label, threshold=0.9, with_prompt=True)
    target = Target(options.model, constraints=confident, max_completion_length=16)
    samples = QRS(target).sample(2, openings()[: options.prompts])
    rows += [
        {"text": start + rest, "label": label} for start, rest in zip(samples.prompts, samples.completions, strict=True)
    ]
    print(f"{label}: {len(samples)} of {samples.diagnostics['drawn']} drawn; exact: {samples.diagnostics['exact']}")
Dataset.from_list(rows).shuffle(0).to_json(Path(options.output_dir, "reviews.jsonl"))
