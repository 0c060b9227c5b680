"""For scripts of TRL up to 0.11.4, which call `generate`, `step` and `log_stats` in a loop of their own."""

from transformers import set_seed

from ..training.migration import create_reference_model
from .config import PPOConfig
from .generation import LengthSampler, respond_to_batch
from .models import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from .trainer import PPOTrainer

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "LengthSampler",
    "PPOConfig",
    "PPOTrainer",
    "create_reference_model",
    "respond_to_batch",
    "set_seed",
]


def __getattr__(name: str) -> object:
    if name.startswith("PPOv2"):
        raise ImportError(f"{name} belongs to Trainer-style scripts. Import everything from disco_trl.ppo.")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
