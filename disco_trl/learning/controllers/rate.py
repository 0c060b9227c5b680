"""The learning rate: the schedule's, times named factors. Nothing else changes it, and no scheduler is ever edited."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from torch.optim import Optimizer

from ...state import Stateful, keys
from ..records import Estimate


@dataclass(frozen=True)
class Pace:
    """One update's learning rate, and how far it should move the policy.

    Attributes:
        rates: For each of the optimizer's groups.
        factors: What the schedule's rates were multiplied by.
        share: The rate over the peak rate.
        peak_goal: The distance that the peak rate should give, in nats.
        tolerance: A step that goes this many times its goal has overshot.
        measured: Whether to measure this update.
    """

    rates: list[float]
    factors: Mapping[str, float]
    share: float
    peak_goal: float
    tolerance: float
    measured: bool

    @property
    def rate(self) -> float:
        return self.rates[0]

    def goal(self, noise: float) -> float:
        """Distance grows with the square of the rate. Steps that rounding would hide are too short to be of use."""
        return max(self.peak_goal, 2 * noise) * self.share**2


@dataclass(frozen=True)
class Move:
    """A measured update, in nats: as it was tried, as it was kept, its goal, and what rounding alone would show."""

    tried: float
    kept: float
    goal: float
    noise: float


@dataclass(eq=False)
class LearningRate(Stateful):
    """With `search`, finds the rate from how far updates move the policy: one that suits a model wrecks another.

    LoRA's steps lengthen as its factors grow, so the search never ends. Per-tensor rates got no nearer to p.

    Attributes:
        base: The schedule's peak rate.
        search: Whether to search, and to apply `automatic_factors`.
        step_kl: The distance to aim for at the peak rate. None takes it from the journey, within `goal_range`.
        goal_range: See `calibrate`.
        twist_stretch: Soft targets have little noise, so without `step_kl`, they lengthen the goal by this many times
            their share.
        rate_range: The peak rate stays within this.
        search_steps: The first so many measurements are believed in full, and may change the rate eightfold.
        gain: The share of its error, on a log scale, that each later one corrects.
        tolerance: See `Pace`. Every update is measured until `every` in a row come within this factor of their goals.
        every: After that, one in so many is.
        informative: A step with fewer informative samples is shortened, at most to half. Adam takes a full step even on
            one lucky sample, and the policy then learns that sample by heart.
        landing: The last share of the run, in which steps shorten faster while moments are steered. Under a linear
            decay alone, the last few batches' noise would decide where they end.
    """

    base: float
    search: bool
    step_kl: float | None = None
    goal_range: tuple[float, float] = (0.02, 0.15)
    twist_stretch: float = 3.0
    rate_range: tuple[float, float] = (1e-8, 3e-2)
    search_steps: int = 6
    gain: float = 0.5
    tolerance: float = 4.0
    every: int = 6
    informative: int = 8
    landing: float = 0.35

    saved = keys("base", "found", "recovery", "goal", "measurements", "steady")

    def __post_init__(self) -> None:
        self.goal = self.step_kl or self.goal_range[1]
        self.found = self.recovery = 1.0
        self.measurements = self.steady = 0

    @property
    def peak(self) -> float:
        return self.base * self.found * self.recovery

    def reset(self, base: float) -> None:
        """For a new schedule with this peak. A search goes on from the rate that it has found."""
        self.found = self.peak / base if self.search else 1.0
        self.base, self.recovery = base, 1.0

    def calibrate(self, journey: float) -> None:
        """Aim for a fortieth of KL(p‖a), since the noise of long steps would drown a short journey."""
        if self.step_kl is None:
            self.goal = min(max(journey / 40, self.goal_range[0]), self.goal_range[1])

    def back_off(self) -> None:
        """Halve the rate, for good."""
        self.recovery /= 2
        self.goal /= 4

    def automatic_factors(self, estimate: Estimate, samples: int, remaining: float) -> dict[str, float]:
        """`remaining` is the share of the run left for moments to land in, or 1 if there are none."""
        if not self.search:
            return {}
        evidence = min(max(estimate.informative / min(self.informative, samples / 4), 0.5), 1.0)
        return {
            "evidence": evidence + estimate.twist_share * (1 - evidence),
            "landing": min(remaining / self.landing, 1.0),
        }

    def pace(self, optimizer: Optimizer, step: int, factors: Mapping[str, float], twist_share: float) -> Pace:
        """For an optimizer that holds its schedule's rates."""
        return self._pace([group["lr"] for group in optimizer.param_groups], step, factors, twist_share)

    def unscheduled_pace(self, optimizer: Optimizer, step: int) -> Pace:
        """At the peak, whatever the optimizer holds."""
        return self._pace([self.base] * len(optimizer.param_groups), step, {}, 0.0)

    @contextmanager
    def applied(self, optimizer: Optimizer, pace: Pace) -> Iterator[None]:
        """The schedule gets its own rates back afterwards, unless it has moved on, as it does inside DeepSpeed."""
        scheduled = [group["lr"] for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, pace.rates, strict=True):
            group["lr"] = rate
        try:
            yield
        finally:
            for group, rate, earlier in zip(optimizer.param_groups, pace.rates, scheduled, strict=True):
                if group["lr"] is rate:
                    group["lr"] = earlier

    def update(self, move: Move) -> bool:
        """Whether the measurement said anything. It does not with no gradient, or too early in the warm-up."""
        hidden = move.tried < 1.5 * move.noise
        if move.tried < 1e-12 or (hidden and move.goal < move.noise / 2):
            return False
        excess = (move.tried - move.noise) / move.goal
        gain, most = (1.0, 8.0) if self.measurements < self.search_steps else (self.gain, 1.5)
        factor = 2.5 if hidden else excess ** (-gain / 2)
        peak = min(max(self.peak * min(max(factor, 1 / 8), most), self.rate_range[0]), self.rate_range[1])
        self.found *= peak / self.peak
        self.measurements += 1
        self.steady = self.steady + 1 if hidden or 1 / self.tolerance < excess < self.tolerance else 0
        return True

    def _pace(self, scheduled: list[float], step: int, factors: Mapping[str, float], twist_share: float) -> Pace:
        factors = {**({"search": self.found} if self.search else {}), "recovery": self.recovery, **factors}
        product = math.prod(factors.values())
        rates = scheduled if product == 1 else [rate and rate * product for rate in scheduled]
        share = rates[0] / self.peak if self.search else 0.0
        measured = share > 0 if self.steady < self.every else share > 0.25 and step % self.every == 0
        stretch = 1 + self.twist_stretch * twist_share * (self.step_kl is None)
        return Pace(rates, factors, share, self.goal * stretch, self.tolerance, measured)
