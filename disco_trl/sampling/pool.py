"""One prompt's weighted families: what they say of Z, and how near to p a choice among them comes."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..ebm.records import Drawn
from ..kinds import Record
from ..maths.coverage import unseen_mass
from ..maths.particles import inclusion, log_z_bounds, systematic

# Runs are dealt to this many independent estimates of Z, whose spread gives its error.
REPLICATES = 8


@dataclass(frozen=True)
class Error:
    """Of keeping some of a pool's families, none twice.

    Attributes:
        tvd: The distance from p: that of keeping the heaviest only once, and that of the pool being finite.
        tvd_high: With two standard errors, and an allowance for weights heavier than any drawn.
        shift: The most that it moves a moment, in deviations.
    """

    tvd: float = 1.0
    tvd_high: float = 1.0
    shift: float = math.inf


@dataclass(eq=False)
class Pool:
    """`drawn` counts the particles behind the families that it holds now; the estimates of Z outlast `take`."""

    drawn: int = 0
    ended: bool = False
    batches: list[Drawn] = field(default_factory=list)
    log_weights: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))
    values: Tensor | None = None
    _log_sums: np.ndarray = field(default_factory=lambda: np.full(REPLICATES, -math.inf))
    _sizes: np.ndarray = field(default_factory=lambda: np.zeros(REPLICATES))

    @property
    def particles(self) -> int:
        return int(self._sizes.sum())

    @property
    def ess(self) -> float:
        """The effective number of independent samples."""
        return 1 / float(self.log_weights.softmax(0).square().sum()) if len(self.log_weights) else 0.0

    def count(self, replicate: int, particles: int, log_weights: Tensor) -> None:
        """Add a run to the estimates of Z."""
        self.drawn += particles
        self._sizes[replicate] += particles
        self._log_sums[replicate] = np.logaddexp(self._log_sums[replicate], float(log_weights.logsumexp(0)))

    def add(self, batch: Drawn, log_weights: Tensor, values: Tensor) -> None:
        """`values` are the features that have goals."""
        self.batches.append(batch)
        self.log_weights = torch.cat([self.log_weights, log_weights])
        self.values = values if self.values is None else torch.cat([self.values, values])

    def error(self, count: int) -> Error:
        if self.values is None or count > len(self.log_weights):
            return Error()
        p, q = self.log_weights.softmax(0), inclusion(self.log_weights, count) / count
        excess = (p - q).clamp(min=0)
        # A sample's own weight is part of the total that divides it, which favours the light ones.
        tvd = float(excess.sum() + (p * (p - p.square().sum()).abs()).sum() / 2)
        unseen = unseen_mass(self.log_weights, torch.zeros(len(p), dtype=torch.long))
        deviations = (p @ (self.values - p @ self.values).square()).sqrt().clamp(min=1e-9)
        shifts = (((q - p) @ self.values).abs() / deviations).tolist()
        return Error(tvd, min(tvd + 2 * float(excess.norm()) + unseen, 1.0), max(shifts, default=0.0))

    def take(self, count: int, generator: np.random.Generator) -> Drawn:
        """That many completions, in random order. The pool is then empty."""
        order = torch.from_numpy(generator.permutation(len(self.log_weights)))
        rows = order[systematic(inclusion(self.log_weights, count)[order], count, generator.random())]
        batch = Drawn.join(self.batches)[rows[torch.from_numpy(generator.permutation(count))]]
        self.drawn, self.batches, self.log_weights, self.values = 0, [], self.log_weights[:0], None
        return batch

    def log_z(self) -> Record:
        used = self._sizes > 0
        log_zs = torch.from_numpy(self._log_sums[used] - np.log(self._sizes[used]))
        log_z = float(np.logaddexp.reduce(self._log_sums)) - math.log(max(self.particles, 1))
        known = log_z > -math.inf and len(log_zs) > 1
        stderr = float((log_zs - log_z).exp().std()) / math.sqrt(len(log_zs)) if known else math.inf
        low, high = log_z_bounds(log_zs)
        return {"log_z": log_z, "log_z_se": stderr, "log_z_low": low, "log_z_high": high}
