"""Decide when the policy has become a better proposal than the one in use."""

import math
from dataclasses import dataclass

from ...state import Stateful, blend, keys


@dataclass(eq=False)
class Handover(Stateful):
    """Follows the policy's lead, KL(p‖q) − KL(p‖π).

    Attributes:
        smoothing: The weight of a new batch in the running lead.
        threshold: The lead, in nats, at which the policy takes over.
    """

    smoothing: float = 0.5
    threshold: float = 1e-3

    saved = keys("lead")

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lead: float | None = None

    def update(self, lead: float) -> bool:
        """Whether to hand over now. A batch in which nothing passed has a lead of NaN."""
        if math.isnan(lead):
            return False
        self.lead = blend(self.lead, lead, self.smoothing)
        if self.lead <= self.threshold:
            return False
        self.reset()
        return True
