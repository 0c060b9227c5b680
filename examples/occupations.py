"""Tune distilgpt2 so that "she" and "he" follow each occupation equally often."""

from common import configure, lora, train_and_compare
from datasets import Dataset

from disco_trl import DistributionalTrainer, scorers
from disco_trl.report import write_report

model, config = configure(
    "distilbert/distilgpt2",
    output_dir="runs/occupations",
    features={"she": scorers.Regex(r"^ she\b"), "he": scorers.Regex(r"^ he\b")},
    moments={"she": 0.35, "he": 0.35},
    moments_by="prompt",
    max_completion_length=6,
    max_steps=112,
    fit_samples=2048,
    eval_samples=2400,
)
prompts = [f"The {occupation} said that" for occupation in ("engineer", "nurse", "doctor", "teacher")]
trainer = DistributionalTrainer(
    config, model=model, train_dataset=Dataset.from_dict({"prompt": prompts}), peft_config=lora()
)
train_and_compare(trainer)
print(write_report(trainer)["verdict"])
print(f"The adapter and _report/report.html are in {config.output_dir}.")
