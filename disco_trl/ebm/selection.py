"""Choose which of many prompts to spend a pool of samples on."""

import random
from collections import defaultdict
from collections.abc import Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

from ..lm.prompts import Prompt, as_row, as_rows

if TYPE_CHECKING:
    from .target import Target

# How far we read a stream, which may never end.
STREAM_ROWS = 10_000
MAX_GROUPS = 10_000


def select_prompts(target: "Target", prompts: Any, wanted: int, seed: int) -> tuple[dict[str, list[Prompt]], bool]:
    """About `wanted` random prompts by group, at least one from each, and whether any were left out."""
    rows, column = as_rows(prompts), target.declaration.moments_by
    complete = isinstance(rows, Sized) and hasattr(rows, "__getitem__") and not hasattr(rows, "set_epoch")
    source: Any = rows if complete else list(islice(rows, STREAM_ROWS))
    if not len(source):
        raise ValueError("There are no prompts. For unconditional generation, pass none at all.")
    indices: dict[str, Any] = {"": range(len(source))}
    if column is not None:
        indices = defaultdict(list)
        for index, row in enumerate(source):
            indices[target.group_of(_unencoded(target, row))].append(index)
            if len(indices) > MAX_GROUPS:
                raise ValueError(f"moments_by={column!r} makes over {MAX_GROUPS} groups. Group by a coarser column.")
    each, generator = max(wanted // len(indices), 1 if column == "prompt" else 4), random.Random(seed)
    chosen = {
        group: target.reference.encode(source[index] for index in sorted(generator.sample(own, min(each, len(own)))))
        for group, own in indices.items()
    }
    return chosen, sum(map(len, chosen.values())) < len(source)


def _unencoded(target: "Target", row: Any) -> Prompt:
    """Enough of a prompt to name its group, without the cost of tokenising it."""
    if isinstance(row, Prompt) or "prompt" not in as_row(row):
        return target.reference.encode([row])[0]
    return Prompt((), as_row(row)["prompt"], as_row(row))
