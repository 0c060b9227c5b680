"""A synthetic data set with as many positive as negative reviews for each opening, no repeats, and no training."""

import argparse
from pathlib import Path

from reviews import SST2, openings

from disco_trl import QRS, Target, scorers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output_dir", default="runs/balanced-data")
parser.add_argument("--prompts", type=int, default=16)
options = parser.parse_args()

target = Target(
    options.model,
    features={"sentiment": scorers.Classifier(SST2, with_prompt=True)},
    moments={"sentiment": "uniform"},
    moments_by="prompt",
    max_completion_length=16,
)
samples = QRS(target).sample(4, openings()[: options.prompts], quota=True, unique=True)
print(f"{len(samples)} rows from {samples.diagnostics['drawn']} draws")
samples.to_dataset().shuffle(0).to_json(Path(options.output_dir, "reviews.jsonl"))
