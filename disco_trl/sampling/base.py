"""What every way of sampling from a target shares."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch

from ..ebm.listed_fit import from_list
from ..ebm.population import STREAM_ROWS, Population, count_of
from ..ebm.proposal import AnyProposal, PendingSampler, Recipe, as_sampler
from ..ebm.records import Scored
from ..ebm.steered import ready
from ..ebm.target import Target
from ..kinds import Prompts, Record
from ..lm.prompts import Prompt, as_rows
from .samples import Request, Sample, Samples
from .selection import Selection
from .summary import Summary
from .supply import Supply


class TargetSampler:
    """A subclass defines `_stream` and `method`."""

    method: str
    # The draws that choosing and learning the proposal took, until a stream has reported them.
    overhead = 0

    def __init__(self, target: Target, proposal: AnyProposal = None, max_fit_samples: int | None = None) -> None:
        if target.keeps_best:
            target.require_score()
        self.target, self.sampler = target, as_sampler(proposal, target.reference)
        self.max_fit_samples = max_fit_samples
        self.diagnostics: Record = {}

    def sample(
        self,
        n: int,
        prompts: Prompts = None,
        acceptance_rate: float | None = None,
        max_tvd: float | None = None,
        **options: Any,
    ) -> Samples:
        """`n` completions per prompt. The arguments are those of `stream`."""
        return Samples.of(list(self.stream(n, prompts, acceptance_rate, max_tvd, **options)), self.diagnostics)

    def stream(
        self,
        n: int,
        prompts: Prompts = None,
        acceptance_rate: float | None = None,
        max_tvd: float | None = None,
        *,
        quota: bool = False,
        unique: bool = False,
        calibration_samples: int | None = None,
        max_samples: int | None = None,
        earlier: Sequence[Sample] = (),
        drafts: bool = False,
        seed: int | None = None,
    ) -> Iterator[Sample]:
        """Yield samples as they are accepted. `self.diagnostics` is complete once the stream ends.

        With neither a rate nor a TVD, the samples have the declared moments: the bias of each is under a twenty-fifth
        of its feature's deviation, or under the sampling noise of the completions asked for. The target's λ is refined
        first if it is too rough for that. What the budgets cannot buy raises `BudgetError`. `SMC` also keeps its
        estimate of the distance from p under 0.05.

        Args:
            n: Completions per prompt.
            prompts: Strings, chats, rows or a dataset. None means unconditional generation.
            acceptance_rate: The share of the proposal's samples to keep, whatever that does to the moments.
            max_tvd: The largest total variation distance from p to allow, λ's error included.
            quota: Give each label exactly its share of the rows, in each group of `moments_by` or else over all the
                prompts. Every prompt keeps its `n` rows. The target need not have been fitted.
            unique: Draw again when a completion repeats any other. The likeliest texts then get less than their due.
            calibration_samples: Each prompt's first pool for setting κ. None means 256, or from 8 among many prompts.
            max_samples: The most draws per prompt after calibration. None means 2,000 for each one wanted.
            earlier: What an interrupted stream of the same request has yielded. Only the rest is drawn.
            drafts: A quota over several prompts settles its rows only at the end. Yield its progress too, as samples
                marked `draft`, to be passed back in `earlier`.
            seed: Fixes the samples. None takes one from torch's generator.
        """
        budgets = calibration_samples, max_samples, self.max_fit_samples
        request = Request(n, acceptance_rate, max_tvd, *budgets, self._seed(seed))
        if not quota:
            self._require_fit()
        if not (quota or unique):
            return self._reported(self._stream(request, prompts, earlier))
        found = Selection(self, request, prompts, quota, unique).run(earlier)
        return self._reported(sample for sample in found if drafts or not sample.draft)

    def _reported(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        yield from samples
        self.diagnostics |= {"method": self.method, "drawn": self.diagnostics["drawn"] + self.overhead}
        self.overhead = 0

    def _stream(self, request: Request, prompts: Prompts, earlier: Sequence[Sample]) -> Iterator[Sample]:
        """Yield the completions that `earlier` lacks, and then set `diagnostics`."""
        raise NotImplementedError

    def _open(self, prompts: Prompts, seed: int) -> tuple[Population, Iterable]:
        """Ready the proposal for these prompts. Returns them, or a stream's first, and then all of their rows."""
        self._require_fit()
        head = rows = as_rows(prompts)
        if count_of(rows) is None:  # A stream may not be read twice.
            head = list(islice(rest := iter(rows), STREAM_ROWS))
            rows = chain(head, rest)
        asked = Population.of(self.target, head, seed)
        recipe = self.sampler.recipe if isinstance(self.sampler, PendingSampler) else Recipe()
        before, self.sampler = recipe.drawn, ready(self.sampler, self.target, asked, seed)
        self.overhead += recipe.drawn - before
        self.sampler = from_list(self.sampler, self.target, asked, seed)
        return asked, rows

    def _blocks(self, rows: Iterable, size: int) -> Iterator[dict[int, Prompt]]:
        numbered = enumerate(rows)
        while block := dict(islice(numbered, size)):
            yield dict(zip(block, self.target.reference.encode(block.values()), strict=True))

    def _supply(self, request: Request, population: Population, prompts: list[Prompt]) -> Supply:
        """For `quota` and `unique`. `prompts` are the population's, in the order given."""
        return Supply(self, request, prompts)

    def _require_fit(self) -> None:
        if not self.target.declaration.moment_columns:  # Rows that bring their goals are fitted as they are met.
            self.target.require_fit()

    def _samples(self, indices: list[int], batch: Scored, summary: Summary) -> list[Sample]:
        columns = batch.completions, [[] for _ in indices] if self.target.reference.served else batch.completion_ids
        samples = [
            Sample(index, prompt.asked, completion, ids, values, prompt.columns)
            for index, prompt, completion, ids, values in zip(
                indices, batch.prompts, *columns, self.target.readable(batch), strict=True
            )
        ]
        for sample in samples:
            summary.add(sample)
        return samples

    def _seed(self, seed: int | None) -> int:
        return self.sampler.lm.world.gather(lambda: int(torch.randint(2**31, ())))[0] if seed is None else seed
