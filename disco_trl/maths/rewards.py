"""Rewards that may be missing, and the best of them. A missing reward is NaN, and `group` is each sample's prompt."""

import math

import torch
from torch import Tensor

from .groups import group_sum


def unscored(rewards: Tensor) -> Tensor:
    """The samples that no function scored, from `(samples, functions)`."""
    return rewards.isnan().all(1) & bool(rewards.shape[1])


def summed(rewards: Tensor, weights: Tensor, group: Tensor) -> Tensor:
    """The weighted sum of each sample's rewards. An unscored one gets its prompt's mean, to be neutral."""
    sums, scored = rewards.nan_to_num() @ weights, ~unscored(rewards)
    if scored.all():
        return sums
    means = group_sum(sums, group) / group_sum(scored.double(), group).clamp(min=1)
    return torch.where(scored, sums, means[group])


def reaches(values: Tensor, level: Tensor | float) -> Tensor:
    """Whether each value is at least `level`, allowing for the rounding of a sum."""
    return values + 1e-9 * values.abs().clamp(1, 1e300) >= level


def are_best(values: Tensor, group: Tensor) -> Tensor:
    """Whether each value is finite, and as high as any other of its prompt."""
    top = torch.full_like(values[:1], -math.inf).repeat(int(group.max()) + 1 if len(group) else 0)
    return values.isfinite() & reaches(values, top.scatter_reduce_(0, group, values, "amax")[group])
