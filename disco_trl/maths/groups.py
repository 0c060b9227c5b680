"""Reductions over samples that are labelled with a group index in `0 … groups - 1`."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor


def index_of[Key: Hashable](keys: Iterable[Key]) -> tuple[Tensor, list[Key]]:
    """Each key's group index, and the distinct keys in order of first appearance."""
    seen: dict[Key, int] = {}
    return torch.tensor([seen.setdefault(key, len(seen)) for key in keys], dtype=torch.long), list(seen)


def members(group: Tensor) -> tuple[Tensor, ...]:
    """The sample indices of each group."""
    return group.argsort(stable=True).split(group.bincount().tolist())


def group_sum(values: Tensor, group: Tensor) -> Tensor:
    """Sum `(samples, ...)` to `(groups, ...)`."""
    return values.new_zeros(int(group.max()) + 1, *values.shape[1:]).index_add_(0, group, values)


def group_mean(values: Tensor, group: Tensor) -> Tensor:
    return group_sum(values, group) / group.bincount().view(-1, *[1] * (values.dim() - 1))


def group_logsumexp(values: Tensor, group: Tensor) -> Tensor:
    """Log-sum-exp per group, in float64; `-inf` for a group with no finite value."""
    values = values.double()
    top = values.new_zeros(int(group.max()) + 1).scatter_reduce_(0, group, values, "amax", include_self=False)
    top = top.masked_fill(top.isneginf(), 0)
    return group_sum((values - top[group]).exp(), group).log() + top


def leave_one_out(values: Tensor, weights: Tensor, group: Tensor, default: Tensor) -> Tensor:
    """The weighted mean of the other members of each sample's group, or `default` where they have no weight."""
    others = group_sum(weights, group)[group] - weights
    total = group_sum(weights * values, group)[group] - weights * values
    # The subtraction has no digits left when one sample holds nearly all of its group's weight.
    return torch.where(others > 1e-9 * weights, total / others, default)
