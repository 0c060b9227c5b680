"""Long completions: a few hundred tokens between think tags, some cut off by the cap, and then an answer.

The model is trained here. A thought's first word picks one of four plans, and hundreds of random words follow. Only
the last two plans usually end in the right answer, so the credit must reach back over the whole thought. Nothing else
about a thought matters, so the target keeps the base model's words and lengths.
"""

import time
from pathlib import Path

import torch
from common import kept, write_table
from datasets import Dataset
from ticket_model import pretrain
from transformers import PrinterCallback

from disco_trl import Target, grpo
from disco_trl.ebm.drawing import draw
from disco_trl.ebm.proposal import Sampler, sibling
from disco_trl.ebm.records import total

WORDS = ["ask", "<think>", "</think>", "right", "wrong", *"ABCD", *"abcdefgh"]
OPEN, CLOSE, RIGHT, WRONG, PLAN, FILLER, STOP = 1, 2, 3, 4, 5, 9, len(WORDS)
FOLDER, CAP, MEAN, STEPS = "runs/thought-model", 384, 200, 40


def thoughts(batch=8):
    """Each plan has two words of its own, which carry it to the answer."""
    plan, place = torch.randint(4, (batch, 1)), torch.arange(CAP + 1)
    end = 3 + torch.empty(batch, 1).geometric_(1 / MEAN).long()
    ids = FILLER + 2 * plan + torch.randint(2, (batch, CAP + 1))
    ids[:, 0], ids[:, 1], ids[:, 2:3] = 0, OPEN, PLAN + plan
    answer = torch.where(torch.rand(batch, 1) < torch.where(plan >= 2, 0.9, 0.1), RIGHT, WRONG)
    ids = ids.masked_fill(place == end, CLOSE).where(place != end + 1, answer).masked_fill(place > end + 1, STOP)
    return ids, ids.masked_fill(place > end + 2, -100)


def solves(completions, **columns):
    return [float(text.strip().startswith("<think>") and text.endswith("</think> right")) for text in completions]


def judge(model, samples=256):
    """KL(p‖π) is exact in each of the base model's right answers, and averaged over those."""
    target = Target(FOLDER, constraints=solves, max_completion_length=CAP)
    policy, prompts = sibling(model, target.reference), target.reference.encode(["ask"]) * samples
    base, own = (draw(target, prompts, Sampler(lm), 0) for lm in (target.reference, policy))
    wanted, right = base[target.passes(base)], own[target.passes(own)]
    lost = total(wanted.log_a) - total(policy.score(*wanted.sequences))
    return {
        "pass@1": len(right) / samples,
        "Cut off": float((own.lengths == CAP).double().mean()),
        "Tokens in a right answer": float(right.lengths.double().mean()),
        "KL(p‖π)": float(lost.mean() - torch.tensor(len(wanted) / samples).log()),
    }


def train():
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": 16, "max_completion_length": CAP}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "bf16": False, "gradient_checkpointing": False}
    args, start = (
        grpo.GRPOConfig("runs/scratch", learning_rate=3e-4, **sizes, **quiet),
        time.process_time(),
    )
    trainer = grpo.GRPOTrainer(FOLDER, solves, args, Dataset.from_dict({"prompt": ["ask"] * 64}))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"Seconds": time.process_time() - start, **judge(trainer.model)}


if __name__ == "__main__":
    if not Path(FOLDER, "tokenizer.json").exists():
        pretrain(FOLDER, WORDS, thoughts, steps=300)
    runs = {
        "The base model": lambda: {"Seconds": 0, **judge(FOLDER)},
        "Ours": lambda: train(),
    }
    write_table("verifiers", "long", [{"Run": name, **kept(f"long/{name}", run)} for name, run in runs.items()])
