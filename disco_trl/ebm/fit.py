"""The result of fitting a target."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from .tables import Table


@dataclass(frozen=True)
class GroupFit:
    """One group's fit. Dicts are by feature, and pairs are an estimate and its standard error.

    Attributes:
        base: Each feature's mean under the base model; empty if another proposal drew the pool.
        ess: The pool's effective sample size under p.
        log_z: log Z, averaged over the group's prompts.
        kl: KL(p‖a), averaged likewise.
        barren: The number of prompts for which no sample met the constraints.
    """

    lambdas: dict[str, float]
    stderr: dict[str, float]
    base: dict[str, float]
    samples: int
    ess: float
    log_z: tuple[float, float]
    kl: tuple[float, float]
    barren: int


@dataclass(frozen=True)
class FitReport:
    """A target's whole fit.

    Attributes:
        groups: Fits by group. Without `moments_by` there is one, named `""`.
        pinned: Moments of 0 or 1 that proved to be on binary features, which makes them constraints.
    """

    groups: Mapping[str, GroupFit] = field(default_factory=dict)
    pinned: Mapping[str, float] = field(default_factory=dict)

    def with_groups(self, groups: Mapping[str, GroupFit]) -> "FitReport":
        """With these fits added, or in place of those of the same name."""
        return replace(self, groups={**self.groups, **groups})

    def to_plain(self) -> dict[str, Any]:
        """The entries of a saved target that hold its fit."""
        return {"pinned": dict(self.pinned), "fit": {group: asdict(fit) for group, fit in self.groups.items()}}

    @classmethod
    def from_plain(cls, record: Mapping[str, Any]) -> "FitReport":
        return cls({group: GroupFit(**fit) for group, fit in record["fit"].items()}, dict(record["pinned"]))

    @property
    def lambdas(self) -> dict[str, Any]:
        return self._by_feature("lambdas")

    @property
    def stderr(self) -> dict[str, Any]:
        """The standard errors of `lambdas`, in the same shape."""
        return self._by_feature("stderr")

    @property
    def ess(self) -> float:
        """The smallest effective sample size of any group."""
        return min(fit.ess for fit in self.groups.values())

    @property
    def kl(self) -> float:
        """KL(p‖a), averaged over groups."""
        return sum(fit.kl[0] for fit in self.groups.values()) / len(self.groups)

    def _by_feature(self, attribute: str) -> dict[str, Any]:
        tables = {group: getattr(fit, attribute) for group, fit in self.groups.items()}
        if list(tables) == [""]:
            return dict(tables[""])
        names: dict = next(iter(tables.values()), {})
        return {name: {group: table[name] for group, table in tables.items()} for name in names}

    def table(self) -> Table:
        return Table(
            {
                **({"group": group} if group else {}),
                "feature": name,
                "base": fit.base.get(name),
                "lambda": fit.lambdas.get(name),
                "lambda_se": fit.stderr.get(name),
                "kl_p_a": fit.kl[0],
                "ess": fit.ess,
                "samples": fit.samples,
            }
            for group, fit in self.groups.items()
            for name in {**fit.base, **fit.lambdas} or [""]
        )

    def __str__(self) -> str:
        return str(self.table())
