"""Samples on demand, for a selection that learns only as it goes how many it needs."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..kinds import Record
from ..lm.prompts import Prompt
from .plan import MOST_DRAWS
from .samples import Request, Sample

if TYPE_CHECKING:
    from .base import TargetSampler


class Supply:
    """Asks any sampler afresh each time. A sampler may have its own, which is set up once.

    Attributes:
        drawn: By prompt, the draws that were made for samples.
        spent: The prompts that have used up their budget.
    """

    def __init__(self, sampler: TargetSampler, request: Request, prompts: list[Prompt]) -> None:
        self.sampler, self.request, self.prompts = sampler, request, prompts
        self.drawn: Counter[int] = Counter()
        self.spent: set[int] = set()
        self._rows: dict[int, Record] = {}
        self._all_draws = 0

    @property
    def overhead(self) -> int:
        """The other draws."""
        return self._all_draws - self.drawn.total()

    def take(self, wanted: Mapping[int, int], seed: int, whole: bool) -> list[Sample]:
        """So many samples of each prompt, by index. There may be fewer if it is `spent`, or if not `whole`."""
        samples, most = [], self.request.max_samples or MOST_DRAWS * (self.request.n + 10)
        for count in set(wanted.values()):
            indices = [index for index, own in wanted.items() if own == count]
            request = replace(self.request, n=count, seed=seed + count)
            with warnings.catch_warnings():  # These are about this part alone.
                warnings.filterwarnings("ignore", r".*(in these completions|prompts have fewer than)")
                found = list(self.sampler._stream(request, [self.prompts[index] for index in indices], ()))
            samples += [replace(sample, index=indices[sample.index]) for sample in found]
            self._all_draws += self.sampler.diagnostics["drawn"]
            for index, row in zip(indices, self.sampler.diagnostics["per_prompt"], strict=True):
                self._rows.setdefault(index, row)
                self.drawn[index] += row["drawn"]
                if row["accepted"] < count or self.drawn[index] >= most:
                    self.spent.add(index)
        return samples

    def describe(self, index: int) -> Record:
        """The estimates for a prompt that has been drawn for, as in `per_prompt`."""
        return self._rows[index]
