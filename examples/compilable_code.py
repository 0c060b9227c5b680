"""Tune a model of Python functions to compile, without making its functions short or dull (Korbak et al., 2021).

Run `code_model.py` first. The last table sets the policy's passing samples beside exact samples of the target.
"""

import ast
import statistics
from itertools import pairwise

from common import configure, train_and_compare

from disco_trl import QRS, DistributionalTrainer, Table, Target, scorers

model, config = configure(
    "runs/code-model",
    output_dir="runs/compilable-code",
    features={"compiles": scorers.Compiles(), "tokens": scorers.Length()},
    constraints=["compiles"],
    constraint_rate=0.92,
    max_completion_length=64,
    max_steps=768,
    eval_samples=2048,
)
target = Target(model, constraints=scorers.Compiles(), max_completion_length=config.max_completion_length)
exact = QRS(target).sample(config.eval_samples, seed=0)
# Shorter functions compile more often, so sharpening would drift toward them. This moment holds p's own length.
config.moments = {"tokens": statistics.fmean(map(len, exact.completion_ids))}
trainer = DistributionalTrainer(config, model=model)
train_and_compare(trainer)


def describe(name, rows):
    texts, ids = zip(*rows, strict=True)
    pairs = [pair for tokens in ids for pair in pairwise(tokens)]
    return {
        "samples": name,
        "tokens": statistics.fmean(map(len, ids)),
        "syntax nodes": statistics.fmean(sum(1 for _ in ast.walk(ast.parse(text))) for text in texts),
        "distinct-2": len(set(pairs)) / len(pairs),
        "distinct functions": len(set(texts)) / len(texts),
    }


def passing(samples):
    rows = zip(samples.completions, samples.completion_ids, strict=True)
    return [(text, ids) for text, ids in rows if scorers.Compiles().score_text(text)]


tuned = passing(trainer.evaluation.samples)
print(Table([describe("target", passing(exact)[: len(tuned)]), describe("policy", tuned)]))
