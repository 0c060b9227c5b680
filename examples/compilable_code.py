"""Tune a model of Python functions to compile, without making its functions short or dull (Korbak et al., 2021).

Run `code_model.py` first. The last table sets the policy's passing samples beside exact samples of the target.
"""

import ast
import statistics

from common import configure, train_and_compare

from disco_trl import QRS, DistributionalTrainer, Target, scorers
from disco_trl.ebm.tables import Table
from disco_trl.measuring.statistics import distinct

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


def describe(name, texts, ids):
    return {
        "samples": name,
        "tokens": statistics.fmean(map(len, ids)),
        "syntax nodes": statistics.fmean(sum(1 for _ in ast.walk(ast.parse(text))) for text in texts),
        "distinct-2": distinct(ids, 2).value,
        "distinct functions": len(set(texts)) / len(texts),
    }


samples = trainer.evaluation.samples
passing = samples[trainer.target.passes(samples)]
sources = {"target": exact, "policy": passing}
print(
    Table(
        describe(name, own.completions[: len(passing)], own.completion_ids[: len(passing)])
        for name, own in sources.items()
    )
)
