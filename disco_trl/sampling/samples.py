"""What a sampler is asked for, and what it returns."""

from dataclasses import dataclass, field

from ..ebm.tables import Table
from ..kinds import Fields, Record, Text
from ..scorers.calling import text_of


@dataclass(frozen=True)
class Request:
    """The arguments of `QRS.stream`, checked."""

    n: int
    acceptance_rate: float | None
    max_tvd: float | None
    calibration_samples: int | None
    max_samples: int | None
    max_fit_samples: int | None
    seed: int

    def __post_init__(self) -> None:
        if self.acceptance_rate is not None and self.max_tvd is not None:
            raise ValueError("Give acceptance_rate or max_tvd, not both: each fixes the other.")
        for name in ("acceptance_rate", "max_tvd"):
            if (share := getattr(self, name)) is not None and not 0 < share <= 1:
                raise ValueError(f"{name}={share} must be above 0 and at most 1.")
        counts = {name: getattr(self, name) for name in ("calibration_samples", "max_samples", "max_fit_samples")}
        require_counts(n=self.n, **{name: count for name, count in counts.items() if count is not None})


@dataclass(frozen=True)
class Sample:
    """One accepted completion. `index` is its prompt's place among those given, and `columns` its other columns."""

    index: int
    prompt: Text
    completion: Text
    completion_ids: list[int]
    features: dict[str, float | str]
    columns: Fields


@dataclass
class Samples:
    """Completions in prompt order, each beside its prompt and that row's other `columns`.

    Attributes:
        diagnostics: `moment/<name>`, the means of these completions; `drawn`, every draw that they took; estimates
            such as `tvd`, averaged over prompts; `per_prompt` and `curve`, tables that hold the intervals as
            `<name>_low` and `<name>_high`; and `stopped`, which is None unless the budget ran out.
    """

    prompts: list = field(default_factory=list)
    completions: list = field(default_factory=list)
    completion_ids: list[list[int]] = field(default_factory=list)
    features: list[dict[str, float | str]] = field(default_factory=list)
    diagnostics: Record = field(default_factory=dict)
    columns: list[Fields] = field(default_factory=list)

    @classmethod
    def of(cls, samples: list[Sample], diagnostics: Record) -> "Samples":
        ordered = sorted(samples, key=lambda sample: sample.index)
        names = ("prompt", "completion", "completion_ids", "features", "columns")
        prompts, completions, ids, features, columns = ([getattr(sample, n) for sample in ordered] for n in names)
        return cls(prompts, completions, ids, features, diagnostics, columns)

    def __len__(self) -> int:
        return len(self.completions)

    def _repr_html_(self) -> str:
        rows = zip(self.prompts, self.completions, self.features, strict=True)
        table = Table({"prompt": text_of(prompt), "completion": text_of(text), **own} for prompt, text, own in rows)
        return table._repr_html_()


def require_counts(**counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name}={value!r} must be a whole number, at least 1.")
