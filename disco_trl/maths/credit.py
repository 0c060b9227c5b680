"""Token credit: each token's share of the importance weight, given a critic v_t ≈ log E_a[b·e^score | x_<t]."""

import math

import torch
from torch import Tensor


def log_returns(log_ratios: Tensor, values: Tensor, scores: Tensor, lengths: Tensor, gamma: float) -> Tensor:
    """log G_t, where G_t = ρ_t·((1 − γ)·exp(v_{t+1}) + γ·G_{t+1}) and G_last = ρ_last·b·e^score.

    The mixture is in probability space, where a violated constraint is 0. With an exact critic, E[G_t | x_<t] is
    exp(v_t) under the distribution in ρ's denominator, and when that distribution is p, G_t equals it.

    Args:
        log_ratios: log ρ_t = log a − log π per token, `(samples, tokens)`, 0 past each length.
        values: v_t, the value before token t, same shape.
        scores: log b + score, `(samples,)`.
        lengths: Tokens per sample, at least 1.
        gamma: In (0, 1). Near 1, the return trusts the sample; near 0, the critic.

    Returns:
        Float64, `(samples, tokens)`; `-inf` past each length.
    """
    position, last = torch.arange(values.shape[1]), lengths[:, None] - 1
    payout = torch.where(position < last, values.double().roll(-1, 1) + math.log(1 - gamma), scores[:, None])
    payout = payout.masked_fill(position > last, -math.inf)
    # Unrolled, G_t sums each later payout times the product of ρ·γ up to it, less one factor γ.
    steps = log_ratios.double() + math.log(gamma)
    products = steps.cumsum(1)
    return (products + payout).flip(1).logcumsumexp(1).flip(1) - (products - steps) - math.log(gamma)
