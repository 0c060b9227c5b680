"""The same reward with one moment added: be positive, but say "good" or "great" in at most 10% of reviews."""

from common import configure, lora, train_and_compare
from datasets import Dataset
from reviews import SST2, openings

from disco_trl import DistributionalTrainer, scorers

model, config = configure(
    "distilbert/distilgpt2",
    output_dir="runs/sentiment-with-moment",
    features={"cliche": scorers.Keywords(["good", "great"])},
    moments={"cliche": (None, 0.1)},
    beta=1.0,
    max_completion_length=12,
    max_steps=48,
    per_device_train_batch_size=32,
    fit_samples=512,
    eval_samples=512,
)
trainer = DistributionalTrainer(
    config,
    model=model,
    train_dataset=Dataset.from_dict({"prompt": openings()}),
    reward_funcs=scorers.Classifier(SST2, "POSITIVE", with_prompt=True, logit=True),
    peft_config=lora(),
)
train_and_compare(trainer)
