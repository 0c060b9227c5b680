"""Watch a run for divergence."""

import math
from typing import Any

import torch
from torch import Tensor

from ..learning.statistics import Statistics
from ..state import Stateful, blend

_SNAPSHOT_EVERY = 8


class Watch(Stateful):
    """Follows the policy's distance from p, and keeps the last weights at which it was sound."""

    saved = ("distance", "last", "jitter", "best", "ess", "best_ess", "good", "recoveries")

    def __init__(self) -> None:
        self.distance: float | None = None
        self.ess: float | None = None
        self.last: float | None = None
        self.jitter: float | None = None
        self.best, self.best_ess = math.inf, 0.0
        self.good: list[Tensor] = []
        self.recoveries = 0

    def observe(self, stats: Statistics, step: int, parameters: list[Any], slack: float) -> str | None:
        """What is wrong with the policy that was measured, if anything. `slack` is distance that was asked for."""
        value = stats.distance
        # The noise is read from step to step, since samples of a few prompts do not show how prompts differ.
        jitter = self.jitter or 0.0
        if self.last is not None:
            self.jitter = blend(self.jitter, abs(value - self.last), 0.1)
        self.last = value
        self.distance = blend(self.distance, value, 0.25)
        self.ess = blend(self.ess, stats.spare_samples, 0.1)

        # Under constraints the distance starts below zero, and rightly rises to it.
        level = max(self.best, 0.0) if stats.constrained else self.best
        margin = 4 + 0.05 * stats.length + 2 * jitter + slack
        if step >= 4 and self.distance > level + margin:
            return f"its distance from the target rose by {self.distance - level:.1f} nats"
        if self.best_ess >= 8 and self.ess < self.best_ess / 16 and self.distance > level + margin / 2:
            return f"its effective sample size fell from {self.best_ess + 1:.0f} to {self.ess + 1:.1f}"
        self.best = min(self.best, self.distance) if step >= 4 else self.distance
        self.best_ess = max(self.best_ess, self.ess)
        if not self.good or (step % _SNAPSHOT_EVERY == 0 and max(value, self.distance) < level + margin / 2):
            self.good = [_local(parameter).to("cpu", copy=True) for parameter in parameters]
        return None

    def restore(self, parameters: list[Any]) -> None:
        for parameter, value in zip(parameters, self.good, strict=True):
            _local(parameter).copy_(value)
        self.recoveries += 1
        self.distance, self.last, self.ess = None, None, None


def all_finite(parameters: list[Any]) -> bool:
    return bool(torch.nn.utils.get_total_norm([_local(parameter) for parameter in parameters]).isfinite())


def _local(parameter: Any) -> Tensor:
    """This process's part of a parameter that FSDP may have sharded."""
    data = parameter.data
    return data.to_local() if hasattr(data, "to_local") else data
