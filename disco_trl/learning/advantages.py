"""Per-token advantages, and the loss, as pure functions. Tensors are `(samples, tokens)` unless they say otherwise."""

import math

from torch import Tensor
from torch.nn.functional import softplus

from ..critics.base import Rollout
from ..critics.survey import TwistValues
from ..maths.credit import log_returns, log_surprises
from ..maths.divergences import PseudoReward, advantages

# How far a return trusts the sample over the critic.
GAMMA = 0.8


def from_values(batch: Rollout, values: Tensor, score: Tensor, ratio: Tensor, h: PseudoReward) -> Tensor:
    """h(G_t / e^V_t), centred at each position. `score` and `ratio`, which is π/q, are `(samples,)`."""
    returns = log_returns(batch.log_a - batch.log_pi, values, score, batch.lengths, GAMMA)
    rewards = h((returns - values).clamp(max=math.log(100)).masked_fill(~batch.mask, 0))
    return _centred(rewards, ratio[:, None] * batch.mask, h(values.new_zeros(1)))


def from_twist(batch: Rollout, twist: TwistValues, score: Tensor) -> Tensor:
    """What goes with the soft targets. Any prefix will do for those, so only the token's own π/q weighs in."""
    return _centred(unforeseen(batch, twist, score, GAMMA), (batch.log_pi - batch.log_q).exp() * batch.mask, 0.0)


def unforeseen(batch: Rollout, twist: TwistValues, score: Tensor, gamma: float) -> Tensor:
    """What p̂ leaves of JS's reward for each token: h(ŵ·U) − h(ŵ), with ŵ = p̂/π and U a Retrace ratio.

    The soft targets, at half weight, supply the rest, with no noise from the draw. They descend KL(p̂‖π), whose gradient
    is twice JS's near ŵ = 1, so an error in p̂ cancels to first order. KL's own reward here was noisier.
    """
    log_twisted = batch.log_a + twist.drawn - twist.before
    traces = gamma * (log_twisted - batch.log_q).clamp(-20, 0).exp()
    log_w, log_u = log_twisted - batch.log_pi, log_surprises(twist.before, twist.drawn, traces, score, batch.lengths)
    return (softplus(log_w + log_u) - softplus(log_w)).masked_fill(~batch.mask, 0)


def from_residuals(residuals: Tensor, ratio: Tensor, group: Tensor) -> Tensor:
    """From returns less their baselines. What the baseline missed of a prompt shows in the prompt's other samples."""
    return advantages(residuals[:, 0], ratio, group)[:, None] + ratio[:, None] * (residuals - residuals[:, :1])


def jensen_shannon(log_w: Tensor, ratio: Tensor) -> float:
    """JS(p, π) in nats, from 0 to log 2, given log p/π and π/q, both `(samples,)`.

    In this form no sample counts for more than its log w, so a rare target's few heavy samples add little noise. The
    weights are scaled to average 1 over the batch and one more sample with w = 1, which removes most of Z's error.
    """
    shares = ratio / ratio.sum().clamp(min=1e-300)
    log_sum = (shares.log() + log_w).logsumexp(0) + math.log(len(ratio))
    log_w = (log_w - softplus(log_sum) + math.log(len(ratio) + 1)).clamp(-700, 700)
    return math.log(2) - float(shares @ (softplus(log_w) + log_w.exp() * softplus(-log_w))) / 2


def _centred(rewards: Tensor, ratio: Tensor, usual: Tensor | float) -> Tensor:
    """Rewards less those of the other samples at that position, among which `usual` counts as one."""
    return ratio * (rewards - ((ratio * rewards).sum(0) - ratio * rewards + usual) / (ratio.sum(0) - ratio + 1))
