"""Feedback that closes the gap between a policy trained toward p and what was declared."""

import torch
from torch import Tensor

from ..ebm.target import Target
from ..learning.statistics import reward_spread
from ..maths.groups import group_sum, index_of
from ..state import Stateful, blend
from .rollout import Rollout

# In units of λ for a binary feature: the whole run's gain, the most for one step, and the largest correction.
_GAIN, _STEP_GAIN, _BOUND, _PROPORTIONAL = 48.0, 0.5, 4.0, 2.0
# How fast an equality's correction shrinks at the end of a run, per whole run, while the moment is past its goal.
_LEAK = 0.5
# Halfway through, a correction of 1 has half this many times the usual gain.
_STIFFNESS = 3.0


class MomentCorrection(Stateful):
    """ν, added to λ in the training weights alone, which integrates each group's error in the moments."""

    saved = ("integrals", "errors", "units", "reward_spread", "pass_rate", "remaining")

    def __init__(self, target: Target) -> None:
        self.target = target
        self.integrals: dict[str, Tensor] = {}
        self.errors: dict[str, Tensor] = {}
        # What counts as 1 for each feature: twice its deviation or, if it is binary, at most 1.
        self.units: Tensor | None = None
        self.reward_spread: float | None = None
        self.pass_rate: float | None = None
        self.remaining = 1.0

    def nu(self, groups: list[str]) -> Tensor:
        """`(groups, steered)`."""
        zero = torch.zeros(len(self.target.steered), dtype=torch.float64)
        integrals = torch.stack([self.integrals.get(group, zero) for group in groups])
        errors = torch.stack([self.errors.get(group, zero) for group in groups])
        nu = (integrals + _PROPORTIONAL * self.remaining * errors).clamp(-_BOUND, _BOUND)
        return nu * self._strength() / (1 if self.units is None else self.units)

    def tilt(self, groups: list[str], index: Tensor, values: Tensor) -> Tensor:
        """λ·φ + ν·(φ − μ). Centring on μ keeps Z nearly still as ν moves, so earlier estimates of it stay valid."""
        nu, (low, high) = self.nu(groups), torch.from_numpy(self.target.bounds)
        goal = torch.where(nu > 0, low, high).nan_to_num(posinf=0, neginf=0)
        return ((self.target.lambdas_of(groups) + nu)[index] * values - (nu * goal)[index]).sum(1)

    def update(self, batch: Rollout, ratio: Tensor, step: int, steps: int) -> None:
        """`ratio` is π/q, so that the moments measured are the policy's."""
        target = self.target
        values, passes = target.values(batch, target.steered), target.passes(batch)
        self._measure(batch, values, passes * ratio / ratio.mean())
        progress = (step + 1) / steps
        self.remaining = 1 - progress
        if step < steps / 8 or self.units is None:
            return
        # Until most samples pass, the moment over all of them says little of the moment under p.
        weights = ratio if (self.pass_rate or 0) > 0.5 else ratio * passes
        index, groups = index_of(map(target.group_of, batch.prompts))
        sums = group_sum(weights, index)
        sizes = sums**2 / group_sum(weights**2, index)
        means = group_sum(weights[:, None] * values, index) / sums[:, None]
        low, high = torch.from_numpy(target.bounds)
        fair_share = len(batch) / len(target.report.groups)
        for group, size, moment in zip(groups, sizes.tolist(), means, strict=True):
            if not size > 0:
                continue
            below, above = (((side - moment) / self.units).clamp(-1, 1) for side in (low, high))
            integral = self.integrals.get(group, torch.zeros_like(moment))
            # A policy that needs a large correction well into the run responds little to it, and takes a higher gain.
            stiffness = (_STIFFNESS * progress * integral.abs()).clamp(min=1)
            # The gain falls toward the end, until sampling noise would move a binary moment by about one point.
            gain = (stiffness * min(_GAIN / steps * size / fair_share, _STEP_GAIN)).clamp(max=size / 220 / progress**2)
            # The policy may come nearer to p as its steps shorten, and need less. Feedback alone would then overshoot.
            recent = self.errors.get(group, torch.zeros_like(moment))
            beyond = (low == high) & (recent * integral < 0)
            integral = integral * (1 - beyond * min(_LEAK * progress**2 / steps * size / fair_share, 0.1))
            # Pushing up from the low side and down from the high one; in between, the correction only relaxes.
            up = (integral + gain * below).clamp(min=0) * low.isfinite()
            down = (integral + gain * above).clamp(max=0) * high.isfinite()
            self.integrals[group] = (up + down).clamp(-_BOUND, _BOUND)
            # An inequality's proportional term may cancel its integral, but never reverse it.
            rise, fall = below.maximum(-up / _PROPORTIONAL), above.minimum(-down / _PROPORTIONAL)
            error = torch.where(low == high, below, rise * (up > 0) + fall * (down < 0))
            self.errors[group] = recent.lerp(error, size / (size + 128))

    def _measure(self, batch: Rollout, values: Tensor, passes: Tensor) -> None:
        self.pass_rate = blend(self.pass_rate, float(passes.double().mean()), 0.2)
        self.reward_spread = max(self.reward_spread or 0.0, reward_spread(batch, self.target))
        binary = ((values == 0) | (values == 1)).all(0)
        low, high = torch.from_numpy(self.target.bounds)
        # The distance from the goal keeps the unit from vanishing with the variance of a feature that is still rare.
        deviation = (values - values.mean(0).clamp(low, high)).square().mean(0).sqrt()
        # Near 0 or 1, a rate responds little to ν, so its unit shrinks with its deviation at the goal.
        goal = torch.where((low - 0.5).abs() < (high - 0.5).abs(), low, high).clamp(0.04, 0.96)
        units = torch.where(binary, (2.2 * (goal * (1 - goal)).sqrt()).clamp(max=1), (2 * deviation).clamp(min=1e-9))
        self.units = units if self.units is None else self.units.lerp(units, 0.1)

    def _strength(self) -> float:
        """A moment that opposes a reward needs a multiplier of the reward's size."""
        return max(1.0, (self.reward_spread or 0.0) / 2)


class Sharpening(Stateful):
    """Raised until enough samples meet the constraints: first the share of an α = 0.15 advantage, then 1/α."""

    saved = ("level",)

    def __init__(self, goal: float) -> None:
        self.goal, self.level = goal, 0.0

    @property
    def share(self) -> float:
        return min(self.level, 1.0)

    @property
    def alpha(self) -> float:
        return 0.15 / max(self.level, 1.0)

    def update(self, rate: float, step: int, steps: int) -> None:
        if step >= steps / 4:
            # On the scale of failures, so that 90% is as far from 95% as 98% is from 99%.
            error = min(((1 - rate) - 0.8 * (1 - self.goal)) / (1 - self.goal), 2.0)
            self.level = min(max(self.level + min(2 / steps, 0.05) * error * max(self.level, 1.0), 0.0), 3.0)
