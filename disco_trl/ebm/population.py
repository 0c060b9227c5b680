"""The prompts that a moment is an average over, in a random order and encoded only as far as they are needed."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from ..kinds import Prompts
from ..lm.prompts import Prompt, as_row, as_rows

if TYPE_CHECKING:
    from .target import Target


# How far we read a stream, which may never end.
STREAM_ROWS = 10_000
MAX_GROUPS = 10_000
# Rows that bring their own goals are fitted only when they are met, so there can be more of them.
MAX_ROW_GOALS = 1_000_000


@dataclass(frozen=True, eq=False)
class Population:
    """Rows `order` of `source`. A prompt that occurs twice counts twice. If `endless`, they start a longer stream."""

    target: Target
    source: Sequence
    order: Sequence[int]
    endless: bool
    _encoded: list[Prompt] = field(default_factory=list)

    @classmethod
    def of(cls, target: Target, prompts: Prompts | Population, seed: int = 0) -> Population:
        if isinstance(prompts, Population):
            return prompts
        rows = as_rows(prompts)
        complete = count_of(rows) is not None
        source = rows if complete else list(islice(rows, STREAM_ROWS))
        if not len(source):
            raise ValueError("There are no prompts. For unconditional generation, pass none at all.")
        order = np.random.default_rng(abs(seed)).permutation(len(source)).tolist()
        return cls(target, source, order, not complete and len(source) == STREAM_ROWS)

    def __len__(self) -> int:
        return len(self.order)

    def take(self, count: int) -> list[Prompt]:
        """The first `count` prompts, or all."""
        new = self.order[len(self._encoded) : count]
        self._encoded.extend(self.target.reference.encode(self.source[index] for index in new))
        return self._encoded[:count]

    def head(self, count: int) -> Population:
        """Only the first `count` prompts."""
        return Population(self.target, self.source, self.order[:count], self.endless)

    def share(self, count: int) -> float:
        """The share of all prompts that the first `count` are."""
        return 0.0 if self.endless else min(count / len(self), 1.0)

    def cycle(self, samples: int, start: int = 0) -> list[Prompt]:
        """A prompt for each of `samples` or a few more: all equally often, or else those that follow `start`."""
        if samples >= len(self):
            return self.take(len(self)) * math.ceil(samples / len(self))
        prompts = self.take(start + samples)
        return [prompts[index % len(prompts)] for index in range(start, start + samples)]

    @cached_property
    def groups(self) -> Mapping[str, Population]:
        """By `moments_by`, in order of first appearance. Without it there is one group, named `""`."""
        column = self.target.declaration.moments_by
        if column is None:
            return {"": self}
        ranks, found = {index: rank for rank, index in enumerate(self.order)}, defaultdict(list)
        most = MAX_ROW_GOALS if self.target.declaration.moment_columns else MAX_GROUPS
        goals: dict = {}
        # A dataset is much quicker to go through than to index.
        rows = enumerate(self.source) if len(self) == len(self.source) else ((i, self.source[i]) for i in sorted(ranks))
        for index, row in rows:
            prompt = self._unencoded(row)
            group, own = self.target.group_of(prompt), self.target.within(prompt, index + 1).declaration.row_goals
            found[group].append(index)
            if goals.setdefault(group, own) != own:
                raise ValueError(
                    f"Rows {found[group][0] + 1} and {index + 1} have the same {column}, {group[:60]!r}, but different "
                    "goals. Give them one goal, or make them differ."
                )
            if len(found) > most:
                raise ValueError(f"moments_by={column!r} makes over {most} groups. Group by a coarser column.")
        orders = {group: sorted(own, key=ranks.__getitem__) for group, own in found.items()}
        return {group: Population(self.target, self.source, order, self.endless) for group, order in orders.items()}

    @property
    def first(self) -> Prompt:
        """Enough of its first prompt to find that one's group and goals."""
        return self._unencoded(self.source[self.order[0]])

    def _unencoded(self, row: object) -> Prompt:
        """Enough of a prompt to name its group, without the cost of tokenising it."""
        if isinstance(row, Prompt) or "prompt" not in as_row(row):
            return self.target.reference.encode([row])[0]
        return Prompt((), as_row(row)["prompt"], as_row(row))


def count_of(rows: object) -> int | None:
    """None for a stream."""
    indexed = hasattr(rows, "__getitem__") and not hasattr(rows, "set_epoch")
    return len(rows) if indexed and isinstance(rows, Sized) else None
