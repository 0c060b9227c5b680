"""The estimator for β = 0, whose target is a restricted to each prompt's highest reward."""

import math

import torch
from torch import Tensor

from ..critics.base import Critic, Rollout, Tilted, Trust
from ..ebm.records import Completions, total
from ..ebm.target import Target
from ..maths.groups import group_logsumexp, group_sum
from ..maths.rewards import reaches, unscored
from ..state import keys
from .estimators import Estimator
from .records import Estimate, Signals
from .statistics import Statistics


class BestReward(Estimator):
    """The sum of two advantages. Both compare a prompt's samples, so neither Z nor the highest reward need be known.

    GRPO's own, the standardised reward, moves probability to the best completions, and is indifferent among them.
    `shortfalls` moves it among the group's best, to those that π gives less than their share of a. Each vanishes at
    the target, and neither grows with a completion's length. Its loss is minus the mean reward.

    Attributes:
        coverage: The weight of the second advantage.
        floor: The lowest reward so far. A group that has nothing better is unsolved, and is not pulled back toward a.
    """

    saved = {**Estimator.saved, **keys("floor")}

    def __init__(self, target: Target, coverage: float) -> None:
        super().__init__(token_credit=False)
        self.target, self.coverage = target, coverage
        self.floor = math.inf

    def estimate(self, signals: Signals, stats: Statistics) -> Estimate:
        batch, group, target = signals.batch, signals.batch.group, self.target
        scored, rewards = ~unscored(batch.rewards), target.reward(batch)
        best = signals.score.isfinite() & scored
        # A completion that breaks a constraint ranks below all others.
        ranked = rewards.where(target.passes(batch), rewards.min() - (float(rewards.max() - rewards.min()) or 1.0))
        if not (target.steered or target.constrained):
            best &= ~reaches(-rewards, -self._lowest(batch))
        log_w = total(batch.log_a) + signals.score - total(batch.log_pi)
        own = standardised(ranked, scored, group) + self.coverage * shortfalls(log_w, best, group)
        tokens = torch.where(batch.mask, (signals.ratio * own)[:, None], 0.0)
        mean = float(rewards.mean())
        return Estimate(tokens, 0.0, -mean, mean, math.inf, torch.zeros_like(log_w))

    def update(self, signals: Signals, estimate: Estimate) -> None:
        super().update(signals, estimate)
        self.floor = self._lowest(signals.batch)

    def _lowest(self, batch: Rollout) -> float:
        return min([self.floor, *self.target.reward(batch)[~unscored(batch.rewards)].tolist()])


def standardised(values: Tensor, counted: Tensor, group: Tensor) -> Tensor:
    """Each value less its group's mean, over the group's deviation. It is 0 if not `counted`, or if all are alike."""
    centred = torch.where(counted, values - _mean(values, counted, group), 0.0)
    deviation = _mean(centred**2, counted, group).sqrt()
    return torch.where(deviation > 1e-9 * values.abs().clamp(min=1), centred / deviation, 0.0)


def shortfalls(log_w: Tensor, counted: Tensor, group: Tensor) -> Tensor:
    """w = P/π over its mean among the group's `counted` samples, less 1; and 0 for the others.

    This descends KL(p‖π) among them. With log w in place of w, it lost right answers for good, and at the same pass@1
    kept fewer distinct ones.
    """
    log_w = log_w.where(counted, -math.inf)
    shares = (log_w - group_logsumexp(log_w, group)[group]).exp()
    return torch.where(counted, shares * group_sum(counted.double(), group)[group] - 1, 0.0)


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
