"""Sentiment RLHF as a loop-style PPO script. Nothing in it but the import names this library."""

import argparse

import torch
from datasets import Dataset
from reviews import SST2, openings
from transformers import AutoTokenizer, pipeline

from disco_trl.ppo_loop import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer  # was: from trl import ...

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output_dir", default="runs/sentiment-ppo")
parser.add_argument("--max_steps", type=int, default=24)
parser.add_argument("--batch_size", type=int, default=16)
options = parser.parse_args()

config = PPOConfig(model_name=options.model, batch_size=options.batch_size, ppo_epochs=1)
tokenizer = AutoTokenizer.from_pretrained(config.model_name)
model = AutoModelForCausalLMWithValueHead.from_pretrained(config.model_name)
dataset = Dataset.from_dict({"query": openings() * 10}).map(lambda row: {"input_ids": tokenizer.encode(row["query"])})
trainer = PPOTrainer(
    config,
    model,
    None,
    tokenizer,
    dataset=dataset.with_format("torch"),
    data_collator=lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
)
judge = pipeline("text-classification", SST2, device=trainer.current_device, top_k=None, function_to_apply="none")

for step, batch in zip(range(options.max_steps), trainer.dataloader, strict=False):
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": 12}
    responses = trainer.generate(batch["input_ids"], return_prompt=False, **sampling)
    batch["response"] = tokenizer.batch_decode(responses)
    verdicts = judge([query + response for query, response in zip(batch["query"], batch["response"], strict=True)])
    rewards = [torch.tensor(next(v["score"] for v in verdict if v["label"] == "POSITIVE")) for verdict in verdicts]
    stats = trainer.step(batch["input_ids"], responses, rewards)
    trainer.log_stats(stats, batch, rewards)
    print(f"step {step}: reward {stats['ppo/mean_scores']:.2f}, KL {stats['objective/kl']:.2f}")
trainer.save_pretrained(options.output_dir)
