"""What a run of a sampler drew, and how near its samples are to the target."""

import math
import statistics
import warnings
from collections import defaultdict

import numpy as np

from ..ebm.declaration import describe
from ..ebm.labels import indicator
from ..ebm.records import Drawn
from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Record
from ..lm.prompts import Prompt
from ..maths.importance import TRUSTED_ESS, effective_size
from ..maths.qrs import WeightPool
from ..scorers.calling import text_of
from .calibration import Threshold, unseen, weight_pool
from .plan import CAP_MARGIN, Plan
from .samples import Sample

_CURVE_POINTS = 12


class Summary:
    """Gathers a row for each prompt, and the moments of the samples that were returned."""

    def __init__(self, target: Target) -> None:
        self.target, self.rows, self.curves = target, Table(), Table()
        # The draws that could have been kept, and those that passed the rejection, wanted or not.
        self.tried = self.chosen = 0
        self._count = 0
        # Of each feature or indicator, and of its square.
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, sample: Sample) -> None:
        self._count += 1
        for name, value in sample.features.items():
            if isinstance(value, str):
                self._sums[indicator(name, value)] += 1
            else:
                self._sums[name] += value, value**2

    def describe(self, plan: Plan, prompt: Prompt, threshold: Threshold, batch: Drawn | None) -> Record:
        """A prompt's row, with the estimates that a pool of its draws gives. The TVD includes λ's error."""
        target, seed, hidden = self.target, plan.request.seed, threshold.unseen
        row: Record = {"prompt": text_of(prompt.asked), "log_kappa": threshold.log_kappa, "exact": False}
        if batch and (pool := weight_pool(target, batch)):
            found = pool.outcome(plan.log_chances(batch, threshold.log_kappa).numpy(), seed)
            row |= _columns(found)
            self.curves += curve_rows(prompt, pool, seed)
            if not plan.shared:
                hidden = unseen(target, batch)
                row["trusted"] = bool(effective_size(target.log_weights(batch), batch.group) >= TRUSTED_ESS)
        fit = target.report.groups[target.group_of(prompt)] if target.within(prompt).steered else None
        noise = fit.tvd_error if fit else 0.0
        if plan.shared:
            tvd = threshold.tvd
            row |= {"tvd": tvd, "tvd_low": tvd / CAP_MARGIN, "tvd_high": tvd * CAP_MARGIN, "trusted": True}
            row["exact"] = not (tvd or noise or hidden)
        if "tvd" in row:
            row |= {"tvd": min(row["tvd"] + noise, 1.0), "tvd_high": min(row["tvd_high"] + hidden + 2 * noise, 1.0)}
        return row

    def close(self, n: int, reason: str, more_draws: int = 0, promised: float | None = None) -> Record:
        """The diagnostics. `promised` is the bias, in deviations, within which the moments should have landed."""
        table, stopped = self.rows, None
        if short := [row for row in table if row["accepted"] < n]:
            stopped = f"{len(short)} of {len(table)} prompts have fewer than {n} completions: {reason}."
            warnings.warn(f"{stopped} Allow more draws, or use a proposal nearer to the target.", stacklevel=3)
        floats = dict.fromkeys(name for row in table for name, value in row.items() if isinstance(value, float))
        means = {
            name: statistics.fmean(row[name] for row in table if name in row)
            for name in floats
            if not name.startswith(("moment/", "acceptance_rate"))
        }
        return {
            **means,
            **({"acceptance_rate": self.chosen / self.tried} if self.tried else {}),
            **self._moments(promised),
            "drawn": sum(row["drawn"] for row in table) + more_draws,
            "accepted": sum(row["accepted"] for row in table),
            "exact": all(row.get("exact") for row in table),
            "trusted": all(row.get("trusted", True) for row in table),
            "stopped": stopped,
            "per_prompt": table,
            "curve": self.curves,
        }

    def _moments(self, promised: float | None) -> dict[str, float]:
        if not self._count:
            return {}
        declared = self.target.declaration
        means = {name: (self._sums[name] / self._count).tolist() for name in [*self._sums, *declared.indicators]}
        for name, (mean, square) in means.items():
            low, high = declared.moments.get(name, (mean, mean))
            miss = max(low - mean, mean - high, 0)
            room = math.sqrt(max(square - mean**2, 0) + miss**2) * ((promised or math.inf) + 4 / math.sqrt(self._count))
            if name in declared.indicators:  # A small share may well have no sample.
                room = max(room, 4 * math.sqrt((mean + miss) / self._count))
            if miss > room:
                warnings.warn(
                    f"{name!r} is {mean:.3g} in these completions, and its goal is {describe(low, high)}. A moment "
                    "holds on average over the prompts that it was fitted on, each with all of its completions.",
                    stacklevel=4,
                )
        return {f"moment/{name}": mean for name, (mean, _) in means.items()}


def curve_rows(prompt: Prompt, pool: WeightPool, seed: int) -> list[Record]:
    curve = pool.curve(pool.grid(_CURVE_POINTS), seed)
    return [
        {"prompt": text_of(prompt.asked), "log_kappa": float(log_kappa)}
        | _columns({name: values[:, point] for name, values in curve.estimates.items()})
        for point, log_kappa in enumerate(curve.log_kappas)
    ]


def _columns(estimates: dict[str, np.ndarray]) -> dict[str, float]:
    return {
        name + suffix: float(value)
        for name, values in estimates.items()
        for suffix, value in zip(("", "_low", "_high"), values, strict=True)
    }
