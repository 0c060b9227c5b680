"""Stop a run early, once more training is no use."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...maths.importance import mean
from ...state import Stateful, keys
from ..statistics import Moments, Statistics


@dataclass(eq=False)
class Stopping(Stateful):
    """Stops when every group has its moments and the loss has levelled off, both before and after a cooling.

    At the full rate the moments only hover around their goals, so the rate falls before the run stops. If they have
    left their goals by then, the run goes on.

    Attributes:
        tolerance: How far a moment may be from its goal. None means never stopping early.
        pass_rate: The share of samples that must meet the constraints, within that tolerance.
        converged: A loss this low needs no more training. `-inf` if the loss has no known minimum.
        window: A group's moments are averaged over its last so many batches, and losses over at least as many.
        levelled: The loss has levelled off when its recent fall, with its noise, is this share of its whole fall.
        cooling_steps: The steps over which the rate falls.
    """

    tolerance: float | None
    pass_rate: float = 0.0
    converged: float = -math.inf
    window: int = 16
    levelled: float = 1 / 8
    cooling_steps: int = 24

    saved = keys("losses", "pass_rates", "recent", "cooled")

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.losses: list[float] = []
        self.pass_rates: list[float] = []
        # For each group, a row for each of its last batches: the samples' weight, and then their means.
        self.recent: dict[str, Tensor] = {}
        self.cooled = 0
        self.stop = False

    @property
    def rate_factor(self) -> float:
        return (1 - self.cooled / (self.cooling_steps + 1)) ** 2

    def update(self, stats: Statistics, loss: float) -> None:
        if self.tolerance is None:
            return
        moments = stats.moments
        self.losses.append(loss)
        self.pass_rates = [*self.pass_rates, stats.pass_rate][-self.window :]
        rows = torch.cat([moments.overall.weights[:, None], moments.overall.means.nan_to_num()], 1)
        for group, row in zip(moments.groups, rows.split(1), strict=True):
            self.recent[group] = torch.cat([self.recent.get(group, row[:0])[1 - self.window :], row])
        settled = self._has_levelled() and self._has_landed(moments, self.tolerance)
        self.stop = settled and self.cooled == self.cooling_steps
        if settled or self.cooled:
            self.cooled = (self.cooled + 1) % (self.cooling_steps + 1)

    def _has_levelled(self) -> bool:
        """Windows grow with the run. In a long warm-up, any few steps look level."""
        window = max(self.window, len(self.losses) // 4)
        if len(self.losses) < 2 * window:
            return False
        losses = torch.tensor(self.losses, dtype=torch.float64)
        earlier, later = map(mean, losses[-2 * window :].chunk(2))
        recent_fall = max(earlier.value - later.value, 0) + math.hypot(earlier.stderr, later.stderr)
        whole_fall = float(losses[: self.window // 2].mean()) - later.value
        return recent_fall < self.levelled * whole_fall or later.value + later.stderr < self.converged

    def _has_landed(self, moments: Moments, tolerance: float) -> bool:
        if len(self.recent) < moments.fitted_groups:
            return False
        means = torch.stack([rows[:, 0] @ rows[:, 1:] / rows[:, 0].sum() for rows in self.recent.values()])
        within = (moments.low - tolerance <= means) & (means <= moments.high + tolerance)
        return bool(within.all()) and sum(self.pass_rates) / len(self.pass_rates) >= self.pass_rate - tolerance
