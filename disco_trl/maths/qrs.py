"""Quasi-rejection sampling: accept x ~ q with probability min(1, w/κ), where w = P/q, to get p_κ ∝ min(P, κq)."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq


@dataclass(frozen=True)
class Curve:
    """Estimates for each κ, by name, as `(3, kappas)`: the value and the ends of its 95% bootstrap interval.

    The names are `acceptance_rate`, `tvd`, `tvd_bound` (1 − Z_κ/Z), `kl` (KL(p‖p_κ)) and those of the features.
    """

    log_kappas: np.ndarray
    estimates: dict[str, np.ndarray]


class WeightPool:
    """One prompt's log w, `-inf` where a constraint fails, from which every κ can be judged. Some must be finite."""

    def __init__(self, log_weights: np.ndarray, features: dict[str, np.ndarray] | None = None) -> None:
        order = np.argsort(log_weights)
        order = order[np.isfinite(log_weights[order])]
        self.size, self.log_weights = len(log_weights), log_weights[order]
        self.features = {name: values[order] for name, values in (features or {}).items()}

    @property
    def pass_rate(self) -> float:
        return len(self.log_weights) / self.size

    def kappa_for_acceptance(self, rate: float) -> float:
        """log κ. No κ accepts more than the samples that meet the constraints."""
        if rate >= self.pass_rate:
            return float(self.log_weights[0])

        def excess(log_kappa: float) -> float:
            return np.exp(np.minimum(self.log_weights - log_kappa, 0)).sum() / self.size - rate

        return brentq(excess, self.log_weights[0], self.log_weights[-1] - np.log(rate) + 1)

    def kappa_for_tvd(self, tvd: float, seed: int = 0) -> float:
        """The least log κ on a fine grid whose interval for TVD lies under `tvd`."""
        curve = self.curve(self.grid(128), seed)
        return float(curve.log_kappas[np.argmax(curve.estimates["tvd"][2] <= tvd + 1e-12)])

    def grid(self, points: int) -> np.ndarray:
        """From accepting nearly all that pass, to κ at the largest weight."""
        return np.linspace(np.quantile(self.log_weights, 0.05), self.log_weights[-1], points)

    def curve(self, log_kappas: np.ndarray, seed: int = 0, resamples: int = 400) -> Curve:
        """Running sums over the sorted weights give each κ in logarithmic time."""
        generator, rows = np.random.default_rng(seed), len(self.log_weights)
        estimates = [self._estimate(np.ones((1, rows)), log_kappas)]
        block = max(1, 2_000_000 // rows)
        for start in range(0, resamples, block):
            # Poisson counts: a resample of each row, and of the failures, independently.
            counts = generator.poisson(size=(min(block, resamples - start), rows)).astype(float)
            failures = generator.poisson(self.size - rows, len(counts))
            kept = counts.any(1)
            estimates.append(self._estimate(counts[kept], log_kappas, failures[kept]))
        summaries = {}
        for name, value in estimates[0].items():
            spread = np.concatenate([estimate[name] for estimate in estimates[1:]])
            summaries[name] = np.concatenate([value, np.quantile(spread, [0.025, 0.975], axis=0)])
        return Curve(np.asarray(log_kappas), summaries)

    def _estimate(
        self, counts: np.ndarray, log_kappas: np.ndarray, failures: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        top = self.log_weights[-1]
        # Weights 600 nats under the largest would be 0, and are too small to matter.
        log_w, log_k = np.maximum(self.log_weights - top, -600), np.maximum(np.asarray(log_kappas) - top, -600)
        weights, kappas, cut = np.exp(log_w), np.exp(log_k), np.searchsorted(log_w, log_k)
        size = counts.sum(1, keepdims=True) + (self.size - len(log_w) if failures is None else failures[:, None])

        def below(values: np.ndarray) -> np.ndarray:
            return np.pad(np.cumsum(counts * values, 1), ((0, 0), (1, 0)))

        def above(values: np.ndarray) -> np.ndarray:
            return np.pad(np.cumsum((counts * values)[:, ::-1], 1)[:, ::-1], ((0, 0), (0, 1)))

        def capped(values: np.ndarray) -> np.ndarray:
            return below(weights * values)[:, cut] + kappas * above(values)[:, cut]

        ones = np.ones_like(weights)
        mass, number = above(weights), above(ones)
        z, z_kappa = mass[:, :1], capped(ones)
        # p exceeds p_κ exactly where w > κ·Z/Z_κ.
        beyond = np.searchsorted(weights, kappas * z / z_kappa, side="right")
        tvd = np.take_along_axis(mass, beyond, 1) / z - np.take_along_axis(number, beyond, 1) * kappas / z_kappa
        kl = (above(weights * log_w)[:, cut] - log_k * mass[:, cut]) / z + np.log(z_kappa / z)
        return {
            "acceptance_rate": z_kappa / kappas / size,
            "tvd": tvd.clip(0),
            "tvd_bound": (1 - z_kappa / z).clip(0),
            "kl": kl.clip(0),
            **{name: capped(values) / z_kappa for name, values in self.features.items()},
        }
