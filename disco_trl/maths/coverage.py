"""How well a weighted pool has seen its target. Arguments are as in `importance`, in the order of drawing."""

import math

import torch
from torch import Tensor

from .groups import group_logsumexp, group_sum

# The rank down to which the largest weights show how fast the tail grows.
_TAIL_RANK = 128


def credits(log_weights: Tensor, group: Tensor) -> Tensor:
    """Each weight in units of a heavy one. A prompt's sum is its *depth*: for a lone prompt, Kish's effective size.

    Kish's size is largest for a prompt that has missed its heavy samples, since the others weigh alike. So the heavy
    weight, Σw²/Σw, is learnt from all prompts, relative to each one's typical weight, which a reward may shift.
    """
    finite = log_weights.isfinite()
    if not finite.any():
        return torch.zeros(len(group), dtype=torch.float64)
    sizes = group_sum(finite.double(), group).clamp(min=1)
    typical = (group_sum(log_weights.double().masked_fill(~finite, 0), group) / sizes)[group]
    heavy = (typical + _log_heavy(log_weights - typical)).clamp(max=_log_heavy(log_weights))
    return (log_weights - heavy).clamp(max=20).exp()


def depths(log_weights: Tensor, group: Tensor) -> Tensor:
    """Per prompt, and at most the number of its samples that have weight."""
    return group_sum(credits(log_weights, group), group).minimum(group_sum(log_weights.isfinite().double(), group))


def stopped(log_weights: Tensor, group: Tensor, least: float) -> Tensor:
    """Masks each prompt's first samples, up to the one that brings it to a common depth of at least `least`.

    At a fixed number of samples, a self-normalised mean has a bias of order 1/depth, which no number of prompts
    averages away. Stopped like this, its numerator is unbiased by Wald's identity and its denominator is nearly
    constant, which leaves order 1/depth².
    """
    earned = credits(log_weights, group)
    totals, order = group_sum(earned, group), group.argsort(stable=True)
    before = torch.empty_like(earned)
    before[order] = earned[order].cumsum(0) - earned[order] - (totals.cumsum(0) - totals)[group[order]]
    return before < max(least, float(totals[totals > 0].min())) + 1e-6


def overshoot(log_weights: Tensor, group: Tensor) -> Tensor:
    """For a pool that was `stopped`: the share of p that each sample's kind loses, on average over prompts.

    A sample that weighs x times the common depth ends its prompt's draws, and can hold no more than all of that
    prompt. Over the times at which it may come, it loses about x³/(2 + x²).
    """
    earned = credits(log_weights, group)
    totals = group_sum(earned, group)
    x = earned / totals[totals > 0].median()
    return x**3 / (2 + x**2) / (totals > 0).sum()


def unseen_mass(log_weights: Tensor, group: Tensor) -> float:
    """An allowance for the share of p whose weights exceed all that were drawn.

    It is the share that one more sample would hold, if it outweighed the heaviest by half as many nats as that
    outweighs the 128th. That is next to nothing once bounded weights have met their bound often.
    """
    finite = log_weights.isfinite()
    if not finite.any():
        return 1.0
    log_means = group_logsumexp(log_weights, group) - group.bincount().double().log()
    relative = (log_weights - log_means[group])[finite]
    top = relative.topk(min(_TAIL_RANK, math.ceil(len(relative) / 4))).values
    return float((top[0] + (top[0] - top[-1]) / 2 - relative.logsumexp(0)).sigmoid())


def _log_heavy(log_weights: Tensor) -> float:
    return float((2 * log_weights).logsumexp(0) - log_weights.logsumexp(0))
