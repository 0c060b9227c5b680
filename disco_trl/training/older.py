"""Training arguments that transformers 5 dropped, for the fronts that run older scripts."""

import math
import os
from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback

from .config import GDCConfig, option


@dataclass(repr=False)
class OlderArguments(GDCConfig):
    """They are fields, since scripts also take them from the command line."""

    logging_dir: str | None = option(None, "Where TensorBoard writes.")
    warmup_ratio: float | None = option(None, "The warm-up's share of the run, if warmup_steps is 0.")
    evaluation_strategy: str | None = option(None, "Another name for eval_strategy.")
    no_cuda: bool = option(False, "Another name for use_cpu.")
    overwrite_output_dir: bool = option(False, "Stored for scripts.")
    save_safetensors: bool = option(True, "Unused.")
    group_by_length: bool = option(False, "Unused.")

    def __post_init__(self) -> None:
        if self.warmup_ratio and not self.warmup_steps:
            if not 0 < self.warmup_ratio <= 1:
                raise ValueError(f"warmup_ratio={self.warmup_ratio} must lie between 0 and 1.")
            self.warmup_steps = min(self.warmup_ratio, math.nextafter(1, 0))  # Exactly 1 would mean one step.
        self.eval_strategy: Any = self.evaluation_strategy or self.eval_strategy
        self.use_cpu: bool = self.use_cpu or self.no_cuda
        super().__post_init__()

    def configure(self, callbacks: list[TrainerCallback]) -> None:
        for callback in callbacks:
            if self.logging_dir and isinstance(callback, TensorBoardCallback):
                callback.logging_dir = os.path.expanduser(self.logging_dir)
