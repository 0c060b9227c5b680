"""The arithmetic of sequential Monte Carlo."""

import math

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from .groups import members
from .importance import effective_size, log_partition


def systematic(chances: Tensor, count: int, uniform: float) -> Tensor:
    """`count` indices at equal steps of the chances. Each comes up as often as expected, to within one."""
    edges = chances.double().cumsum(0)
    return torch.searchsorted(edges, (torch.arange(1, count + 1).double() - uniform) / count * edges[-1])


def resampled(log_weights: Tensor, run: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Resample each run whose effective size is under half of its size. Its total weight stays as it is.

    Returns:
        The particles of those runs, the one that each becomes a copy of, and its new log-weight.
    """
    run = run.unique(return_inverse=True)[1]
    sizes, log_means = effective_size(log_weights, run), log_partition(log_weights, run)
    due = (sizes > 0) & (2 * sizes < run.bincount())
    moved, ancestors = [run[:0]], [run[:0]]
    for own, is_due in zip(members(run), due.tolist(), strict=True):
        if is_due:
            moved.append(own)
            ancestors.append(own[systematic(log_weights[own].softmax(0), len(own), float(uniforms[own[0]]))])
    return torch.cat(moved), torch.cat(ancestors), log_means[run[torch.cat(moved)]]


def log_z_bounds(log_zs: Tensor) -> tuple[float, float]:
    """Bounds on log Z, from independent and equally large runs' estimates.

    A run's log Ẑ is on average under log Z. That of a run which holds one exact sample of p is on average over it, and
    such a run is distributed as an ordinary one weighted by its Ẑ (Zhao et al., 2024). So the bounds are the plain and
    the weighted mean, each moved out by its 95% margin. Runs that found nothing count as a share of failures.
    """
    found = log_zs[log_zs.isfinite()]
    if len(found) < 2:
        return -math.inf, math.inf
    quantile, share = float(stdtrit(len(found) - 1, 0.975)), len(found) / len(log_zs)
    margin = quantile * math.sqrt((float(found.var()) + 1 - share) / len(found))
    return float(found.mean()) + math.log(share) - margin, float(found.softmax(0) @ found) + math.log(share) + margin


def inclusion(log_weights: Tensor, count: int) -> Tensor:
    """Chances min(1, w/κ) that sum to `count`, or 1 for all if there are no more than that."""
    if len(log_weights) <= count:
        return torch.ones_like(log_weights)
    ordered = log_weights.sort().values
    # With the heaviest k certain, κ is the others' total over count − k. The right k gives the least κ.
    log_rests = ordered.logcumsumexp(0).flip(0)[:count]
    log_kappa = (log_rests - torch.from_numpy(np.log(count - np.arange(count)))).min()
    return (log_weights - log_kappa).clamp(max=0).exp()
