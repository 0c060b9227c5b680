"""Goals that only an infinite λ would meet, and which therefore forbid samples as a constraint does.

A rare count looks binary until a sample holds it twice, and rare features look exclusive until they meet. So either
is believed only once the pool should have shown the contrary several times.
"""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from .records import Scored

if TYPE_CHECKING:
    from .target import Target

# The expected number of counterexamples at which seeing none settles the matter.
_CONVINCING = 4
# A goal of 0 is a bound unless the feature can be negative. This many positive values, or samples, show that.
_POSITIVES, _SAMPLES = 24, 8192
# Shares may miss a sum of 1 by this much, as when a sixth is typed 0.167.
_ROUNDING = 0.005


def is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def is_surely_binary(values: Tensor) -> bool:
    """Whether a count with as many ones would have shown some twos."""
    return is_binary(values) and float(values.sum()) ** 2 / (2 * len(values)) >= _CONVINCING


def settle(target: Target, features: Tensor, example: Scored, last_chance: bool) -> bool:
    """Record in the target's report what the pool shows. Returns whether more samples are needed to tell.

    Args:
        target: A target whose first fit is under way.
        features: Of the whole pool.
        example: Any sample, on which a scorer can show the type of what it returns.
        last_chance: No more samples will be drawn for this, so take the pool at its word.
    """
    columns, unsure = dict(zip(target.declaration.features, features.T, strict=True)), False

    def believed(sure: bool, assumption: str) -> bool:
        nonlocal unsure
        if last_chance and not sure:
            warnings.warn(f"On {len(features)} samples, {assumption}", stacklevel=5)
        unsure |= not (sure or last_chance)
        return sure or last_chance

    pinned = dict(target.report.pinned)
    steered = [name for name in target.steered if name in columns]  # What shares forbid is declared, not found.
    for name in steered:
        values, (low, high) = columns[name], target.declaration.moments[name]
        if high == 0 and values.min() == 0:
            seen = int(values.count_nonzero()) >= _POSITIVES or len(values) >= _SAMPLES
            if believed(seen or last_chance or target.returns_booleans(name, example), ""):
                pinned[name] = 0.0
        elif low >= 1 and is_binary(values) and values.any():
            sure = is_surely_binary(values) or target.returns_booleans(name, example)
            advice = "If it is a count, pass a proposal that reaches 2. If not, have it return booleans."
            if believed(sure, f"{name!r} was only 0 or 1, so it is taken to be binary. {advice}") and low == 1:
                pinned[name] = 1.0
    target.report = replace(target.report, pinned=pinned)

    shares = {name: target.declaration.moments[name][0] for name in steered if is_binary(columns[name])}
    taken = {name for family in target.report.exhaustive for name in family}
    for family in _families({name: low for name, low in shares.items() if 0 < low < 1 and name not in taken}, columns):
        counts = [float(columns[name].sum()) for name in family]
        if sum(counts) == len(features) and abs(sum(shares[name] for name in family) - 1) < 1e-9:
            continue  # There is nothing else to forbid.
        meetings = (sum(counts) ** 2 - sum(count**2 for count in counts)) / (2 * len(features))
        assumption = f"{list(family)} never occurred together, so every completion will have exactly one of them."
        if believed(meetings >= _CONVINCING or sum(counts) == len(features), assumption):
            target.report = replace(target.report, exhaustive=(*target.report.exhaustive, family))
    return unsure


def _families(shares: dict[str, float], columns: dict[str, Tensor]) -> list[tuple[str, ...]]:
    """Sets of features that occurred, never two in one sample, and whose shares sum to 1."""
    left, found = [name for name in shares if columns[name].any()], []
    while sum(shares[name] for name in left) >= 1 - _ROUNDING:
        first, *left = left
        family, occurs, total = [first], columns[first], shares[first]
        for name in left:
            if total + shares[name] <= 1 + _ROUNDING and not (occurs * columns[name]).any():
                family, occurs, total = [*family, name], occurs + columns[name], total + shares[name]
        if len(family) > 1 and total >= 1 - _ROUNDING:
            found.append(tuple(family))
            left = [name for name in left if name not in family]
    return found
