"""A batch of samples at each stage. Per-token tensors are `(samples, tokens)`, and 0 past each length."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from typing import Protocol, Self

import torch
from torch import Tensor

from ..devices import take
from ..kinds import Record
from ..lm.model import unpadded
from ..lm.prompts import Ids, Prompt
from ..maths.groups import index_of


@dataclass(frozen=True, eq=False)
class Rows:
    """A record whose fields are lists or tensors with one entry per sample."""

    def columns(self) -> Record:
        """The fields by name, which also start the next stage's record."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Select by slice, indices or mask."""
        index = torch.arange(len(self))[rows]
        listed = index.tolist()
        chosen = {
            name: [column[i] for i in listed] if isinstance(column, list) else take(column, index)
            for name, column in self.columns().items()
        }
        return type(self)(**chosen)

    def spaced(self, most: int) -> Self:
        """At most this many samples, evenly spaced."""
        return self[torch.linspace(0, len(self) - 1, min(len(self), most)).long()]

    @classmethod
    def join(cls, parts: Sequence[Self | None]) -> Self:
        """Concatenate, padding tokens to the widest part."""
        present = [part for part in parts if part is not None]
        if len(present) == 1:
            return present[0]
        return cls(**{entry.name: joined([getattr(part, entry.name) for part in present]) for entry in fields(cls)})


@dataclass(frozen=True, eq=False)
class Completions(Rows):
    """Token ids, each beside its prompt. A length counts the stop token."""

    prompts: list[Prompt]
    ids: Tensor
    lengths: Tensor

    @cached_property
    def group(self) -> Tensor:
        """Each sample's index among the batch's distinct prompts."""
        return index_of(prompt.key for prompt in self.prompts)[0]

    @property
    def mask(self) -> Tensor:
        return torch.arange(self.ids.shape[1]) < self.lengths[:, None]

    @property
    def completion_ids(self) -> list[list[int]]:
        return list(map(list, unpadded(self.ids, self.lengths)))

    @property
    def sequences(self) -> tuple[list[Ids], Tensor, Tensor]:
        """The arguments of `LanguageModel.score`."""
        return [prompt.ids for prompt in self.prompts], self.ids, self.lengths


@dataclass(frozen=True, eq=False)
class Scored(Completions):
    """With what the scorers said.

    Attributes:
        completions: Text, or a one-message chat where the prompt is a chat.
        features: Float64, `(samples, features)`, in the declaration's order. A label feature's column holds a code, so
            read them through `Target.values`, `numbers` or `readable`.
        rewards: Each reward function's float64 value, `(samples, functions)`.
        labels: What the label features said, by feature.
    """

    completions: list
    features: Tensor
    rewards: Tensor
    labels: list[dict[str, str]]


@dataclass(frozen=True, eq=False)
class Marks(Rows):
    """The scorers' values alone, as in `Scored`."""

    features: Tensor
    rewards: Tensor
    labels: list[dict[str, str]]

    @classmethod
    def of(cls, batch: Scored | Marks, rows: Tensor | None = None) -> Marks:
        if rows is None:
            return cls(batch.features, batch.rewards, batch.labels)
        return cls(batch.features[rows], batch.rewards[rows], [batch.labels[row] for row in rows.tolist()])


@dataclass(frozen=True, eq=False)
class Drawn(Scored):
    """With each token's log-probability under the proposal that drew it, and under the base model."""

    log_q: Tensor
    log_a: Tensor


class Features(Protocol):
    """Any record with the features' values, as in `Scored`."""

    @property
    def features(self) -> Tensor: ...


class Scores(Features, Protocol):
    """With the rewards too, which may depend on a prompt's other samples."""

    @property
    def rewards(self) -> Tensor: ...

    @property
    def group(self) -> Tensor: ...


def joined(columns: list) -> list | Tensor:
    if isinstance(columns[0], list):
        return list(chain(*columns))
    if columns[0].dim() == 1:
        return torch.cat(columns)
    width = max(column.shape[1] for column in columns)
    pads = [(0, 0) * (column.dim() - 2) + (0, width - column.shape[1]) for column in columns]
    return torch.cat(list(map(torch.nn.functional.pad, columns, pads, strict=True)))


def total(per_token: Tensor) -> Tensor:
    """Sum over tokens, in float64."""
    return per_token.sum(1, dtype=torch.float64)
