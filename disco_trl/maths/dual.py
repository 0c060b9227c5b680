"""Fit λ so that p ∝ a·b·exp(λ·φ) has the wanted moments, on a pool of weighted samples."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize

from .groups import group_logsumexp


@dataclass(frozen=True)
class Pool:
    """Samples with b = 1, sorted by prompt.

    Attributes:
        features: φ, `(samples, features)`.
        log_weights: log a + r/β − log q, `(samples,)`.
        prompt: Indices `0 … prompts - 1`, ascending, each present.
    """

    features: np.ndarray
    log_weights: np.ndarray
    prompt: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, log_weights: np.ndarray, prompt: np.ndarray) -> "Pool":
        """Drop the samples that have no weight, and sort the rest."""
        kept = np.flatnonzero(np.isfinite(log_weights))
        kept = kept[np.argsort(prompt[kept], kind="stable")]
        return cls(features[kept], log_weights[kept], np.unique(prompt[kept], return_inverse=True)[1])

    @property
    def prompts(self) -> int:
        return int(self.prompt[-1]) + 1

    @property
    def scale(self) -> np.ndarray:
        """Each feature's range, or 1 if it is constant. A rare binary feature's deviation would be too small a unit."""
        spread = np.ptp(self.features, axis=0)
        return np.where(spread > 0, spread, 1.0)

    def merged(self) -> "Pool":
        """One row for each distinct (prompt, φ). With binary features that leaves a handful."""
        order = np.lexsort((*self.features.T, self.prompt))
        rows = np.column_stack([self.prompt, self.features])[order]
        first = np.r_[True, (rows[1:] != rows[:-1]).any(1)]
        log_weights = group_logsumexp(torch.from_numpy(self.log_weights[order]), torch.from_numpy(first.cumsum() - 1))
        return Pool(rows[first, 1:], log_weights.numpy(), self.prompt[order][first])

    def tilted(self, lambdas: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Weights that sum to 1 per prompt, the log of each prompt's total, and each prompt's moments."""
        starts = np.searchsorted(self.prompt, np.arange(self.prompts))
        logits = self.log_weights + self.features @ lambdas
        top = np.maximum.reduceat(logits, starts)
        weights = np.exp(logits - top[self.prompt])
        totals = np.add.reduceat(weights, starts)
        weights /= totals[self.prompt]
        return weights, top + np.log(totals), np.add.reduceat(weights[:, None] * self.features, starts)


@dataclass(frozen=True)
class Solution:
    lambdas: np.ndarray
    stderr: np.ndarray
    ess: float
    # False when the optimiser missed the moments, or met them only as λ ran off towards infinity.
    interior: bool


def solve(
    pool: Pool, low: np.ndarray, high: np.ndarray, *, sampled_prompts: bool = False, ridge: float = 0.0
) -> Solution:
    """Maximise the concave dual λ⁺·low − λ⁻·high − E_c log Z(c), with λ = λ⁺ − λ⁻ and both parts ≥ 0.

    Args:
        pool: The samples.
        low: Lower bound of each moment, `-inf` for none.
        high: Upper bound of each moment, `inf` for none.
        sampled_prompts: The pool's prompts are a sample of a larger set, which adds to the standard errors.
        ridge: A penalty on λ that gives unreachable moments a finite answer.
    """
    centre, scale, merged = pool.features.mean(0), pool.scale, pool.merged()
    standard = Pool((merged.features - centre) / scale, merged.log_weights, merged.prompt)
    sides = np.r_[(low - centre) / scale, -(high - centre) / scale]
    bounds = [(0, None if np.isfinite(side) else 0) for side in sides]
    sides = np.where(np.isfinite(sides), sides, 0)
    offset = standard.tilted(np.zeros(len(low)))[1].mean()

    def negated(parts: np.ndarray) -> tuple[float, np.ndarray]:
        lambdas = np.subtract(*np.split(parts, 2))
        _, log_z, moments = standard.tilted(lambdas)
        slope = moments.mean(0) + ridge * lambdas
        value = log_z.mean() - offset + ridge * lambdas @ lambdas / 2 - parts @ sides
        return value, np.r_[slope, -slope] - sides

    options = {"gtol": 1e-8, "ftol": 1e-15, "maxiter": 500}
    parts = minimize(negated, np.zeros(len(sides)), jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    lambdas = np.subtract(*np.split(parts, 2)) / scale

    weights, _, moments = pool.tilted(lambdas)
    missed = np.maximum(low - moments.mean(0), moments.mean(0) - high) / scale
    interior = bool((missed < 1e-5).all() and np.ptp(pool.features @ lambdas) < 12)
    ess = float((1 / np.bincount(pool.prompt, weights**2)).sum())
    return Solution(lambdas, _stderr(pool, lambdas, (lambdas != 0) | (low == high), sampled_prompts), ess, interior)


def _stderr(pool: Pool, lambdas: np.ndarray, binding: np.ndarray, sampled_prompts: bool) -> np.ndarray:
    """The sandwich estimate. The pseudo-inverse lets collinear features share their λ."""
    weights, _, moments = pool.tilted(lambdas)
    deviations = (pool.features - moments[pool.prompt]) / pool.scale * binding
    terms = weights[:, None] * deviations / pool.prompts
    inverse = np.linalg.pinv(terms.T @ deviations, rcond=1e-10, hermitian=True)
    if sampled_prompts and pool.prompts > 1:
        # The spread between prompts already includes the noise within each.
        terms = (moments - moments.mean(0)) / pool.scale * binding / np.sqrt(pool.prompts * (pool.prompts - 1))
    return np.linalg.norm(terms @ inverse, axis=0) / pool.scale
