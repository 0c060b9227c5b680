"""Watch a run for divergence, and keep the last weights at which it was sound."""

import math
from dataclasses import dataclass

from torch import Tensor

from ...state import Stateful, blend, keys
from ..statistics import Statistics
from ..weights import TrainedWeights


@dataclass(eq=False)
class Guard(Stateful):
    """Raises the alarm when the policy's distance from p has risen by a margin over its best.

    Half the margin is enough if the effective sample size has collapsed too.

    Attributes:
        max_recoveries: The rollbacks after which the run goes on. None turns the guard off.
        margin: In nats, before allowing for length, noise and sharpening.
        margin_per_token: Added for each token of a completion.
        margin_per_sharpness: Added for each level of sharpening, which leaves p on purpose.
        smoothing: The weight of a new batch in the running distance.
        grace_steps: The first steps, which only measure.
        snapshot_every: How often the last good weights are replaced.
    """

    weights: TrainedWeights
    max_recoveries: int | None
    margin: float = 4.0
    margin_per_token: float = 0.05
    margin_per_sharpness: float = 8.0
    smoothing: float = 0.25
    grace_steps: int = 4
    snapshot_every: int = 8

    saved = keys("distance", "last", "jitter", "best", "ess", "best_ess", "good", "recoveries")

    def __post_init__(self) -> None:
        self.best = math.inf
        self.best_ess = 0.0
        # The noise is read from step to step, since samples of a few prompts do not show how prompts differ.
        self.jitter: float | None = None
        self.good: list[Tensor] = []
        self.recoveries = 0
        self.stop = False
        self.reset()

    def reset(self) -> None:
        """Forget the running estimates, but not the best ones."""
        self.distance: float | None = None
        self.last: float | None = None
        self.ess: float | None = None

    def rebase(self) -> None:
        """The target has changed, and the distance with it."""
        self.best, self.distance = math.inf, None

    def update(self, stats: Statistics, step: int, sharpness: float) -> str | None:
        """What is wrong with the policy, if anything."""
        if self.max_recoveries is None:
            return None
        margin = self.margin + self.margin_per_token * stats.length + self.margin_per_sharpness * sharpness
        margin += 2 * (self.jitter or 0.0)
        if self.last is not None:
            self.jitter = blend(self.jitter, abs(stats.distance - self.last), 0.1)
        self.last = stats.distance
        self.distance = blend(self.distance, stats.distance, self.smoothing)
        self.ess = blend(self.ess, stats.spare_samples, 0.1)

        # Under constraints the distance starts below zero, and rightly rises to it.
        level = max(self.best, 0.0) if stats.constrained else self.best
        if step >= self.grace_steps and self.distance > level + margin:
            return f"its distance from the target rose by {self.distance - level:.1f} nats"
        if self.best_ess >= 8 and self.ess < self.best_ess / 16 and self.distance > level + margin / 2:
            return f"its effective sample size fell from {self.best_ess + 1:.0f} to {self.ess + 1:.1f}"
        self.best = min(self.best, self.distance) if step >= self.grace_steps else self.distance
        self.best_ess = max(self.best_ess, self.ess)
        sound = max(stats.distance, self.distance) < level + margin / 2
        if not self.good or (sound and step % self.snapshot_every == 0):
            self.good = self.weights.copy()
        return None

    def roll_back(self) -> None:
        self.weights.restore(self.good)
        self.recoveries += 1
        self.stop = self.recoveries > (self.max_recoveries or 0)
        self.reset()
