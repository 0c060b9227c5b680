"""Sharpen the policy until enough of its samples meet the constraints."""

from dataclasses import dataclass

from ...state import Stateful, keys
from ..records import Clock


@dataclass(eq=False)
class Sharpening(Stateful):
    """An integrator of the failure rate. Up to 1, its `level` is the share of a mode-seeking advantage. Above, it
    divides that advantage's α.

    Attributes:
        goal: The share of samples that should pass. None turns it off.
        start: The share of the run that comes before it.
        aim: It aims for this share of the failures that the goal allows.
        gain: The whole run's gain.
        step_gain: The most for one step.
        bound: The highest level.
    """

    goal: float | None
    start: float = 0.25
    aim: float = 0.8
    gain: float = 2.0
    step_gain: float = 0.05
    bound: float = 3.0

    saved = keys("level")

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.level = 0.0

    def update(self, pass_rate: float, clock: Clock) -> None:
        if not self.goal or clock.step < self.start * clock.steps:
            return
        # On the scale of failures, so that 90% is as far from 95% as 98% is from 99%.
        error = min((1 - pass_rate) / (1 - self.goal) - self.aim, 2.0)
        gain = min(self.gain / clock.steps, self.step_gain) * max(self.level, 1.0)
        self.level = min(max(self.level + gain * error, 0.0), self.bound)
