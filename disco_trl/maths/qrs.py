"""Quasi-rejection sampling: accept x ~ q with probability min(1, w/κ), where w = P/q, to get p_κ ∝ min(P, κq)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import brentq

# Estimates from each row's count in some resamples, and those resamples' sizes with their failures.
_Estimator = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]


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
        order = self._order = order[np.isfinite(log_weights[order])]
        self.size, self.log_weights = len(log_weights), log_weights[order]
        self.features = {name: values[order] for name, values in (features or {}).items()}

    @property
    def pass_rate(self) -> float:
        return len(self.log_weights) / self.size

    def acceptance(self, log_kappa: float) -> float:
        return float(np.exp(np.minimum(self.log_weights - log_kappa, 0)).sum() / self.size)

    def kappa_for_acceptance(self, rate: float) -> float:
        """log κ. No κ accepts more than the samples that meet the constraints."""
        if rate >= self.pass_rate:
            return float(self.log_weights[0])

        def excess(log_kappa: float) -> float:
            return self.acceptance(log_kappa) - rate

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
        return Curve(np.asarray(log_kappas), self._bootstrap(partial(self._estimate, log_kappas), seed, resamples))

    def outcome(self, log_chances: np.ndarray, seed: int = 0, resamples: int = 400) -> dict[str, np.ndarray]:
        """A curve's estimates, each `(3,)`, if the samples, in the order given, are kept with any such chances."""
        log_w, log_chances = self.log_weights - self.log_weights[-1], log_chances[self._order]
        weights, chances = np.exp(log_w.clip(min=-600)), np.exp(log_chances.clip(min=-600))

        def estimate(counts: np.ndarray, size: np.ndarray) -> dict[str, np.ndarray]:
            z, kept = counts @ weights, counts @ chances
            p, drawn = counts * weights / z[:, None], counts * chances / kept[:, None]
            return {
                "acceptance_rate": kept / size[:, 0],
                "tvd": np.abs(p - drawn).sum(1) / 2,
                "tvd_bound": (1 - kept / z * np.exp((log_w - log_chances).min())).clip(0),
                "kl": (p @ (log_w - log_chances) + np.log(kept / z)).clip(0),
                **{name: drawn @ values for name, values in self.features.items()},
            }

        return self._bootstrap(estimate, seed, resamples)

    def _bootstrap(self, estimate: _Estimator, seed: int, resamples: int) -> dict[str, np.ndarray]:
        generator, rows = np.random.default_rng(seed), len(self.log_weights)
        estimates = [estimate(np.ones((1, rows)), np.array([[self.size]]))]
        block = max(1, 2_000_000 // rows)
        for start in range(0, resamples, block):
            # Poisson counts: a resample of each row, and of the failures, independently.
            counts = generator.poisson(size=(min(block, resamples - start), rows)).astype(float)
            sizes = counts.sum(1, keepdims=True) + generator.poisson(self.size - rows, (len(counts), 1))
            estimates.append(estimate(counts[counts.any(1)], sizes[counts.any(1)]))
        summaries = {}
        for name, value in estimates[0].items():
            spread = np.concatenate([found[name] for found in estimates[1:]])
            summaries[name] = np.concatenate([value, np.quantile(spread, [0.025, 0.975], axis=0)])
        return summaries

    def _estimate(self, log_kappas: np.ndarray, counts: np.ndarray, size: np.ndarray) -> dict[str, np.ndarray]:
        top = self.log_weights[-1]
        # Weights 600 nats under the largest would be 0, and are too small to matter.
        log_w, log_k = np.maximum(self.log_weights - top, -600), np.maximum(np.asarray(log_kappas) - top, -600)
        weights, kappas, cut = np.exp(log_w), np.exp(log_k), np.searchsorted(log_w, log_k)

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
