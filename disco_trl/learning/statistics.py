"""What one batch says about the policy. It is measured once, and every controller reads it from here."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from ..critics.base import Rollout
from ..ebm.records import Scored, total
from ..ebm.target import Target
from ..maths.groups import group_mean, group_sum, index_of
from ..maths.importance import Weighted


@dataclass(frozen=True)
class GroupMeans:
    """Weighted means by group. A group with no weight has a size and means of NaN.

    Attributes:
        weights: The summed weights, `(groups,)`.
        sizes: Effective sample sizes, `(groups,)`.
        means: `(groups, steered)`.
    """

    weights: Tensor
    sizes: Tensor
    means: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor, group: Tensor) -> GroupMeans:
        sums = group_sum(weights, group)
        means = group_sum(weights[:, None] * values, group) / sums[:, None]
        return cls(sums, sums**2 / group_sum(weights**2, group), means)


@dataclass(frozen=True)
class Moments:
    """The steered features under the policy, beside their goals.

    Attributes:
        groups: The names of the batch's groups.
        fitted_groups: How many groups the target has, in this batch or not.
        overall: Over all samples.
        passing: Over the samples that meet the constraints.
        low: Each feature's goal or lower bound, `(steered,)`.
        high: Likewise.
        binary: Whether each feature was always 0 or 1.
        deviation: Each feature's root mean square distance from the nearest mean that its goal allows. Unlike the
            standard deviation, it does not vanish while the feature is still rare.
    """

    groups: list[str]
    fitted_groups: int
    overall: GroupMeans
    passing: GroupMeans
    low: Tensor
    high: Tensor
    binary: Tensor
    deviation: Tensor


@dataclass(frozen=True)
class Statistics:
    """Samples from another proposal than the policy are weighted by π/q.

    Attributes:
        samples: The batch's size.
        length: Tokens per completion.
        pass_rate: The share of the policy's samples that meet the constraints.
        constrained: Whether the target forbids anything.
        moments: See `Moments`.
        reward_spread: See `reward_spread`.
        distance: E_π[log π − log a − λ·φ − r/β] + log Z: KL(π‖p), with the constraints left out so that it is finite.
            Unlike estimates under p from the policy's own samples, it does not saturate when the policy collapses.
            Without a fit, log Z is left out too.
        under_p: The batch, weighted by p/q.
        lead: KL(p‖q) − KL(p‖π) = E_p[log π − log q], which needs no Z. NaN if no sample passed.
    """

    samples: int
    length: float
    pass_rate: float
    constrained: bool
    moments: Moments
    reward_spread: float
    distance: float
    under_p: Weighted
    lead: float

    @property
    def spare_samples(self) -> float:
        """The effective samples under p beyond each prompt's first, which it has whatever the weights."""
        return float((self.under_p.ess - 1).clamp(min=0).sum())


def measure(batch: Rollout, target: Target) -> Statistics:
    log_pi, log_q, log_a = total(batch.log_pi), total(batch.log_q), total(batch.log_a)
    # π/q, scaled to average 1. The samples of a proposal cannot show the mass that π has moved away from them.
    log_ratio = (log_pi - log_q).log_softmax(0) + math.log(len(batch))
    ratio, passes = log_ratio.exp(), target.passes(batch)
    under_p = Weighted(target.log_weights(batch), batch.group)
    toward_p = under_p.weights / under_p.weights.sum()

    values = target.values(batch, target.steered)
    score = target.scaled_reward(batch) + (target.coefficients(batch) * values).sum(1)
    log_z = fmean([fit.log_z[0] for fit in target.report.groups.values()] or [0.0])
    distance = float((ratio * (log_q + log_ratio - log_a - score)).mean()) + log_z
    if not torch.equal(log_pi, log_q):
        # But they do show how much of p it has lost. This is KL(p‖π) − KL(p‖a), where that is positive.
        distance += float((toward_p @ (log_a - log_pi)).nan_to_num().clamp(min=0))

    return Statistics(
        samples=len(batch),
        length=float(batch.lengths.double().mean()),
        pass_rate=float((ratio * passes).mean()),
        constrained=target.constrained,
        moments=_moments(batch, target, ratio, passes),
        reward_spread=reward_spread(batch, target),
        distance=distance,
        under_p=under_p,
        lead=float(toward_p @ (log_pi - log_q)),
    )


def reward_spread(batch: Scored, target: Target) -> float:
    """The standard deviation of r/β within prompts, or 0 if none repeats. Differences between prompts cancel in Z."""
    rewards, group = target.scaled_reward(batch), batch.group
    means = group_mean(rewards, group)
    return math.sqrt(float((rewards - means[group]).square().sum()) / max(len(batch) - len(means), 1))


def _moments(batch: Scored, target: Target, ratio: Tensor, passes: Tensor) -> Moments:
    values, (low, high) = target.values(batch, target.steered), torch.from_numpy(target.bounds)
    index, groups = index_of(map(target.group_of, batch.prompts))
    return Moments(
        groups=groups,
        fitted_groups=len(target.report.groups),
        overall=GroupMeans.of(values, ratio, index),
        passing=GroupMeans.of(values, ratio * passes, index),
        low=low,
        high=high,
        binary=((values == 0) | (values == 1)).all(0),
        deviation=(values - values.mean(0).clamp(low, high)).square().mean(0).sqrt(),
    )
