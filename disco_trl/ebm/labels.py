"""How labels sit among numbers.

A label feature has one column in a batch, which holds a hash of the label, so that processes agree on it without
talking and a thousand labels take no more room than one. A label's share is the mean of its *indicator*, a 0/1 column
that is made only when it is asked for.
"""

from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b

import torch
from torch import Tensor


def indicator(feature: str, label: str) -> str:
    """The name under which a label's share is fitted, logged and judged."""
    return f"{feature}={label}"


@lru_cache(maxsize=1 << 16)
def code(label: str) -> float:
    """52 bits, which a float64 holds exactly."""
    return float(int.from_bytes(blake2b(label.encode(errors="replace"), digest_size=7).digest()) >> 4)


def codes(labels: Iterable[str]) -> Tensor:
    return torch.tensor([code(label) for label in labels], dtype=torch.float64)


def positions(column: Tensor, labels: list[str]) -> Tensor:
    """Each sample's place among the labels, or their number if it has another."""
    if not labels:
        return torch.zeros(len(column), dtype=torch.long)
    ordered, order = codes(labels).sort()
    nearest = torch.searchsorted(ordered, column.contiguous()).clamp(max=len(labels) - 1)
    return torch.where(ordered[nearest] == column, order[nearest], len(labels))
