"""Tune a model of Python functions to compile, without making its functions short or dull (Korbak et al., 2021).

Run `code_model.py` first. The last table sets the policy's passing samples beside exact samples of the target.
"""

import ast
import statistics

from common import configure, lora, train_and_compare

from disco_trl import QRS, DistributionalTrainer, scorers
from disco_trl.target.evaluation import distinct
from disco_trl.target.tables import Table

model, config = configure(
    "runs/code-model",
    output_dir="runs/compilable-code",
    features={"compiles": scorers.Compiles()},
    constraints=["compiles"],
    constraint_rate=0.92,
    max_completion_length=64,
    max_steps=256,
    eval_samples=2048,
)
trainer = DistributionalTrainer(config, model=model, peft_config=lora())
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
passing = samples[trainer.target.passes(samples)][:1000]
exact = QRS(trainer.target).sample(len(passing))
rows = (
    describe("target", exact.completions, exact.completion_ids),
    describe("policy", passing.completions, passing.completion_ids),
)
print(Table(rows))
