"""Whether a goal is met. Less evidence makes a verdict inconclusive, never easier."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from scipy.special import ndtri
from torch import Tensor

from ..ebm.boundaries import is_binary
from ..maths.importance import Estimate, Z, interval, mean

type Verdict = Literal["met", "missed", "inconclusive"]
type Goal = tuple[float, float]

# The default tolerance, in deviations at the goal. "Always" and "never" have no deviation, so they get a share.
_TOLERANCE, _ALWAYS = 0.1, 0.005
# Fewer values than this say too little of a real feature's spread.
_FEWEST = 16


@dataclass(frozen=True)
class Measure:
    """An estimate with its 95% interval. For a mean, `deviation` is that of its values, or None if they are binary."""

    value: float
    stderr: float
    low: float
    high: float
    samples: int = 0
    deviation: float | None = None

    @classmethod
    def of(cls, estimate: Estimate) -> Measure:
        return cls(*estimate, *interval(estimate))

    @classmethod
    def of_mean(cls, values: Tensor) -> Measure:
        estimate, deviation = mean(values), None if is_binary(values) else float(values.std(correction=0))
        return cls(*estimate, *interval(estimate, values), len(values), deviation)

    def tolerance(self, side: float) -> float:
        """The default for one end of a goal."""
        if self.deviation is not None:
            return _TOLERANCE * self.deviation + 1e-9 * abs(self.value)
        return _TOLERANCE * math.sqrt(side * (1 - side)) if 0 < side < 1 else _ALWAYS

    def verdict(self, goal: Goal, tolerance: float | None, among: int = 1) -> Verdict:
        """`among` widens the interval until chance would put none of that many on the wrong side."""
        below, above = (self.tolerance(side) if tolerance is None else tolerance for side in goal)
        stretch = max(-float(ndtri(0.025 / among)) / Z, 1.0)
        low, high = (self.value + stretch * (end - self.value) for end in (self.low, self.high))
        if self.deviation is not None and self.samples < _FEWEST:
            return "inconclusive"
        if goal[0] - below <= low and high <= goal[1] + above:
            return "met"
        return "missed" if high < goal[0] - below or goal[1] + above < low else "inconclusive"


def overall(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    """Met only if every goal is; None if there is no goal."""
    found = set(verdicts)
    ranked: tuple[Verdict, ...] = ("missed", "inconclusive", "met")
    return next((verdict for verdict in ranked if verdict in found), None)
