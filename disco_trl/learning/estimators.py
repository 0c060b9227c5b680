"""Estimate the gradient of a divergence between the policy and the target."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from ..critics.base import Rollout, Trust
from ..critics.regressor import to_go
from ..ebm.records import total
from ..maths.divergences import Divergence, advantages, pseudo_reward
from ..state import Stateful, blend, keys
from .advantages import from_residuals, from_twist, from_values, jensen_shannon
from .partition import Partition
from .records import Estimate, Samples, Signals, Update
from .statistics import Statistics

# The weight of a new batch in the running baseline and scale.
_SMOOTHING = 0.1
# The α of the mode-seeking advantage that sharpening mixes in.
_SHARP_ALPHA = 0.15


class Estimator(Stateful, ABC):
    """`estimate` and `weighted` are pure. Only `update` and `reset` change anything.

    Attributes:
        token_credit: Whether the critic has a say in the advantages.
        baseline: The running mean of h(w), for a batch of one.
        power: The advantages' running mean square.
        converged: A loss that needs no more training. `-inf` if its minimum is unknown.
    """

    saved = keys("token_credit", "baseline", "power")
    converged = -math.inf

    def __init__(self, token_credit: bool) -> None:
        self.token_credit = token_credit
        self.baseline: float | None = None
        self.power: float | None = None

    @abstractmethod
    def estimate(self, signals: Signals, stats: Statistics) -> Estimate: ...

    def twist_share(self, trust: Trust, sharpness: float) -> float:
        """The share of an update that the twist leads."""
        return 0.0

    def needs_critic(self, batch: Rollout) -> bool:
        return self.token_credit

    def figures(self, signals: Signals, estimate: Estimate) -> dict[str, float]:
        """For the logs."""
        return {}

    def weighted(self, samples: Samples, estimate: Estimate) -> Update:
        """This process's samples, with weights of about unit size.

        The scale moves slowly, since dividing each batch by its own would favour those with no heavy sample.
        """
        own, scale = samples.own, math.sqrt(self._power(samples.batch, estimate) or 1.0)
        mine = estimate.advantages[samples.first : samples.first + len(own), : own.ids.shape[1]]
        soft_targets = own.soft_targets * (estimate.twist_share / 2 / scale)
        return replace(own, advantages=(mine / scale).float(), soft_targets=soft_targets)

    def update(self, signals: Signals, estimate: Estimate) -> None:
        self.baseline = blend(self.baseline, estimate.mean_reward, _SMOOTHING)
        self.power = self._power(signals.batch, estimate)

    def reset(self) -> None:
        self.power = None

    def _power(self, batch: Rollout, estimate: Estimate) -> float | None:
        power = float(estimate.advantages[batch.mask].square().mean())
        return blend(self.power, power, _SMOOTHING) if power else self.power


class FDivergence(Estimator):
    """E_q[(π/q)·(h(w) − baseline)·∇log π] with w = p/π, for any divergence that needs Z. Its loss is JS(p, π).

    Each source of advantages takes its share from those before it: the sequence's own, the critic's V, its twist, and
    a sharper divergence. The last replaces the twist: sharpening p̂ itself lost hold of the moments.
    """

    saved = {**Estimator.saved, **keys("partition")}
    converged = 0.0025  # About a KL of 0.01.

    def __init__(self, divergence: Divergence, token_credit: bool) -> None:
        super().__init__(token_credit)
        self.h = pseudo_reward(divergence)
        self.partition = Partition()

    def twist_share(self, trust: Trust, sharpness: float) -> float:
        return trust.twist * (1 - min(sharpness, 1.0)) if self.token_credit else 0.0

    def needs_critic(self, batch: Rollout) -> bool:
        """Without token credit, its only use is to guess Z for a window that the prompt's own samples do not fill."""
        return self.token_credit or bool(batch.group.bincount().min() < self.partition.window)

    def figures(self, signals: Signals, estimate: Estimate) -> dict[str, float]:
        return {"token_credit": signals.trust.values, "guide": estimate.twist_share} if self.token_credit else {}

    def estimate(self, signals: Signals, stats: Statistics) -> Estimate:
        batch, score, trust, ratio = signals.batch, signals.score, signals.trust, signals.ratio
        log_z = self.partition.log_z(*_for_partition(signals))[batch.group]
        log_w = torch.where(score.isfinite(), total(batch.log_a) + score - total(batch.log_pi) - log_z, -math.inf)
        rewards, twist_share = self.h(log_w), self.twist_share(trust, signals.sharpness)

        tokens = advantages(rewards, ratio, batch.group, self.baseline or 0.0)[:, None]
        # With no success in the batch, V's only pull would be back toward a, and it would undo the last success.
        if self.token_credit and trust.ready and score.isfinite().any():
            tokens = _mixed(tokens, from_values(batch, signals.values, score, ratio, self.h), trust.values)
        if twist_share:
            tokens = _mixed(tokens, from_twist(batch, signals.twist, score), trust.twist)
        if signals.sharpness:
            alpha = _SHARP_ALPHA / max(signals.sharpness, 1.0)
            sharp = advantages(pseudo_reward(alpha)(log_w), ratio, batch.group, 1 / alpha)
            tokens = _mixed(tokens, sharp[:, None], min(signals.sharpness, 1.0))

        gains = ratio * (rewards - self.h(log_w.new_full((1,), -math.inf))).nan_to_num(posinf=1)
        return Estimate(
            advantages=_checked(tokens, batch),
            twist_share=twist_share,
            loss=jensen_shannon(log_w, ratio),
            mean_reward=float((ratio * rewards).mean()),
            informative=float(gains.sum() ** 2 / gains.square().sum()) if gains.any() else 0.0,
            weights=(log_w + total(batch.log_pi) - total(batch.log_q)).exp(),
        )

    def update(self, signals: Signals, estimate: Estimate) -> None:
        super().update(signals, estimate)
        self.partition.update(*_for_partition(signals))

    def reset(self) -> None:
        super().reset()
        self.partition.reset()


