"""Rejection sampling of a tilt: keep a sample with probability min(1, exp(λ·φ)/κ), with one κ for all prompts."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .dual import Pool

# Beyond this distance from the target, a lower κ is of no use.
FARTHEST = 0.3


class Cap(NamedTuple):
    """What one κ costs and gives, on average over prompts.

    Attributes:
        draws: Per sample kept.
        tvd: The distance of the kept samples from the target.
        shift: The most that a moment moves, in units of its feature's deviation.
    """

    log_kappa: float
    draws: float
    tvd: float
    shift: float


def caps(pool: Pool, lambdas: np.ndarray, drawn: np.ndarray) -> tuple[Cap, ...]:
    """From the pool's largest tilt down, halving κ. `drawn` counts each prompt's samples, those that failed too."""
    pool = pool.merged()
    tilts, (weights, _, moments) = pool.features @ lambdas, pool.tilted(lambdas)
    deviations, found = pool.deviations(lambdas), []
    for log_kappa in np.arange(tilts.max(), tilts.min() - 1e-9, -math.log(2)):
        capped = replace(pool, log_weights=pool.log_weights - (tilts - log_kappa).clip(min=0))
        kept, log_totals, shifted = capped.tilted(lambdas)
        tvd = float(np.abs(kept - weights).sum() / 2 / pool.prompts)
        if tvd > FARTHEST:
            break
        draws = float((drawn * np.exp((log_kappa - log_totals).clip(max=100))).mean())
        shift = float((np.abs((shifted - moments).mean(0)) / deviations).max(initial=0))
        found.append(Cap(float(log_kappa), draws, tvd, shift))
    return tuple(found)
