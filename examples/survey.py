"""Make a chat model answer a survey as each age group would. The shares in `survey.csv` are made up."""

import csv
from pathlib import Path

from common import configure, lora

from disco_trl import DistributionalTrainer, scorers

OPTIONS = ["Never", "Rarely", "Sometimes", "Often"]

with Path(__file__).with_name("survey.csv").open() as file:
    rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in csv.DictReader(file)]
train, held_out = [row for index, row in enumerate(rows) if index % 5 != 4], rows[4::5]

model, config = configure(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    output_dir="runs/survey",
    features={"answer": scorers.Choice(OPTIONS)},
    moment_columns={"answer": OPTIONS},
    max_completion_length=4,
    max_steps=48,
    eval_samples=64,
)
trainer = DistributionalTrainer(config, model=model, train_dataset=train, peft_config=lora())
trainer.train()
trainer.save_model()
for kind, dataset in (("training", train), ("held-out", held_out)):
    print(f"Distance from the shares on {kind} rows: {trainer.evaluate(dataset)['eval_share_distance/answer']:.3f}")
