"""The result of fitting a target."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from ..kinds import Fields, Record
from ..maths.caps import Cap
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
        moment_error: The largest standard error of a moment under p, in units of its feature's deviation.
        tvd_error: The typical total variation distance between p and the target that an exact λ would give.
        unseen: An allowance for the share of p whose λ·φ is above any in the pool.
        caps: What rejection sampling from the base model costs and gives at each κ. Empty if that is not known.
        row_goals: With `moment_columns`, the digest of the goals that it is for.
        unlisted: The share of p outside a `Choice`'s listed spellings. None if the fit rests on samples alone.
    """

    lambdas: dict[str, float]
    stderr: dict[str, float]
    base: dict[str, float]
    samples: int
    ess: float
    log_z: tuple[float, float]
    kl: tuple[float, float]
    barren: int
    moment_error: float
    tvd_error: float
    unseen: float
    caps: tuple[Cap, ...]
    row_goals: str = ""
    unlisted: float | None = None

    def favoured(self, share: float) -> float:
        """A λ·φ that samples must reach, if they are to stand for all but about this share of p."""
        return min((cap.log_kappa for cap in self.caps if cap.tvd <= share), default=-math.inf)

    @classmethod
    def untilted(cls, names: list[str], row_goals: str) -> GroupFit:
        """A stand-in with λ = 0, whose errors have any use that needs precision fit it anew."""
        lambdas, errors = dict.fromkeys(names, 0.0), dict.fromkeys(names, 1.0)
        return cls(lambdas, errors, {}, 0, 0.0, (0.0, 1.0), (0.0, 1.0), 1, 1.0, 1.0, 1.0, (), row_goals)

    @classmethod
    def from_plain(cls, record: Fields) -> GroupFit:
        """Format 1 did not record how precise its fit was."""
        filled = {"moment_error": 1.0, "tvd_error": 0.5 / math.sqrt(max(record["ess"], 1)), "unseen": 0.0, **record}
        return cls(**{**filled, "caps": tuple(Cap(*cap) for cap in record.get("caps", ()))})


@dataclass(frozen=True)
class Precision:
    """What a fit must reach.

    Attributes:
        moments: The largest bias of a moment, in units of its feature's deviation.
        tvd: The largest distance from the target that the fit may leave.
    """

    moments: float = math.inf
    tvd: float = math.inf

    @classmethod
    def for_rows(cls, rows: float) -> Precision:
        """A twenty-fifth of a deviation, or the sampling noise of this many completions if that is larger."""
        return cls(moments=max(1 / 25, rows**-0.5))

    @property
    def ess(self) -> float:
        """The fewest effective samples that could reach it."""
        return max(2.5 / self.moments, 1 / self.tvd) ** 2

    @property
    def bias(self) -> float:
        """The part of it, in deviations, that a fit's own bias may take."""
        return min(self.moments, self.tvd) / 6

    def shortfall(self, fit: GroupFit) -> float:
        """About how many times as many samples the fit needs, allowing for two and a half standard errors."""
        noise, tail = 2 * fit.tvd_error / self.tvd, fit.unseen / self.tvd
        # The noise falls with the root of that factor, and the unseen tail with the factor itself.
        return max(2.5 * fit.moment_error / self.moments, noise / 2 + math.sqrt(noise**2 / 4 + tail)) ** 2


@dataclass(frozen=True)
class FitReport:
    """A target's whole fit.

    Attributes:
        groups: Fits by group. Without `moments_by` there is one, named `""`.
        pinned: Moments of 0 or 1 that proved to be their feature's bound, so that every sample must meet them.
        exhaustive: Sets of exclusive features whose shares sum to 1, so that every sample must have one of each set.
    """

    groups: Mapping[str, GroupFit] = field(default_factory=dict)
    pinned: Mapping[str, float] = field(default_factory=dict)
    exhaustive: tuple[tuple[str, ...], ...] = ()

    def with_groups(self, groups: Mapping[str, GroupFit]) -> FitReport:
        """With these fits added, or in place of those of the same name."""
        return replace(self, groups={**self.groups, **groups})

    def to_plain(self) -> Record:
        """The entries of a saved target that hold its fit."""
        fits = {group: asdict(fit) for group, fit in self.groups.items()}
        return {"pinned": dict(self.pinned), "exhaustive": self.exhaustive, "fit": fits}

    @classmethod
    def from_plain(cls, record: Fields) -> FitReport:
        fits = {group: GroupFit.from_plain(fit) for group, fit in record["fit"].items()}
        return cls(fits, dict(record["pinned"]), tuple(map(tuple, record.get("exhaustive", ()))))

    @property
    def lambdas(self) -> Record:
        """λ by feature; with `moments_by`, by feature and then group."""
        return self._by_feature("lambdas")

    @property
    def stderr(self) -> Record:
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

    def _by_feature(self, attribute: str) -> Record:
        tables = {group: getattr(fit, attribute) for group, fit in self.groups.items()}
        if list(tables) == [""]:
            return dict(tables[""])
        found: Record = {}
        for group, table in tables.items():
            for name, value in table.items():
                found.setdefault(name, {})[group] = value
        return found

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

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
