"""Fit λ so that p ∝ a·b·exp(λ·φ) has the wanted moments, on a pool of weighted samples."""

from dataclasses import dataclass, replace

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
    def of(cls, features: np.ndarray, log_weights: np.ndarray, prompt: np.ndarray) -> Pool:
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

    def merged(self) -> Pool:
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

    def deviations(self, lambdas: np.ndarray) -> np.ndarray:
        """Each feature's standard deviation under p, over all prompts. A constant feature gets a tiny one."""
        weights, _, moments = self.tilted(lambdas)
        return np.sqrt(weights @ (self.features - moments.mean(0)) ** 2 / self.prompts).clip(min=1e-9 * self.scale)


@dataclass(frozen=True)
class Solution:
    """λ, and what its error means for p.

    Attributes:
        moment_error: The largest standard error of a moment under p, in units of that feature's deviation.
        tvd_error: The typical total variation distance between p and the target that an exact λ would give.
        interior: False when the optimiser missed the moments, or met them only as λ ran off towards infinity.
    """

    lambdas: np.ndarray
    stderr: np.ndarray
    moment_error: float
    tvd_error: float
    interior: bool


def solve(pool: Pool, low: np.ndarray, high: np.ndarray, share: float = 1.0, ridge: float = 0.0) -> Solution:
    """Maximise the concave dual λ⁺·low − λ⁻·high − E_c log Z(c), with λ = λ⁺ − λ⁻ and both parts ≥ 0.

    Args:
        pool: The samples.
        low: Lower bound of each moment, `-inf` for none.
        high: Upper bound of each moment, `inf` for none.
        share: The share of all prompts that the pool holds. Below 1, their choice adds to the errors.
        ridge: A penalty on λ that gives unreachable moments a finite answer.
    """
    if not len(low):
        return Solution(np.zeros(0), np.zeros(0), 0.0, 0.0, True)
    beyond = np.maximum(low - pool.features.max(0), pool.features.min(0) - high) > 1e-5 * pool.scale
    if beyond.any() and not ridge:  # The dual has no maximum, and the optimiser would spend its whole budget on it.
        return replace(solve(pool, low, high, share, ridge=1.0), interior=False)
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
    slack = np.minimum(moments.mean(0) - low, high - moments.mean(0)) / scale
    interior = bool((slack > -1e-5).all() and np.ptp(pool.features @ lambdas) < 12)

    within, between = (pool.features - moments[pool.prompt]) / scale, (moments - moments.mean(0)) / scale
    curvature = (weights[:, None] * within).T @ within / pool.prompts
    # A heavy sample pulls its prompt's mean toward itself, which hides part of its deviation.
    terms = (weights / np.sqrt((1 - weights).clip(min=0.25)))[:, None] * within / pool.prompts
    covariance = terms.T @ terms
    if share < 1:
        # The spread between prompts includes the noise within each. One more prompt, two deviations out, stands for
        # the kinds that were not drawn.
        spread = between.T @ between / pool.prompts
        sampled = spread / max(pool.prompts - 1, 1) + (curvature + spread) * 4 / pool.prompts**2
        covariance = share * covariance + (1 - share) * sampled
    errors = np.sqrt(covariance.diagonal())
    # A bound that holds by less than its noise may in truth bind. The pseudo-inverse lets collinear features share λ.
    binding = (lambdas != 0) | (slack <= 3 * errors)
    inverse = np.linalg.pinv(curvature * binding * binding[:, None], rcond=1e-10, hermitian=True)
    stderr = np.sqrt((inverse @ covariance @ inverse).diagonal().clip(min=0)) / scale
    moment_error = float((errors * binding * scale / pool.deviations(lambdas)).max())
    tvd_error = float(np.sqrt(max(np.trace(inverse @ covariance), 0)) / 2)
    return Solution(lambdas, stderr, moment_error, tvd_error, interior)
