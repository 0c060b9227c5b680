"""Whether a finite λ exists: the moments must lie strictly inside the average of the prompts' convex hulls."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from .dual import Pool


@dataclass(frozen=True)
class Conflict:
    """Feature `feature` can only reach `low … high` while the features in `given` keep their moments."""

    feature: int
    given: list[int]
    low: float
    high: float


def find_conflict(pool: Pool, low: np.ndarray, high: np.ndarray) -> Conflict | None:
    """A minimal set of moments that no weighting of the pool meets, or None if all can be met."""
    program = _Program(pool.merged(), low, high)
    involved = list(range(len(low)))
    if program.feasible(involved):
        return None
    for feature in reversed(range(len(low))):
        rest = [other for other in involved if other != feature]
        if not program.feasible(rest):
            involved = rest
    *given, feature = involved
    return Conflict(feature, given, *program.reach(feature, given))


class _Program:
    """The variables are a weight per row, and last a share that each prompt spreads evenly over its rows."""

    def __init__(self, pool: Pool, low: np.ndarray, high: np.ndarray) -> None:
        self.scale, rows = pool.scale, len(pool.prompt)
        self.low, self.high = low / self.scale, high / self.scale
        features = pool.features.T / self.scale[:, None] / pool.prompts
        self.moments = np.column_stack([features, features @ (1 / np.bincount(pool.prompt)[pool.prompt])])
        membership = sparse.csr_array((np.ones(rows), (pool.prompt, np.arange(rows))))
        self.totals = LinearConstraint(sparse.hstack([membership, np.ones((pool.prompts, 1))]), 1, 1)

    def _minimum(self, cost: np.ndarray, held: list[int]) -> float | None:
        constraints = [self.totals]
        if held:
            constraints.append(LinearConstraint(self.moments[held], self.low[held], self.high[held]))
        return milp(cost, constraints=constraints, bounds=Bounds(0, np.inf)).fun

    def feasible(self, held: list[int]) -> bool:
        least = self._minimum(-np.eye(1, self.moments.shape[1], self.moments.shape[1] - 1)[0], held)
        return least is not None and -least > 1e-7

    def reach(self, feature: int, held: list[int]) -> tuple[float, float]:
        cost = self.moments[feature] * self.scale[feature]
        return self._minimum(cost, held) or 0.0, -(self._minimum(-cost, held) or -0.0)
