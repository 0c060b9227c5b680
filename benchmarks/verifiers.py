"""GRPOTrainer from TRL beside ours, with only the import changed, on two verifier tasks with many right answers.

Each trains on the same prompts and number of samples. TRL's gets the best of its rates by pass@1 on seed 0, and ours
takes that rate too. Both are judged on prompts that they never saw.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import route_model
import ticket_model
import trl
from common import kept
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from disco_trl import audit, grpo

STEPS, BATCH, JUDGED, K = 400, 64, 128, 64
RATES = (1e-4, 3e-4, 1e-3, 3e-3)


@dataclass(frozen=True)
class Task:
    module: ModuleType
    verifier: str
    tokens: int


TASKS = {"tickets": Task(ticket_model, "lucky", 3), "routes": Task(route_model, "arrives", 8)}


def base_model(name):
    folder = Path("runs", f"{name}-model")
    if not (folder / "tokenizer.json").exists():
        TASKS[name].module.train(folder)
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def judge(name, model, tokenizer):
    task = TASKS[name]
    rows = audit(
        model,
        prompts=task.module.PROMPTS[:JUDGED],
        constraints=getattr(task.module, task.verifier),
        num_samples=JUDGED * K,
        max_samples=JUDGED * K,
        max_pass_k=K,
        processing_class=tokenizer,
        max_completion_length=task.tokens,
    )
    return {row["quantity"]: row["value"] for row in rows if "@" in row["quantity"]}


def train(library, name, seed, steps=STEPS, **fields):
    task, (model, tokenizer) = TASKS[name], base_model(name)
    start = time.process_time()
    args = library.GRPOConfig(
        "runs/scratch",
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        max_completion_length=task.tokens,
        seed=seed,
        gradient_checkpointing=False,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
        **fields,
    )
    prompts = Dataset.from_dict({"prompt": task.module.PROMPTS[JUDGED:]})
    trainer = library.GRPOTrainer(model, getattr(task.module, task.verifier), args, prompts, None, tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"seconds": time.process_time() - start, **judge(name, trainer.model, tokenizer)}


def run(library, name, seed, **fields):
    label = "-".join(f"{key}={value}" for key, value in fields.items())
    return kept(f"verifiers/{name}/{library.__name__}/{seed}/{label}", lambda: train(library, name, seed, **fields))


LIBRARIES = trl, grpo