class ReverseKL(Estimator):
    """RLHF's gradient. Z only shifts h = log w, which the baseline absorbs. Its loss is `Statistics.distance`."""

    def estimate(self, signals: Signals, stats: Statistics) -> Estimate:
        batch, ratio = signals.batch, signals.ratio
        log_w = total(batch.log_a) + signals.score - total(batch.log_pi)
        mean = float(log_w.mean())
        if self.token_credit and signals.trust.ready:
            tokens = from_residuals(
                to_go(batch.log_a - batch.log_pi, signals.score) - signals.values, ratio, batch.group
            )
        else:
            tokens = advantages(log_w, ratio, batch.group, mean if self.baseline is None else self.baseline)[:, None]
        return Estimate(_checked(tokens, batch), 0.0, stats.distance, mean, math.inf, torch.zeros_like(log_w))


def _for_partition(signals: Signals) -> tuple[list[str], Tensor, Tensor, Tensor]:
    batch = signals.batch
    prompts = list(dict.fromkeys(prompt.key for prompt in batch.prompts))
    guess = torch.full((len(prompts),), -math.inf, dtype=torch.float64)
    if signals.trust.ready:
        guess.scatter_(0, batch.group, signals.values[:, 0])
    return prompts, total(batch.log_a) + signals.score - total(batch.log_q), batch.group, guess


def _mixed(tokens: Tensor, others: Tensor, share: float) -> Tensor:
    return (1 - share) * tokens + share * others


def _checked(tokens: Tensor, batch: Rollout) -> Tensor:
    tokens = torch.where(batch.mask, tokens, 0.0)
    if not tokens.isfinite().all():
        raise FloatingPointError("The divergence gave non-finite advantages. h must be finite at log w = -inf.")
    return tokens
