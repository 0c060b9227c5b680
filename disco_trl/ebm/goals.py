"""Read a goal as people write it: a mean, a range, or shares by label."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from ..kinds import Fields, ScorerFunction
from ..scorers.base import suggestion
from ..scorers.labels import JOIN, known_labels, spare_labels

# Infinities stand for open sides.
type Range = tuple[float, float]
type Shares = dict[str, Range]

MAX_LABELS = 10_000
# Shares may miss a sum of 1 by half of their last digit each, but within these bounds.
_LEAST_ROUNDING, _MOST_ROUNDING = 0.005, 0.03
_NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?)\s*([%％]?)")
# "Yes: 35%; No: 0,65". A comma between digits belongs to the number.
_PAIR = re.compile(r"([^:=]+)[:=]\s*([\d.,]*\d\s*[%％]?)\s*(?:[;|\n,]\s*|$)")


def read_goal(where: str, goal: object, scorer: ScorerFunction, row: Fields | None = None) -> Range | Shares:
    """`where` starts an error's sentence, and `row` holds the columns on which the scorer's labels may depend."""
    goal, known = _unpacked(where, goal), known_labels(scorer, row)
    if isinstance(goal, str) and goal.casefold() == "uniform":
        if not known:
            raise ValueError(
                f"{where} is 'uniform', but the scorer has no fixed list of labels. Give each label's share, or for "
                "options from a column, put the goal in a column too and name it in moment_columns."
            )
        goal = dict.fromkeys(known, 1 / len(known))
    elif known and isinstance(goal, list | tuple) and len(goal) == len(known):
        goal = dict(zip(known, goal, strict=True))
    if isinstance(goal, Mapping):
        return _shares(where, goal, known, spare_labels(scorer, row))
    if known:
        raise ValueError(
            f"{where} is {goal!r}, but that feature has {len(known)} labels. Give 'uniform', or shares such as "
            f"{{{known[0]!r}: 0.5}}."
        )
    return _range(where, goal)


def is_whole(shares: Shares) -> bool:
    """Whether the shares leave nothing for any other label."""
    return sum(max(low, 0) for low, _ in shares.values()) >= 1 - 1e-9


def plain(goal: Range | Shares) -> list | dict:
    """As JSON holds it."""
    if isinstance(goal, dict):
        return {label: plain(share) for label, share in goal.items()}
    return [side if math.isfinite(side) else None for side in goal]


def _unpacked(where: str, goal: Any) -> object:
    """A cell of text may hold JSON, or pairs of a label and its share."""
    if not isinstance(goal, str):
        return goal.tolist() if hasattr(goal, "tolist") else goal
    text = goal.strip()
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} is not valid JSON ({error}): {text[:80]!r}.") from error
    pairs, position = [], 0
    while found := _PAIR.match(text, position):
        pairs.append((found[1].strip(), found[2]))
        position = found.end()
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"{where} names a label twice: {text[:80]!r}.")
    return dict(pairs) if pairs and position == len(text) else text


def _number(where: str, value: object, is_share: bool) -> float | None:
    """None if it is not one."""
    if isinstance(value, Real):
        return float(value) if value == value else None
    if not (isinstance(value, str) and (found := _NUMBER.fullmatch(value.strip()))):
        return None
    if not is_share and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", found[1]):
        both = f"{found[1].replace(',', '')} or {found[1].replace(',', '.')}"
        raise ValueError(f"{where} is {value!r}, which could be {both}. Write the one that you mean.")
    number = float(found[1].replace(",", "."))
    return round(number / 100, 15) if found[2] else number


def _range(where: str, goal: object, is_share: bool = False) -> Range:
    sides: list = list(goal) if isinstance(goal, list | tuple) else [goal, goal]
    opens = zip(sides, (-math.inf, math.inf), strict=False)
    read = [end if side is None else _number(where, side, is_share) for side, end in opens]
    if len(sides) != 2 or all(side is None for side in sides) or read[0] is None or read[1] is None:
        raise ValueError(f"{where} is a number or (low, high), with None for an open side, not {goal!r}.")
    low, high = read[0], read[1]
    if low > high or low == math.inf or high == -math.inf:
        raise ValueError(f"{where} cannot be met. No mean is at least {low} and at most {high}.")
    return low, high


def _cells(table: Mapping, start: str = "") -> Iterator[tuple[str, object]]:
    """A `Joint`'s table is nested, or has pairs as keys. A dataset gives None for the labels of its other rows."""
    for key, share in table.items():
        label = start + (JOIN.join(map(str, key)) if isinstance(key, tuple) else str(key))
        if isinstance(share, Mapping):
            yield from _cells(share, label + JOIN)
        elif share is not None:
            yield label, share


def _shares(where: str, table: Mapping, known: list[str] | None, spare: list[str]) -> Shares:
    cells, possible = list(_cells(table)), {*(known or ()), *spare}
    if not 0 < len(cells) <= MAX_LABELS:
        raise ValueError(f"{where} has {len(cells)} shares. It needs from 1 to {MAX_LABELS}.")
    spellings, shares = {label.casefold(): label for label in [*spare, *(known or ())]}, {}
    for label, share in cells:
        if known and label not in possible:
            if label.strip().casefold() not in spellings:
                raise ValueError(f"{where} names {label!r}, which the scorer never gives. {suggestion(label, known)}")
            label = spellings[label.strip().casefold()]
        if label in shares:
            raise ValueError(f"{where} names {label!r} twice.")
        shares[label] = _range(f"{where}, for {label!r},", share, is_share=True)
    # Percentages without their sign are told by their sum.
    in_percent = abs(sum(low for low, _ in shares.values()) - 100) <= 100 * _MOST_ROUNDING + 1e-9
    if in_percent and not re.search("[%％]", str([share for _, share in cells])):
        shares = {label: (round(low / 100, 15), round(high / 100, 15)) for label, (low, high) in shares.items()}
    for (label, goal), (_, typed) in zip(shares.items(), cells, strict=True):
        if any(math.isfinite(side) and not 0 <= side <= 1 for side in goal):
            raise ValueError(
                f"{where}, for {label!r}, is {typed!r}. A share is from 0 to 1, or a percentage. Percentages need "
                "their % unless they sum to 100."
            )
    return _summed(where, shares, known, spare)


def _summed(where: str, shares: Shares, known: list[str] | None, spare: list[str]) -> Shares:
    """With rounding undone, or an error if no distribution has these shares."""
    lows = [max(low, 0.0) for low, _ in shares.values()]
    least, most = math.fsum(lows), math.fsum(min(high, 1.0) for _, high in shares.values())
    digit = 0.01 if all(abs(100 * low - round(100 * low)) < 1e-9 for low in lows) else 0.001
    rounding = min(max(digit * len(shares) / 2, _LEAST_ROUNDING), _MOST_ROUNDING) + 1e-9
    if least > 1 + rounding:
        raise ValueError(f"{where} has shares that sum to {least:.1%}, which is more than rounding explains.")
    if least >= 1 - 1e-9 or (least == most and least >= 1 - rounding):
        whole = least if abs(least - 1) > 1e-9 else 1.0
        return {label: (low / whole, low / whole) for label, low in zip(shares, lows, strict=True)}
    if known and shares.keys() >= set(known) and most < 1 - 1e-9:
        rest = f" If the rest is for other replies, give {spare[0]!r} that share." if spare else ""
        raise ValueError(f"{where} names every label, but its shares sum to only {most:.1%}.{rest}")
    return shares
