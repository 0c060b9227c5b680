"""What the examples share. Each takes any `GDCConfig` field as a flag, such as `--max_steps 32`."""

import sys
from dataclasses import dataclass

from peft import LoraConfig
from trl import TrlParser

from disco_trl import GDCConfig, Table


@dataclass
class Model:
    model: str = ""


def configure(model, **defaults):
    """The model's name and the config, after the command line has had its say."""
    parser = TrlParser((Model, GDCConfig))
    parser.set_defaults_with_config(**{"model": model, "save_strategy": "no", "logging_steps": 16, **defaults})
    chosen, config = parser.parse_args_into_dataclasses(sys.argv[1:])
    return chosen.model, config


def lora():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def train_and_compare(trainer):
    """Train, save, and print the base model beside the policy, both on fresh samples."""
    trainer.train()
    trainer.save_model()
    trainer.evaluate()
    rows = trainer.evaluation.comparison()
    shown = ("quantity", "feature", "group", "goal", "before", "after")
    print(Table({key: row[key] for key in shown} | {"±": (row["after_high"] - row["after_low"]) / 2} for row in rows))
    return rows
