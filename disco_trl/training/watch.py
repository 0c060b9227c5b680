"""Watch a run for divergence, and for the point where more training is no use."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from ..ebm.records import total
from ..ebm.target import Target
from ..maths.importance import Weighted, mean
from .rollout import Rollout
from .state import Stateful, blend

_SNAPSHOT_EVERY, _WINDOW = 8, 16


class Watch(Stateful):
    """Follows the policy's distance from p, and keeps the last weights at which it was sound.

    The distance is E_π[log π − log a − λ·φ − r/β] + log Z: KL(π‖p), with the constraints left out so that it is
    finite. Unlike estimates under p, it does not saturate when the policy collapses.
    """

    saved = ("distance", "last", "jitter", "best", "ess", "best_ess", "good", "recoveries", "history")

    def __init__(self, target: Target) -> None:
        self.target = target
        self.distance: float | None = None
        self.ess: float | None = None
        self.last: float | None = None
        self.jitter: float | None = None
        self.best, self.best_ess = math.inf, 0.0
        self.good: list[Tensor] = []
        self.recoveries = 0
        self.history: list[tuple[float, list[float]]] = []

    def observe(self, batch: Rollout, step: int, parameters: list[Any], slack: float) -> str | None:
        """What is wrong with the policy that drew `batch`, if anything. `slack` is distance that was asked for."""
        target = self.target
        log_ratio = total(batch.log_pi) - total(batch.log_a)
        score = target.reward(batch) / target.beta + (
            target.coefficients(batch) * target.values(batch, target.steered)
        ).sum(1)
        fits = target.report.groups.values()
        log_z = statistics.fmean(fit.log_z[0] for fit in fits) if fits else 0.0
        value = float((log_ratio - score).mean()) + log_z
        # The noise is read from step to step, since samples of a few prompts do not show how prompts differ.
        jitter = self.jitter or 0.0
        if self.last is not None:
            self.jitter = blend(self.jitter, abs(value - self.last), 0.1)
        self.last = value
        self.distance = blend(self.distance, value, 0.25)
        under_p = Weighted(target.log_weights(batch), batch.group)
        self.ess = blend(self.ess, float((under_p.ess - 1).clamp(min=0).sum()), 0.1)

        # Under constraints the distance starts below zero, and rightly rises to it.
        level = max(self.best, 0.0) if target.required else self.best
        margin = 4 + 0.05 * float(batch.lengths.double().mean()) + 2 * jitter + slack
        if step >= 4 and self.distance > level + margin:
            return f"its distance from the target rose by {self.distance - level:.1f} nats"
        if self.best_ess >= 8 and self.ess < self.best_ess / 16 and self.distance > level + margin / 2:
            return f"its effective sample size fell from {self.best_ess + 1:.0f} to {self.ess + 1:.1f}"
        self.best = min(self.best, self.distance) if step >= 4 else self.distance
        self.best_ess = max(self.best_ess, self.ess)
        if not self.good or (step % _SNAPSHOT_EVERY == 0 and max(value, self.distance) < level + margin / 2):
            self.good = [_local(parameter).to("cpu", copy=True) for parameter in parameters]
        moments = target.values(batch, target.steered).mean(0).tolist()
        self.history = [*self.history[1 - 2 * _WINDOW :], (under_p.kl(target.score(batch) - log_ratio).value, moments)]
        return None

    def restore(self, parameters: list[Any]) -> None:
        for parameter, value in zip(parameters, self.good, strict=True):
            _local(parameter).copy_(value)
        self.recoveries += 1
        self.distance, self.last, self.ess, self.history = None, None, None, []

    def settled(self, tolerance: float) -> bool:
        """Whether the moments are within tolerance, and KL(p‖π) has lately fallen by no more than its noise."""
        if len(self.history) < 2 * _WINDOW:
            return False
        earlier, later = (mean(half) for half in torch.tensor([kl for kl, _ in self.history]).chunk(2))
        moments = torch.tensor([moments for _, moments in self.history[_WINDOW:]]).mean(0)
        low, high = torch.from_numpy(self.target.bounds)
        landed = bool(((low - tolerance <= moments) & (moments <= high + tolerance)).all())
        return landed and earlier.value - later.value <= max(math.hypot(earlier.stderr, later.stderr), 0.01)


def all_finite(parameters: list[Any]) -> bool:
    return bool(torch.nn.utils.get_total_norm([_local(parameter) for parameter in parameters]).isfinite())


def _local(parameter: Any) -> Tensor:
    """This process's part of a parameter that FSDP may have sharded."""
    data = parameter.data
    return data.to_local() if hasattr(data, "to_local") else data
