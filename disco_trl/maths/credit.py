"""Token credit: each token's share of the importance weight, given a critic v_t ≈ log E_a[b·e^score | x_<t]."""

import math

import torch
from torch import Tensor


def log_returns(log_ratios: Tensor, values: Tensor, scores: Tensor, lengths: Tensor, gamma: float | Tensor) -> Tensor:
    """log G_t, where G_t = ρ_t·((1 − γ)·exp(v_{t+1}) + γ·G_{t+1}) and G_last = ρ_last·b·e^score.

    The mixture is in probability space, where a violated constraint is 0. With an exact critic, E[G_t | x_<t] is
    exp(v_t) under the distribution in ρ's denominator, and when that distribution is p, G_t equals it.

    Args:
        log_ratios: log ρ_t = log a − log π per token, `(samples, tokens)`, 0 past each length.
        values: v_t, the value before token t, same shape.
        scores: log b + score, `(samples,)`.
        lengths: Tokens per sample, at least 1.
        gamma: In (0, 1). Near 1, the return trusts the sample; near 0, the critic. It may differ by token.

    Returns:
        Float64, `(samples, tokens)`; `-inf` past each length.
    """
    gamma = torch.as_tensor(gamma, dtype=torch.float64)
    position, last = torch.arange(values.shape[1]), lengths[:, None] - 1
    payout = torch.where(position < last, values.double().roll(-1, 1) + (1 - gamma).log(), scores[:, None])
    payout = payout.masked_fill(position > last, -math.inf)
    # Unrolled, G_t sums each later payout times the product of ρ·γ up to it, less one factor γ.
    steps = log_ratios.double() + gamma.log()
    products = steps.cumsum(1)
    return (products - gamma.log() + payout).flip(1).logcumsumexp(1).flip(1) - (products - steps)


def log_surprises(values: Tensor, drawn: Tensor, traces: Tensor, scores: Tensor, lengths: Tensor) -> Tensor:
    """log U_t, where e^Q_t·U_t is the Retrace estimate of what token t was worth. With an exact Q, every U_t is 1.

    U_t = exp(V_{t+1} − Q_t)·(1 + c_{t+1}·(U_{t+1} − 1)), and U_last = b·e^score/e^Q_last.

    Args:
        values: V_t = log Σ a·e^Q over all tokens, before token t, `(samples, tokens)`.
        drawn: Q_t, of the token that was drawn.
        traces: c_t in (0, 1): how much of token t's own surprise passes to the token before it.
        scores: log b + score, `(samples,)`.
        lengths: Tokens per sample, at least 1.
    """
    following = values.roll(-1, 1).masked_fill(torch.arange(values.shape[1]) >= lengths[:, None] - 1, 0)
    return log_returns(following - drawn, torch.zeros_like(values), scores, lengths, traces.roll(-1, 1))
