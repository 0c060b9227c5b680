"""Fit λ for the shares of one label feature. All that matters of a pool is each prompt's mass on each label."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from .caps import FARTHEST, Cap
from .dual import Solution

# Rounds of scaling, and the round whose λ stands in where the shares cannot be met.
_ROUNDS, _EARLY = 4000, 8
_TINY = 1e-150


@dataclass(frozen=True)
class Masses:
    """Tables are `(prompts, labels + 1)`. The last column holds the labels that have no goal.

    Attributes:
        shares: Of each prompt's untilted weight.
        squares: The summed squares of the shares that samples hold. Listed answers have no noise, and add nothing.
        log_totals: The log of each prompt's weight.
    """

    shares: np.ndarray
    squares: np.ndarray
    log_totals: np.ndarray

    @classmethod
    def of(
        cls, label: np.ndarray, log_weights: np.ndarray, prompt: np.ndarray, labels: int, sampled: np.ndarray
    ) -> Masses:
        """Prompts that have no weight are left out."""
        kept = np.isfinite(log_weights)
        seen, prompt = np.unique(prompt[kept], return_inverse=True)
        log_totals = np.full(len(seen), -np.inf)
        np.logaddexp.at(log_totals, prompt, log_weights[kept])
        weights = np.exp(log_weights[kept] - log_totals[prompt]).clip(min=_TINY)
        cell, size = prompt * (labels + 1) + label[kept], len(seen) * (labels + 1)
        shares, squares = (np.bincount(cell, values, size) for values in (weights, weights**2 * sampled[kept]))
        return cls(shares.reshape(len(seen), -1), squares.reshape(len(seen), -1), log_totals)

    def tilted(self, tilts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each prompt's shares under one tilt for each column, and the log of its total."""
        masses = self.shares * np.exp(tilts - tilts.max())
        totals = masses.sum(1)
        return masses / totals[:, None], self.log_totals + tilts.max() + np.log(totals)


def solve_shares(masses: Masses, low: np.ndarray, high: np.ndarray, share: float = 1.0) -> Solution:
    """As `dual.solve`, by iterative scaling, which for one prompt ends in a round: λ is log(wanted / base share)."""
    low, high = np.r_[low.clip(min=0), 0], np.r_[high.clip(max=1), 1]
    table, seen = masses.shares, masses.shares.any(0)
    factors = early = np.ones(len(low))
    reachable, met = not low[~seen].any() and high[seen].sum() >= 1 - 1e-9, False
    for number in range(_ROUNDS if reachable else _EARLY):
        untilted = (1 / (table @ factors)) @ table / len(table)
        earlier, factors = factors, _scaling(untilted, low * seen, high * seen).clip(_TINY, 1 / _TINY)
        early = factors if number < _EARLY else early
        change = np.ptp(np.log(factors / earlier)[seen])
        met = len(table) == 1 or change < 1e-4
        if len(table) == 1 or change < 1e-9:
            break
    met = bool(met and reachable)
    tilts = np.log(factors if met else early)
    tilts[~seen & (low > 0)] = tilts.max()
    return Solution(tilts[:-1], *_errors(masses, tilts, low, high, share), met)


def _scaling(base: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Factors for the nearest shares within the bounds. Those that no bound holds keep their ratios, and get 1."""
    base, free = base.clip(min=_TINY), low < high

    def excess(log_scale: float) -> float:
        return float((base * math.exp(log_scale)).clip(low, high).sum() - 1)

    scale = 1.0
    if free.any() and excess(-350) < 0 < excess(350):
        scale = math.exp(brentq(excess, -350, 350, xtol=1e-12, maxiter=500))
    return np.where(high > 0, (base * scale).clip(low, high) / (base * scale), 1.0)


def _errors(
    masses: Masses, tilts: np.ndarray, low: np.ndarray, high: np.ndarray, share: float
) -> tuple[np.ndarray, float, float]:
    """Those of `dual.solve`, from the diagonals of its matrices."""
    moments, prompts = masses.tilted(tilts)[0], len(masses.shares)
    squares = masses.squares / masses.shares.clip(min=_TINY) ** 2 * moments**2
    variance = (squares * (1 - 2 * moments) + moments**2 * squares.sum(1, keepdims=True)).sum(0) / prompts**2
    mean, curvature = moments.mean(0), (moments * (1 - moments)).mean(0).clip(min=1e-12)
    if share < 1:
        spread = moments.var(0)
        sampled = spread / max(prompts - 1, 1) + (curvature + spread) * 4 / prompts**2
        variance = share * variance + (1 - share) * sampled
    errors = np.sqrt(variance.clip(min=0))
    near = ((low > 0) & (mean - low <= 3 * errors)) | ((high < 1) & (high - mean <= 3 * errors))
    errors = errors * ((np.abs(tilts) > 1e-9) | near)
    moment_error = float((errors / _deviations(mean)).max())
    return (errors / curvature)[:-1], moment_error, math.sqrt((errors**2 / curvature * (1 - mean)).sum()) / 2


def _deviations(shares: np.ndarray) -> np.ndarray:
    return np.sqrt((shares * (1 - shares)).clip(min=1e-12))


def share_caps(masses: Masses, lambdas: np.ndarray, drawn: np.ndarray) -> tuple[Cap, ...]:
    """As `caps.caps`."""
    tilts, found = np.r_[lambdas, 0], []
    moments, present = masses.tilted(tilts)[0], tilts[masses.shares.any(0)]
    for log_kappa in np.arange(present.max(), present.min() - 1e-9, -math.log(2)):
        kept, log_totals = masses.tilted(tilts.clip(max=log_kappa))
        tvd = float(np.abs(kept - moments).sum(1).mean() / 2)
        if tvd > FARTHEST:
            break
        draws = float((drawn * np.exp((log_kappa - log_totals).clip(max=100))).mean())
        shift = float((np.abs((kept - moments).mean(0)) / _deviations(moments.mean(0))).max())
        found.append(Cap(float(log_kappa), draws, tvd, shift))
    return tuple(found)


def distance(shares: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The total variation distance to the nearest shares within the bounds, along the last axis."""
    return np.maximum((low - shares).clip(min=0).sum(-1), (shares - high).clip(min=0).sum(-1))
