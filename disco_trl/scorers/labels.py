"""Scorers that give each completion a label, so that `moments` can declare each label's share."""

import json
import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from numbers import Real
from typing import Any

from ..kinds import Fields, Record, ScorerFunction, ScorerSpec, Text
from .base import Scorer, Values, built, call_parts, suggestion, to_dict
from .calling import ScorerError, is_labels, text_of

OTHER, JOIN = "other", " & "
_STOPS = (".", "。")


def known_labels(scorer: ScorerFunction, row: Fields | None = None) -> list[str] | None:
    """The labels that a scorer is meant to give, for this dataset row if they depend on it. None if it does not say."""
    if isinstance(scorer, Choice):
        return None if scorer.column and row is None else list(scorer.options_of(row or {}))
    if isinstance(scorer, Joint):
        first, second = known_labels(scorer.first, row), known_labels(scorer.second, row)
        return first and second and [left + JOIN + right for left in first for right in second]
    labels = getattr(scorer, "labels", None)
    return list(map(str, labels)) if isinstance(labels, list | tuple) else None


def spare_labels(scorer: ScorerFunction, row: Fields | None = None) -> list[str]:
    """The labels that it gives when none of the known ones fits."""
    if isinstance(scorer, Joint):
        parts = scorer.first, scorer.second
        first, second = ((known_labels(part, row) or []) + spare_labels(part, row) for part in parts)
        known = set(known_labels(scorer, row) or ())
        return [pair for left in first for right in second if (pair := left + JOIN + right) not in known]
    other = getattr(scorer, "other", None)
    return [other] if isinstance(other, str) else []


class Choice(Scorer):
    """The option that the whole, finished completion is, or `"other"`.

    Surrounding space, letter case and a final full stop do not count. The options' probabilities are computed, not
    sampled, so an answer can be given a share however seldom the model gives it.

    Args:
        options: The answers.
        column: In place of `options`, the dataset column that holds each row's: a list, or text with `|` between them.
        other: The label of any other completion.
    """

    kind = "choice"

    def __init__(self, options: Sequence[object] | None = None, column: str | None = None, other: str = OTHER) -> None:
        if (options is None) == (column is None) or isinstance(options, str):
            raise TypeError("Choice takes a list of options, or column='...' for each row's own.")
        self.options = None if options is None else [str(option).strip() for option in options]
        self.column, self.other = column, other
        if self.options is not None:
            _by_spelling(tuple(self.options), other)

    @property
    def labels(self) -> list[str] | None:
        return self.options

    def options_of(self, row: Fields) -> tuple[str, ...]:
        """For the dataset row with these columns."""
        if self.column is None:
            return tuple(self.options or ())
        if self.column not in row:
            raise ScorerError(f"Choice finds no column {self.column!r}. {suggestion(self.column, row)}")
        cell = row[self.column]
        if isinstance(cell, str):
            try:
                cell = json.loads(cell) if cell.lstrip().startswith("[") else cell.split("|")
            except ValueError:
                cell = None
        if cell is None or not hasattr(cell, "__len__") or len(cell) < 2:
            raise ScorerError(
                f"Column {self.column!r} holds {row[self.column]!r}, which is not two or more options. Write a list, "
                "or text such as 'Yes | No'."
            )
        return tuple(str(option).strip() for option in cell)

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        finished, labels = columns.get("completion_finished") or [True] * len(completions), []
        fixed = None if self.column in columns else _by_spelling(self.options_of(columns), self.other)
        for index, (completion, ended) in enumerate(zip(completions, finished, strict=True)):
            column = self.column or ""
            options = fixed or _by_spelling(self.options_of({column: columns[column][index]}), self.other)
            labels.append(options.get(_plain(text_of(completion)), self.other) if ended else self.other)
        return labels


def _plain(text: str) -> str:
    text = text.strip()
    return (text[:-1] if text.endswith(_STOPS) and text[1:] else text).casefold()


@lru_cache(maxsize=4096)
def _by_spelling(options: tuple[str, ...], other: str) -> dict[str, str]:
    found: dict[str, str] = {}
    if not options or not all(options):
        raise ScorerError(f"Choice needs options, and none may be empty: {list(options)}.")
    for option in options:
        if option == other:
            raise ScorerError(f"{other!r} labels a reply that is no option. Give Choice another, as in other='none'.")
        if _plain(option) in found:
            raise ScorerError(f"Choice cannot tell {found[_plain(option)]!r} from {option!r}. Remove one.")
        found[_plain(option)] = option
    return found


class Bins(Scorer):
    """The bin that another scorer's number falls in. Edges of 5 and 10 give `"<5"`, `"5 to 10"` and `">=10"`.

    Args:
        scorer: One that returns numbers.
        edges: In rising order. A value on an edge belongs to the bin above it.
        labels: Your own names for the bins, one more than there are edges.
    """

    kind = "bins"

    def __init__(self, scorer: ScorerSpec, edges: Sequence[float], labels: Sequence[str] | None = None) -> None:
        self.scorer, given = built(scorer, "Bins"), list(edges) if hasattr(edges, "__iter__") else []
        finite = given and all(isinstance(edge, Real) and math.isfinite(edge) for edge in given)
        if not finite or any(low >= high for low, high in pairwise(given)):
            raise ValueError(f"Bins needs finite edges in rising order, not {edges!r}.")
        self.edges = list(map(float, given))
        names = [f"{edge:.15g}" for edge in self.edges]
        usual = [f"<{names[0]}", *(f"{low} to {high}" for low, high in pairwise(names)), f">={names[-1]}"]
        self.labels = usual if labels is None else list(map(str, labels))
        if not len(usual) == len(self.labels) == len(set(self.labels)):
            raise ValueError(f"{len(names)} edges make {len(usual)} bins, each with a label of its own: {labels!r}.")

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        ((name, values),) = call_parts([self.scorer], prompts, completions, completion_ids, columns).items()
        if is_labels(values):
            raise ScorerError(f"Bins needs numbers, but {name!r} returns labels such as {values[0]!r}.")
        return [self.labels[bisect_right(self.edges, value)] for value in values.tolist()]

    def to_dict(self) -> Record | None:
        data, inner = super().to_dict(), to_dict(self.scorer)
        return data and inner and {**data, "scorer": inner}


class Joint(Scorer):
    """Two scorers' labels as one, such as `"positive & short"`. A yes-or-no scorer gives `"True"` or `"False"`.

    Its shares can be a table: `{"positive": {"short": 0.25, "long": 0.25}, "negative": {...}}`.
    """

    kind = "joint"

    def __init__(self, first: ScorerSpec, second: ScorerSpec) -> None:
        self.first, self.second = built(first, "Joint"), built(second, "Joint")

    @property
    def labels(self) -> list[str] | None:
        return known_labels(self)

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        parts = call_parts([self.first, self.second], prompts, completions, completion_ids, columns)
        for name, values in parts.items():
            if not is_labels(values) and values.dtype != bool:
                raise ScorerError(f"Joint needs labels or booleans, but {name!r} returns numbers. Wrap it in Bins.")
        return [f"{left}{JOIN}{right}" for left, right in zip(*parts.values(), strict=True)]

    def to_dict(self) -> Record | None:
        data, first, second = super().to_dict(), to_dict(self.first), to_dict(self.second)
        return data and first and second and {**data, "first": first, "second": second}
