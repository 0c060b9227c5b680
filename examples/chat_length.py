"""Cap how often a chat model runs on: at most a quarter of its answers may be cut off at 16 tokens."""

from common import configure, lora, train_and_compare
from datasets import Dataset

from disco_trl import DistributionalTrainer, scorers

COUNTRIES = ("France", "Japan", "Peru", "Kenya", "Canada", "Norway", "Egypt", "India")

model, config = configure(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    output_dir="runs/chat-length",
    features={"cut_off": scorers.Length(minimum=16)},
    moments={"cut_off": (None, 0.25)},
    max_completion_length=16,
    max_steps=24,
    per_device_train_batch_size=32,
    fit_samples=512,
    eval_samples=256,
)
chats = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in COUNTRIES]
train_and_compare(
    DistributionalTrainer(config, model=model, train_dataset=Dataset.from_dict({"prompt": chats}), peft_config=lora())
)
