"""Importance-sampling estimates, normalised per prompt and averaged over prompts.

Arguments are `(samples,)`. `group` is each sample's prompt and `log_weights` is log P − log q for samples from q,
`-inf` where a constraint fails. Standard errors come from the delta method or, if the prompts are a sample,
from their spread.
"""

import math
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor

from .coverage import depths
from .groups import group_logsumexp, group_mean, group_sum

# Below this many effective samples per prompt, self-normalised estimates are visibly biased.
TRUSTED_ESS = 10.0
Z = 1.96


class Estimate(NamedTuple):
    value: float
    stderr: float


def mean(values: Tensor, cluster: Tensor | None = None) -> Estimate:
    """The plain mean of values that are independent, or whose clusters are."""
    values = values.double()
    deviations = values - values.mean()
    if cluster is not None and len(distinct := cluster.unique()) > 1:
        deviations = group_sum(deviations, cluster)[distinct]
    units = len(deviations)
    variance = float(deviations.square().sum()) * units / (units - 1) if units > 1 else math.nan
    return Estimate(float(values.mean()), math.sqrt(variance) / len(values))


def interval(estimate: Estimate, values: Tensor | None = None) -> tuple[float, float]:
    """A 95% interval. For the mean of binary `values` it is Wilson's, which is not empty at a rate of 0 or 1.

    For other `values` it leans toward their longer tail in the same way, which a rare count needs.
    """
    value, stderr = estimate
    if values is None:
        return value - Z * stderr, value + Z * stderr
    if ((values == 0) | (values == 1)).all():
        shrink = Z**2 / len(values)
        centre, half = value + shrink / 2, math.sqrt(shrink * value * (1 - value) + shrink**2 / 4)
        return round((centre - half) / (1 + shrink), 12), round((centre + half) / (1 + shrink), 12)
    quantile, deviations = float(stdtrit(len(values) - 1, 0.975)), values.double() - value
    lean = quantile**2 * float(deviations.pow(3).mean() / deviations.square().sum().clamp(min=1e-300)) / 2
    half = math.hypot(quantile * stderr, lean)
    return value + lean - half, value + lean + half


def log_partition(log_weights: Tensor, group: Tensor) -> Tensor:
    """log Z per prompt. Unbiased for Z, so biased low for log Z."""
    return group_logsumexp(log_weights, group) - group.bincount().double().log()


def normalised(log_weights: Tensor, group: Tensor) -> Tensor:
    """p/q with each prompt's own estimate of Z: weights that average 1, or are all 0 where nothing passes."""
    log_z = log_partition(log_weights, group)[group]
    return torch.where(log_weights.isneginf(), 0.0, (log_weights - log_z).exp())


def effective_size(log_weights: Tensor, group: Tensor) -> Tensor:
    """Kish's effective sample size per prompt; 0 where nothing passes."""
    squares = group_sum(normalised(log_weights, group) ** 2, group)
    return torch.where(squares > 0, group.bincount() ** 2 / squares, 0.0)


class Weighted:
    """Estimates under p from one pool. Prompts with no passing sample say nothing of p, and are left out."""

    def __init__(self, log_weights: Tensor, group: Tensor, sampled_prompts: bool = False) -> None:
        self.log_weights, self.group, self.sampled_prompts = log_weights, group, sampled_prompts
        self.weights = normalised(log_weights, group)
        self.log_zs = log_partition(log_weights, group)
        self.ess = effective_size(log_weights, group)

    @property
    def trusted(self) -> bool:
        return bool(self.ess.min() > 0 and depths(self.log_weights, self.group).median() >= TRUSTED_ESS)

    def log_z(self) -> Estimate:
        return self._average(self.log_zs, self.weights - 1)

    def moment(self, values: Tensor) -> Estimate:
        """E_p[values]."""
        return self._average(*self._expect(values))

    def kl(self, log_ratio: Tensor) -> Estimate:
        """KL(p‖π), given log P − log π."""
        means, influence = self._expect(log_ratio)
        return self._average(means - self.log_zs, influence - (self.weights - 1))

    def tvd(self, ratio: Tensor) -> Estimate:
        """TVD(p, π), given π/q."""
        excess = (self.weights - ratio).clamp(min=0)
        means = group_mean(excess, self.group)
        slope = group_mean(self.weights * (excess > 0), self.group)
        return self._average(means, excess - means[self.group] - slope[self.group] * (self.weights - 1))

    def _expect(self, values: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.where(self.weights > 0, values.double(), 0.0)
        means = group_mean(self.weights * values, self.group)
        return means, self.weights * (values - means[self.group])

    def _average(self, per_prompt: Tensor, influence: Tensor) -> Estimate:
        seen = self.ess > 0
        if self.sampled_prompts and seen.sum() > 1:
            return mean(per_prompt[seen])
        variance = group_sum(influence**2, self.group) / self.group.bincount() ** 2
        return Estimate(float(per_prompt[seen].mean()), float(variance[seen].sum().sqrt() / seen.sum()))
