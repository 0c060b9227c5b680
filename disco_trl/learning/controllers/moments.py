"""Close the gap between the moments of a policy trained toward p and those that were declared."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...state import Stateful, blend, keys
from ..records import Clock
from ..statistics import Moments, Statistics


@dataclass(eq=False)
class MomentCorrection(Stateful):
    """A PI controller for each group and feature. Its output ν is added to λ in the training weights alone.

    Gains and bounds are in units of λ for a binary feature.

    Attributes:
        enabled: Otherwise ν stays 0.
        start: The share of the run that comes before it.
        gain: The whole run's integral gain.
        step_gain: The most for one step.
        quiet_samples: A step's gain is at most its samples over this, at the end of the run. Sampling noise then moves
            a binary moment by about one point.
        stiffness: A policy that needs a large correction well into the run responds little to it. Halfway through, a
            correction of 1 has half this many times the usual gain.
        proportional: The proportional gain. It fades over the run: a lasting one added more noise than it removed.
        error_samples: The proportional term averages the error over about this many samples.
        leak: How fast an equality's correction shrinks at the end, per whole run, while the moment is past its goal.
            The policy nears p as its steps shorten, and needs less. Without this, moments overshot by about 1.5 points.
        bound: The largest correction.
    """

    enabled: bool = True
    start: float = 1 / 8
    gain: float = 48.0
    step_gain: float = 0.5
    quiet_samples: float = 220.0
    stiffness: float = 3.0
    proportional: float = 2.0
    error_samples: float = 128.0
    leak: float = 0.5
    bound: float = 4.0

    saved = keys("integrals", "errors", "units", "reward_spread", "pass_rate", "remaining")

    def __post_init__(self) -> None:
        # What counts as 1 for each feature.
        self.units: Tensor | None = None
        self.reward_spread = 0.0
        self.pass_rate: float | None = None
        self.remaining = 1.0
        self.reset()

    def reset(self) -> None:
        self.integrals: dict[str, Tensor] = {}
        self.errors: dict[str, Tensor] = {}

    def nu(self, groups: list[str], features: int) -> Tensor:
        """`(groups, features)`."""
        zero = torch.zeros(features, dtype=torch.float64)
        integrals = torch.stack([self.integrals.get(group, zero) for group in groups])
        errors = torch.stack([self.errors.get(group, zero) for group in groups])
        nu = (integrals + self.proportional * self.remaining * errors).clamp(-self.bound, self.bound)
        # A moment that opposes a reward needs a multiplier of the reward's size.
        return nu * max(1.0, self.reward_spread / 2) / (1 if self.units is None else self.units)

    def observe_rewards(self, spread: float) -> None:
        """A policy that nears p narrows its rewards, but the multiplier must not shrink with them."""
        self.reward_spread = max(self.reward_spread, spread)

    def update(self, stats: Statistics, clock: Clock) -> None:
        moments, progress = stats.moments, (clock.step + 1) / clock.steps
        if not self.enabled or not len(moments.low):
            return
        self.observe_rewards(stats.reward_spread)
        self.pass_rate = blend(self.pass_rate, stats.pass_rate, 0.2)
        self.units = units = _units(moments) if self.units is None else self.units.lerp(_units(moments), 0.1)
        self.remaining = 1 - progress
        if clock.step < self.start * clock.steps:
            return
        # Until most samples pass, the moment over all of them says little of the moment under p.
        measured = moments.overall if self.pass_rate > 0.5 else moments.passing
        fair_share = stats.samples / moments.fitted_groups
        for group, size, mean in zip(moments.groups, measured.sizes.tolist(), measured.means, strict=True):
            if size > 0:
                below, above = (((side - mean) / units).clamp(-1, 1) for side in (moments.low, moments.high))
                self._steer(group, moments, below, above, size, size / fair_share / clock.steps, progress)

    def _steer(
        self, group: str, goals: Moments, below: Tensor, above: Tensor, size: float, share: float, progress: float
    ) -> None:
        """`below` and `above` are the errors from each bound. `share` is this batch's, of the group's whole run."""
        equality, zero = goals.low == goals.high, torch.zeros_like(below)
        integral, recent = self.integrals.get(group, zero), self.errors.get(group, zero)
        stiffness = (self.stiffness * progress * integral.abs()).clamp(min=1)
        gain = (stiffness * min(self.gain * share, self.step_gain)).clamp(max=size / self.quiet_samples / progress**2)
        past_goal = equality & (recent * integral < 0)
        integral = integral * (1 - past_goal * min(self.leak * progress**2 * share, 0.1))
        # Pushing up from the low side and down from the high one; in between, the correction only relaxes.
        up = (integral + gain * below).clamp(min=0) * goals.low.isfinite()
        down = (integral + gain * above).clamp(max=0) * goals.high.isfinite()
        self.integrals[group] = (up + down).clamp(-self.bound, self.bound)
        # An inequality's proportional term may cancel its integral, but never reverse it.
        rise, fall = below.maximum(-up / self.proportional), above.minimum(-down / self.proportional)
        error = torch.where(equality, below, rise * (up > 0) + fall * (down < 0))
        self.errors[group] = recent.lerp(error, size / (size + self.error_samples))


def _units(moments: Moments) -> Tensor:
    """Twice a real feature's deviation. A rate responds little to ν near 0 or 1, so there its unit shrinks from 1."""
    low, high = moments.low, moments.high
    goal = torch.where((low - 0.5).abs() < (high - 0.5).abs(), low, high).clamp(0.04, 0.96)
    of_rate = (2.2 * (goal * (1 - goal)).sqrt()).clamp(max=1)
    return torch.where(moments.binary, of_rate, (2 * moments.deviation).clamp(min=1e-9))
