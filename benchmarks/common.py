"""What the benchmarks share: quiet trainers, results kept so that a command can resume, and the manual's tables."""

import json
import re
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback

from disco_trl import DistributionalTrainer, GDCConfig

PYTHIA, DISTILGPT2 = "EleutherAI/pythia-14m", "distilbert/distilgpt2"
FIGURES = Path("docs/figures")


def lora():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def make_trainer(model, prompts, samples, all_weights=False, **fields):
    """A trainer that draws `samples` in training, with defaults for everything not in `fields`."""
    rewards = fields.pop("reward_funcs", None)
    batch = fields.get("per_device_train_batch_size", GDCConfig.per_device_train_batch_size)
    quiet = {"output_dir": "runs/scratch", "save_strategy": "no", "disable_tqdm": True}
    trainer = DistributionalTrainer(
        GDCConfig(max_steps=samples // batch, **{**quiet, **fields}),
        model=model,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        reward_funcs=rewards,
        peft_config=None if all_weights else lora(),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _result_file(name):
    return Path("runs/results", "gpu" * torch.cuda.is_available(), f"{name.replace('/', '_')}.json")


def stored(name):
    """The stored result of `name`, or None."""
    file = _result_file(name)
    return json.loads(file.read_text()) if file.exists() else None


def kept(name, measure):
    """The stored result of `name`, measured first if there is none. Delete `runs/results` to measure afresh."""
    file = _result_file(name)
    if not file.exists():
        result = measure()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result))
        print(name, result, flush=True)
    return stored(name)


def write_table(page, name, rows):
    """Print the rows, and put them in a page of the manual, if one is given, after the comment with their name."""
    cells = [[f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows]
    table = "".join(f"| {' | '.join(line)} |\n" for line in [list(rows[0]), ["---"] * len(rows[0]), *cells])
    if page:
        file = Path("docs", f"{page}.md")
        file.write_text(re.sub(rf"(<!-- {name} -->\n\n)(\|.*\n)*", lambda match: match[1] + table, file.read_text()))
    print(table)


def save_figure(figure, name):
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=110, bbox_inches="tight")
