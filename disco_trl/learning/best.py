"""The estimator for β = 0, whose target is a restricted to each prompt's highest reward."""

import math

import torch
from torch import Tensor

from ..critics.base import Critic, Rollout, Tilted, Trust
from ..ebm.records import Completions, total
from ..ebm.target import Target
from ..maths.groups import group_sum
from ..maths.rewards import reaches, unscored
from ..state import keys
from .estimators import Estimator
from .records import Estimate, Signals
from .statistics import Statistics


class BestReward(Estimator):
    """Two advantages, both relative to a prompt's other samples, so that it needs neither Z nor the highest reward."""

    saved = {**Estimator.saved, **keys("floor")}

    def __init__(self, target: Target, coverage: float) -> None:
        super().__init__(token_credit=False)
        self.target, self.coverage = target, coverage
        self.floor = math.inf

    def estimate(self, signals: Signals, stats: Statistics) -> Estimate:
        batch, group = signals.batch, signals.batch.group
        target = self.target
        scored, rewards = ~unscored(batch.rewards), target.reward(batch)
        best = signals.score.isfinite() & scored
        ranked = rewards.where(target.passes(batch), rewards.min() - (float(rewards.max() - rewards.min()) or 1.0))
        if not (target.steered or target.constrained):
            best &= ~reaches(-rewards, -min(self.floor, float(rewards.min())))
        log_w = total(batch.log_a) + signals.score - total(batch.log_pi)
        own = standardised(ranked, scored, group) + self.coverage * shortfalls(log_w, best, group)
        tokens = torch.where(batch.mask, (signals.ratio * own)[:, None], 0.0)
        mean = float(rewards.mean())
        return Estimate(tokens, 0.0, -mean, mean, math.inf, torch.zeros_like(log_w))

    def update(self, signals: Signals, estimate: Estimate) -> None:
        super().update(signals, estimate)
        self.floor = min(self.floor, float(self.target.reward(signals.batch).min()))


def standardised(values: Tensor, counted: Tensor, group: Tensor) -> Tensor:
    """Each value less its group's mean, over the group's deviation. It is 0 if not `counted`, or if all are alike."""
    centred = _centred(values, counted, group)
    deviation = _mean(centred**2, counted, group).sqrt()
    return torch.where(deviation > 1e-9 * values.abs().clamp(min=1), centred / deviation, 0.0)


def shortfalls(log_w: Tensor, counted: Tensor, group: Tensor) -> Tensor:
    centred = _centred(log_w, counted, group)
    return centred / _mean(centred**2, counted, group).sqrt().clamp(min=1)


def _centred(values: Tensor, counted: Tensor, group: Tensor) -> Tensor:
    return torch.where(counted, values - _mean(values, counted, group), 0.0)


def _mean(values: Tensor, counted: Tensor, group: Tensor) -> Tensor:
    """For each sample, the mean of its group's `counted` values."""
    return (group_sum(values.where(counted, 0.0), group) / group_sum(counted.double(), group).clamp(min=1))[group]


class NoCritic(Critic):
    """For an estimator that asks none."""

    name = "no_critic"
    trust = Trust(False, 0.0, 0.0)

    def values(self, batch: Completions, states: Tensor) -> Tensor:
        return torch.zeros(batch.ids.shape, dtype=torch.float64)

    def update(self, batch: Rollout, tilted: Tilted, remaining: float) -> None:
        pass
