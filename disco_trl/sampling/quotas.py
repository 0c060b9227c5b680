"""Choose among samples so that each label has its count. Choices read labels alone, so within a label nothing changes.

Where a group has one prompt and one feature, a sample is kept if its label has room. That is exact, whatever the
labels' chances were. Otherwise it would leave the scarce labels to whichever prompts came last. So every prompt first
gets its rows from the target, and then rows of a label in surplus are drawn again for the same prompts. A prompt's
chance of a label moves as it would under the change of λ that gives those counts, to first order.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise, starmap

import numpy as np

from .samples import Sample

# Each round of redrawing tries this many times as hard as the last, for each row that is still in surplus.
_GROWTH = 1.5


@dataclass(frozen=True)
class Axis:
    """Labels of which a row has at most one: a label feature's, or the names of exclusive yes-or-no features.

    Attributes:
        feature: The label feature, if it is one.
        shares: Each label's low and high.
        closed: Whether other labels are forbidden.
    """

    feature: str | None
    shares: Mapping[str, tuple[float, float]]
    closed: bool

    @cached_property
    def names(self) -> list[str]:
        """For each place."""
        if self.feature is None:
            return [*self.shares, f"not {' or '.join(self.shares)}"]
        return [*(f"{self.feature}={label}" for label in self.shares), f"any other {self.feature}"]

    @cached_property
    def _places(self) -> dict[Hashable, int]:
        return {label: place for place, label in enumerate(self.shares)}

    def place(self, sample: Sample) -> int:
        """Of its label. All other labels share the last."""
        if self.feature is None:
            return next((place for place, name in enumerate(self.shares) if sample.features[name]), len(self.shares))
        return self._places.get(sample.features[self.feature], len(self.shares))


class Filling:
    """A group of equal prompts, whose rows are final as soon as they are taken.

    Args:
        open_rows: The rows that each prompt, by index, is to have.
        axes: At most one.
        bounds: The least and most rows for the axes' places in turn, `(2, places)`.
        seen: The texts that every group has taken, if none may repeat.

    Attributes:
        idle: The samples that were offered since one brought the group nearer to its counts.
        repeats: Those among them that only their text kept out.
        all_repeats: The same, since the start.
    """

    def __init__(
        self, open_rows: Counter[int], axes: Sequence[Axis], bounds: np.ndarray, seen: set[str] | None
    ) -> None:
        self.open, self.axes, self.seen = open_rows, axes, seen
        self.low, self.high = bounds
        self.counts, self.left = np.zeros_like(self.low), open_rows.total()
        self.idle = self.repeats = self.all_repeats = 0
        self._starts = np.cumsum([0, *(len(axis.names) for axis in axes)])
        self._short, self._effort = int(self.low.sum()), 1.0

    @property
    def done(self) -> bool:
        return not self.left

    def lacking(self) -> list[str]:
        names = [name for axis in self.axes for name in axis.names]
        return [
            f"{gap:,} of {name!r}"
            for name, gap in zip(names, (self.low - self.counts).tolist(), strict=True)
            if gap > 0
        ]

    def keep(self, sample: Sample) -> None:
        """Count a row, whether or not it fits."""
        places = self._places(sample)
        self._short -= int((self.counts[places] < self.low[places]).sum())
        self.counts[places] += 1
        self.left -= 1
        self.open[sample.index] -= 1
        if self.open[sample.index] <= 0:
            del self.open[sample.index]
        if self.seen is not None:
            self.seen.add(sample.text)

    def wanted(self, most: int, generator: np.random.Generator) -> Counter[int]:
        """How many samples of which prompts to offer next."""
        return Counter(dict.fromkeys(islice(self.open, 1), min(round(self.left * self._effort), most)))

    def offer(self, samples: list[Sample], generator: np.random.Generator) -> list[Sample]:
        """The samples that were taken."""
        taken = []
        for sample in samples:
            if self.open and self._fits(sample) and self._is_new(sample):
                taken.append(replace(sample, index=next(iter(self.open))))
                self.keep(taken[-1])
        self._note(len(samples), len(taken))
        return taken

    def finish(self) -> list[Sample]:
        """The rows that become final only now."""
        return []

    def _fits(self, sample: Sample) -> bool:
        return all(
            self.counts[place] < (self.high if self._short < self.left else self.low)[place]
            for place in self._places(sample)
        )

    def _is_new(self, sample: Sample) -> bool:
        repeated = self.seen is not None and sample.text in self.seen
        self.repeats += repeated
        self.all_repeats += repeated
        return not repeated

    def _places(self, sample: Sample) -> list[int]:
        return [start + axis.place(sample) for axis, start in zip(self.axes, self._starts.tolist(), strict=False)]

    def _note(self, offered: int, useful: int) -> None:
        self.idle, self.repeats = (0, 0) if useful else (self.idle + offered, self.repeats)
        self._effort = offered / useful if useful else min(2 * self._effort, 1e6)


class Balancing(Filling):
    """Any other group. Its rows are drafts, which a later sample of the same prompt may replace, until it is done."""

    def __init__(
        self, open_rows: Counter[int], axes: Sequence[Axis], bounds: np.ndarray, seen: set[str] | None
    ) -> None:
        super().__init__(open_rows, axes, bounds, seen)
        self._drafts: list[Sample] = []
        self._labels = np.zeros((self.left, len(axes)), dtype=int)
        # The drafts that are being drawn again, by prompt.
        self._doubted: dict[int, list[int]] = {}
        self._tries = 1.0

    @property
    def done(self) -> bool:
        return not (self.left or self._misses(self.counts).any())

    def wanted(self, most: int, generator: np.random.Generator) -> Counter[int]:
        found: Counter[int] = Counter()
        for index, rows in self.open.items():
            found[index] = min(round(rows * self._effort), most)
            if not (most := most - found[index]):
                break
        if self.left:
            return found
        spare, self._doubted = self._spare(), {}
        chances = (spare / self.counts.clip(min=1))[self._labels[: len(self._drafts)]].sum(1)
        if chances.any():
            size = min(round(max(self._misses(self.counts).sum() / 2, 1) * self._tries), most)
            for row in generator.choice(len(chances), size, p=chances / chances.sum()).tolist():
                self._doubted.setdefault(self._drafts[row].index, []).append(row)
            self._tries = min(self._tries * _GROWTH, 1e6)
        return Counter({index: len(rows) for index, rows in self._doubted.items()})

    def offer(self, samples: list[Sample], generator: np.random.Generator) -> list[Sample]:
        if self.left:
            taken = [sample for sample in samples if self.draft(sample)]
            self._note(len(samples), len(taken))
            return [replace(sample, draft=True) for sample in taken]
        before, taken = self._misses(self.counts).sum(), []
        pending = [(self._doubted[sample.index].pop(), sample) for sample in samples]
        # A move that only passes the surplus on to another label may lead to a prompt that can give the scarce one.
        for needed in (1, 0):
            pending, tried = [], pending
            for row, sample in tried:
                if self._gain(row, sample) < needed:
                    pending.append((row, sample))
                elif self._is_new(sample):
                    taken.append(replace(sample, draft=True, replaces=self._drafts[row].text))
                    self._swap(row, sample)
        self._note(len(samples), int(before - self._misses(self.counts).sum()))
        return taken

    def draft(self, sample: Sample) -> bool:
        """Take it, if its prompt has room."""
        if sample.index not in self.open or not self._is_new(sample):
            return False
        self._labels[len(self._drafts)] = self._places(sample)
        self._drafts.append(sample)
        self.keep(sample)
        return True

    def finish(self) -> list[Sample]:
        """If the counts were not reached, rows in surplus are left out, to leave room for those that are lacking."""
        if self.done:
            return self._drafts
        rows = []
        for sample, places in zip(self._drafts, self._labels, strict=False):
            crowds = self._gaps().max() > self.left and (self.counts[places] > self.low[places]).any()
            if crowds or (self.counts[places] > self.high[places]).any():
                self.counts[places] -= 1
                self.left += 1
            else:
                rows.append(sample)
        return rows

    def _gaps(self) -> np.ndarray:
        """The rows that each axis lacks."""
        return np.add.reduceat((self.low - self.counts).clip(min=0), self._starts[:-1])

    def _misses(self, counts: np.ndarray, places: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.maximum(self.low[places] - counts, counts - self.high[places]).clip(min=0)

    def _spare(self) -> np.ndarray:
        """The rows that each label should give up. With none over its range, any above its low may fill a gap."""
        spare = (self.counts - self.high).clip(min=0)
        for own in starmap(slice, pairwise(self._starts)):
            if not spare[own].any() and (self.counts[own] < self.low[own]).any():
                spare[own] = (self.counts - self.low)[own].clip(min=0)
        return spare

    def _gain(self, row: int, sample: Sample) -> int:
        """How much nearer to the counts the swap would bring the group; -1 also if it would change no label."""
        old, new = self._labels[row], np.array(self._places(sample))
        moved = old != new
        places, steps = np.concatenate([old[moved], new[moved]]), np.repeat([-1, 1], moved.sum())
        before = self._misses(self.counts[places], places)
        return int((before - self._misses(self.counts[places] + steps, places)).sum()) if before.any() else -1

    def _swap(self, row: int, sample: Sample) -> None:
        if self.seen is not None:
            self.seen.remove(self._drafts[row].text)
            self.seen.add(sample.text)
        self.counts[self._labels[row]] -= 1
        self._labels[row], self._drafts[row] = self._places(sample), sample
        self.counts[self._labels[row]] += 1
