"""f-divergences between the policy π and the target p, each given by h(w) with w = p/π.

E_π[h(w)·∇log π] is the divergence's direction of steepest descent, up to a positive scale.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .groups import leave_one_out

type PseudoReward = Callable[[Tensor], Tensor]
type Divergence = str | float | PseudoReward

# Keeps w² finite in float32. Weights normalised on a batch are far smaller.
_LARGEST_LOG_WEIGHT = 40.0


def _power(alpha: float) -> PseudoReward:
    return lambda log_w: (alpha * log_w.clamp(max=_LARGEST_LOG_WEIGHT / alpha)).exp() / alpha


_NAMED: dict[str, PseudoReward] = {
    "kl": _power(1.0),
    "reverse_kl": lambda log_w: log_w,
    "js": torch.nn.functional.softplus,
    "tv": lambda log_w: (log_w > 0).to(log_w.dtype),
    "chi2": _power(2.0),
}


def pseudo_reward(divergence: Divergence) -> PseudoReward:
    """h as a function of log w, which is `-inf` where a constraint fails."""
    if callable(divergence):
        return divergence
    if divergence in _NAMED:
        return _NAMED[divergence]
    try:
        if 0 < float(divergence) < 1:
            return _power(float(divergence))
    except TypeError, ValueError:
        pass
    raise ValueError(
        f"divergence={divergence!r} is unknown. Use one of {', '.join(map(repr, _NAMED))}, "
        "a number α strictly between 0 and 1, or a function from log w to h(w)."
    )


def advantages(rewards: Tensor, ratio: Tensor, group: Tensor, running: float = 0.0) -> Tensor:
    """(π/q)·(h − baseline), with a baseline that never depends on its own sample, so it adds no bias.

    Args:
        rewards: h(w) for samples from q, `(samples,)`.
        ratio: π/q, same shape.
        group: Each sample's prompt. The baseline is the mean over the prompt's other samples, or for a lone sample
            over the rest of the batch.
        running: The baseline of a batch of one.
    """
    batch = leave_one_out(rewards, ratio, torch.zeros_like(group), rewards.new_tensor(running))
    return ratio * (rewards - leave_one_out(rewards, ratio, group, batch))
