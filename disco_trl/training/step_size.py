"""Find the learning rate from how far an update moves the policy. A rate that suits one model wrecks another."""

import math
from typing import Any

import torch
from torch import Tensor

from ..learning.weights import TrainedWeights
from ..lm.model import LanguageModel
from ..state import Stateful
from .rollout import Rollout

_PROBE_TOKENS, _EVERY, _SEARCH_STEPS = 192, 6, 6
_LOWEST, _HIGHEST = 1e-8, 3e-2
# A step this many times its goal is shortened. Every step is measured until `_EVERY` in a row come this near it.
_TOLERANCE = 4.0


def scale_rate(optimizer: Any, scheduler: Any, factor: float) -> None:
    """Scale the whole schedule, from the next update on."""
    if factor == 1:
        return
    for group in optimizer.param_groups:
        group["lr"] *= factor
    scheduler = getattr(scheduler, "scheduler", scheduler)
    for name in ("base_lrs", "_last_lr"):
        if hasattr(scheduler, name):
            setattr(scheduler, name, [rate * factor for rate in getattr(scheduler, name)])


class StepSize(Stateful):
    """Keeps KL(π_before‖π_after) per sequence near `goal` at the schedule's peak.

    The distance grows with the square of the rate. It is measured on samples of an earlier step, because an update
    moves its own samples far more than others. LoRA's steps lengthen as its factors grow, so the control never ends.
    """

    saved = ("rate", "goal", "probe", "measurements", "steady")

    def __init__(self, policy: LanguageModel, weights: TrainedWeights, goal: float, rate: float) -> None:
        self.policy, self.weights, self.goal, self.rate = policy, weights, goal, rate
        self.probe: tuple[list, Tensor, Tensor] | None = None
        self.measurements = self.steady = 0
        self._before: Tensor | None = None

    def before(self, batch: Rollout, step: int, rate: float, stretch: float = 1.0) -> None:
        """`batch` holds all processes' samples. The update will use `rate`, and may go `stretch` times as far."""
        self._before, self._share, self._stretch = None, rate / self.rate, stretch
        if self._share > 0 if self.steady < _EVERY else self._share > 0.25 and step % _EVERY == 0:
            self._next = batch.spaced(max(4, min(_PROBE_TOKENS // batch.ids.shape[1], len(batch) // 2))).sequences
            self.probe = self.probe or self._next
            self._before, self._weights = self._score(), self.weights.copy()
            self._noise = 0.0 if self.policy.exact else self._rounding_noise()

    def after(self) -> tuple[float, float] | None:
        """The factor to scale the rate by, and the distance moved, if this step was measured."""
        if self._before is None:
            return None
        # Steps that rounding would hide are too short to be of use, whatever the goal.
        goal = max(self.goal * self._stretch, 2 * self._noise) * self._share**2
        moved = kept = self._distance(self._score())
        for attempt in range(3 if self._weights else 0):
            if kept > _TOLERANCE * goal + 2 * self._noise:
                self.weights.restore(self._weights, math.sqrt(goal / kept) if attempt < 2 else 0.0)
                kept = self._distance(self._score())
        self.probe, self._before, self._weights = self._next, None, []
        lost_in_noise = moved < 1.5 * self._noise
        if moved < 1e-12 or (lost_in_noise and goal < self._noise / 2):  # No gradient, or too early in the warm-up.
            return None
        exponent, limit = (0.5, 8.0) if self.measurements < _SEARCH_STEPS else (0.25, 1.5)
        self.measurements += 1
        excess = (moved - self._noise) / goal
        self.steady = self.steady + 1 if lost_in_noise or 1 / _TOLERANCE < excess < _TOLERANCE else 0
        factor = 2.5 if lost_in_noise else excess**-exponent
        rate = min(max(self.rate * min(max(factor, 1 / 8), limit), _LOWEST), _HIGHEST)
        factor, self.rate = rate / self.rate, rate
        return factor, kept

    def _rounding_noise(self) -> float:
        """In few bits, any change at all rounds differently. This is the distance that a negligible one shows."""

        def nudge(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
            return embedded * (1 + 2**-7 * torch.arange(embedded.shape[-1]).to(embedded).remainder(2))

        with self.policy.network.base.get_input_embeddings().register_forward_hook(nudge):
            return self._distance(self._score())

    def _score(self) -> Tensor:
        assert self.probe is not None
        return self.policy.world.score(self.policy, *self.probe)

    def _distance(self, scores: Tensor) -> float:
        assert self._before is not None
        return float((scores - self._before).square().sum(1).mean().nan_to_num(math.inf) / 2)
