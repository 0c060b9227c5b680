"""Every name that we take from below TRL's top level."""

from typing import Any

from trl.models.utils import add_hooks, remove_hooks
from trl.trainer.base_config import _BaseConfig as BaseConfig
from trl.trainer.base_trainer import _BaseTrainer as BaseTrainer
from trl.trainer.utils import get_callable_name, identity

__all__ = [
    "BaseConfig",
    "BaseTrainer",
    "add_hooks",
    "get_callable_name",
    "identity",
    "remove_hooks",
    "vllm_generation",
]


def vllm_generation() -> Any:
    """Imported late, since with vLLM installed it takes many seconds."""
    from trl.generation.vllm_generation import VLLMGeneration

    return VLLMGeneration
