"""For scripts written for TRL's GRPO: import `GRPOConfig` and `GRPOTrainer` from here and change nothing else."""

from trl import ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from ..training.migration import get_kbit_device_map
from .config import GRPOConfig, ModelConfig
from .trainer import GRPOTrainer

__all__ = [
    "GRPOConfig",
    "GRPOTrainer",
    "ModelConfig",
    "ScriptArguments",
    "TrlParser",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
]
