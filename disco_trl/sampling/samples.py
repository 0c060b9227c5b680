"""What a sampler is asked for, and what it returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from datasets import Dataset

from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Fields, Record, Text
from ..scorers.calling import text_of


@dataclass(frozen=True)
class Request:
    """The arguments of `QRS.stream`, checked. With `rough`, quotas will set the moments, so λ may be less precise."""

    n: int
    acceptance_rate: float | None
    max_tvd: float | None
    calibration_samples: int | None
    max_samples: int | None
    max_fit_samples: int | None
    seed: int
    rough: bool = False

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
    """One accepted completion. `index` is its prompt's place among those given, and `columns` its other columns.

    Attributes:
        place: Orders a prompt's rows, where the order in which they came says something of them.
        draft: It is no row yet, and only lets an interrupted stream go on.
        replaces: The text of the draft whose place it took.
    """

    index: int
    prompt: Text
    completion: Text
    completion_ids: list[int]
    features: dict[str, float | str]
    columns: Fields
    place: int = 0
    draft: bool = False
    replaces: str | None = None

    @property
    def text(self) -> str:
        """What `unique` compares."""
        return text_of(self.completion).strip()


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
    def of(cls, samples: list[Sample], diagnostics: Record) -> Samples:
        ordered = in_order(samples)
        names = ("prompt", "completion", "completion_ids", "features", "columns")
        prompts, completions, ids, features, columns = ([getattr(sample, n) for sample in ordered] for n in names)
        return cls(prompts, completions, ids, features, diagnostics, columns)

    def __len__(self) -> int:
        return len(self.completions)

    def _repr_html_(self) -> str:
        rows = zip(self.prompts, self.completions, self.features, strict=True)
        table = Table({"prompt": text_of(prompt), "completion": text_of(text), **own} for prompt, text, own in rows)
        return table._repr_html_()

    def to_dataset(self) -> Dataset:
        """The input's columns, `completion`, and each feature by its name, in TRL's prompt-completion format.

        An input column that has the name of one of the others gets `input/` in front.
        """
        return dataset_of(list(map(row_of, self.prompts, self.columns, self.completions, self.features, strict=True)))

    def push_to_hub(
        self, name: str, target: Target, token: str | None = None, private: bool | None = None, overwrite: bool = False
    ) -> str:
        """Upload `to_dataset()` with a card that has its statistics, and return the commit's address.

        Args:
            name: The dataset's name on the Hub, such as `me/reviews`.
            target: The one that these were drawn from.
            token: None means the one that you are logged in with.
            private: For a new repository. None means the Hub's default.
            overwrite: Replace the card and the rows of one that has files.
        """
        from .publishing import DatasetRepository

        return DatasetRepository(name, token, private, overwrite).push(self, target)


def in_order(samples: Iterable[Sample]) -> list[Sample]:
    """The rows among them, by prompt."""
    return sorted((sample for sample in samples if not sample.draft), key=lambda sample: (sample.index, sample.place))


def row_of(prompt: Text, columns: Fields, completion: Text, features: Fields) -> Record:
    ours = {"feature/" * (name in ("prompt", "completion")) + name: value for name, value in features.items()}
    ours, theirs = {"completion": completion, **ours}, {}
    for name, value in columns.items():
        while name in ours or name in theirs:
            name = f"input/{name}"
        theirs[name] = value
    return {"prompt": prompt, **theirs, **ours}


def dataset_of(rows: list[Record]) -> Dataset:
    names = dict.fromkeys(name for row in rows or [{"prompt": "", "completion": ""}] for name in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})


def require_counts(**counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name}={value!r} must be a whole number, at least 1.")
