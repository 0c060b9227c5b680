"""Every name that we take from below TRL's top level."""

from trl.models.utils import add_hooks, remove_hooks
from trl.trainer.base_config import _BaseConfig as BaseConfig
from trl.trainer.base_trainer import _BaseTrainer as BaseTrainer
from trl.trainer.utils import create_model_from_path, get_callable_name, identity, print_prompt_completions_sample

__all__ = [
    "BaseConfig",
    "BaseTrainer",
    "add_hooks",
    "create_model_from_path",
    "get_callable_name",
    "identity",
    "print_prompt_completions_sample",
    "remove_hooks",
]
