"""What the learning benchmarks share: quiet trainers, and results that are kept so that a command can be resumed."""

import json
from pathlib import Path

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


def kept(name, measure):
    """The stored result of `name`, measured first if there is none. Delete `runs/results` to measure afresh."""
    file = Path("runs/results", f"{name.replace('/', '_')}.json")
    if not file.exists():
        result = measure()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result))
        print(name, result, flush=True)
    return json.loads(file.read_text())


def save_figure(figure, name):
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=110, bbox_inches="tight")
