"""Shorten steps when the policy's movement is noise, and not progress toward the target."""

import math
from dataclasses import dataclass

from torch import Tensor

from ...state import Stateful, blend, keys


def travel(log_ratio: Tensor, under_policy: Tensor, under_target: Tensor) -> tuple[float, float, float]:
    """What a batch says of KL(π‖a), and of how much of that was wasted.

    With u = log π − log a, the policy has gone E_π[u] from a, and has come E_p[u] = KL(p‖a) − KL(p‖π) nearer to p. The
    waste is their difference. It is also the slope of KL(p‖π) along the way from a through π, and is 0 at π = p.

    Args:
        log_ratio: u, for samples from q that the policy has not learned from, `(samples,)`.
        under_policy: π/q, same shape.
        under_target: p/q, same shape.

    Returns:
        The distance; the waste times the mean of p/q; and that mean. Averaging the last two over batches before
        dividing keeps the bias of self-normalisation small, even if most batches hold no sample that matters to p.
    """
    distance = under_policy @ log_ratio / under_policy.sum().clamp(min=1e-300)
    return float(distance), float((under_target * (distance - log_ratio)).mean()), float(under_target.mean())


@dataclass(eq=False)
class Brake(Stateful):
    """Scales the rate by the share of the policy's distance from a that has brought it nearer to p.

    Adam's steps keep their length however little of the gradient is signal, and their noise adds up in KL(p‖π). The
    share is 1 or more while the policy is on its way, and falls to 0 as noise undoes the whole gain.

    Attributes:
        enabled: Whether the rate obeys it.
        smoothing: The weight of a new batch in the running means.
        floor: The least factor. Only further steps can take the noise out again.
        stake: The gain, in nats, that a run is credited with before it has shown any.
    """

    enabled: bool = True
    smoothing: float = 0.1
    floor: float = 0.1
    stake: float = 0.05

    saved = keys("distance", "waste", "weight", "filled")

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Running means of what `travel` returns, and the share of their weight that batches have filled so far.
        self.distance = self.waste = self.weight = self.filled = 0.0

    @property
    def rate_factor(self) -> float:
        if self.waste <= 0 or not self.weight:
            return 1.0
        distance, waste = self.distance / self.filled, self.waste / self.weight
        return max(1 - waste / max(distance, waste), self.floor)

    def affordable(self, steps: int, step_kl: float) -> float:
        """The factor at which a whole run of pure noise would cost less than has been gained so far.

        `rate_factor` acts only once noise has done its harm. Under a linear decay, `steps` random steps go a third of
        `steps`·`step_kl`, so this stakes two thirds of the gain.
        """
        gain = self.distance / self.filled - self.waste / self.weight if self.weight else 0.0
        return min(math.sqrt(2 * max(gain, self.stake) / steps / step_kl), 1.0)

    def update(self, log_ratio: Tensor, under_policy: Tensor, under_target: Tensor) -> None:
        """See `travel`."""
        distance, waste, weight = travel(log_ratio, under_policy, under_target)
        self.distance = blend(self.distance, distance, self.smoothing)
        self.waste = blend(self.waste, waste, self.smoothing)
        self.weight = blend(self.weight, weight, self.smoothing)
        self.filled = blend(self.filled, 1.0, self.smoothing)
