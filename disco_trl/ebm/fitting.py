"""Draw pools until λ is known well enough, or say why it cannot be."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from tqdm.auto import tqdm

from ..maths.groups import index_of, members
from ..scorers.calling import text_of
from .boundaries import settle
from .drawing import blocks
from .fit import Precision
from .judging import DEPTH, Judgement, Tally, judge
from .population import Population, Prompts
from .proposal import Sampler
from .records import Drawn
from .search import Aim, Search, Weigh

if TYPE_CHECKING:
    from .target import Target

FIT_SAMPLES = 1024
# Unless a budget is given: the most draws to reach the goals at all, and to make them precise.
MAX_FIT_SAMPLES, MAX_PRECISE_SAMPLES = 131_072, 2_097_152
# Effective samples per group that give λ to about 0.3, and that a warm start can learn from.
GOOD_ESS, WORKABLE_ESS = 40.0, 6.0
# What a default fit spends on a precision that sampling may never ask for.
UNASKED_SAMPLES = 32_768
QUIET_SECONDS = 2
_PER_PROMPT, _PER_GROUP, _STAGES = 64, 8192, 3


class UnreachableError(ValueError):
    """No distribution near the model has the declared moments and constraints."""


class BudgetError(ValueError):
    """The precision that was asked for takes more draws than are allowed. The message says how many."""


class Fitter:
    """Fits groups in rounds of draws, which `drawn` counts.

    Without `num_samples`, `fit` goes on until λ is precise. Otherwise it goes on only while a pool is thin.
    """

    def __init__(
        self, target: "Target", num_samples: int | None = None, max_samples: int | None = None, seed: int = 0
    ) -> None:
        self.precise, num_samples = num_samples is None, FIT_SAMPLES if num_samples is None else num_samples
        if (least := min(num_samples, 1 if max_samples is None else max_samples)) < 1:
            raise ValueError(f"A fit needs at least one sample, not {least}.")
        self.target, self.num_samples, self.max_samples, self.seed = target, num_samples, max_samples, seed
        self.drawn, self.sampled_prompts = 0, False
        self._batches: list[Drawn] = []

    def fit(
        self, prompts: Prompts | Population, sampler: Sampler, adapt: Callable[[Drawn], Sampler] | None = None
    ) -> Drawn | None:
        """Fit the groups that have no λ yet, and store them in the target's report.

        `adapt` turns a thin pool into a better proposal for the next stage. A rough fit returns its last pool.
        """
        target, before = self.target, self.target.report
        groups = Population.of(target, prompts, self.seed).groups
        missing = {group: own for group, own in groups.items() if group not in before.groups}
        precision = dict.fromkeys(missing, Precision.for_rows(10_000 / len(groups))) if self.precise else {}
        try:
            searches = self._run(missing, sampler, precision, adapt=adapt)
        except BaseException:
            target.report = before
            raise
        target.populations = {**groups, **target.populations, **missing}
        if searches:
            self._warn(searches, refits=adapt is not None)
        return Drawn.join(self._batches) if self._batches else None

    def search(
        self,
        groups: Mapping[str, Population],
        sampler: Sampler,
        precision: Mapping[str, Precision],
        weigh: Weigh | None = None,
    ) -> dict[str, Search]:
        """Pools whose fits have each group's precision, or a `BudgetError`. The target is left as it is."""
        return self._run(groups, sampler, precision, weigh, strict=True)

    def judge(self, pool: Drawn) -> dict[str, Judgement]:
        """Fit each group of a pool that was drawn elsewhere."""
        index, groups = index_of(map(self.target.group_of, pool.prompts))
        whole, found = Tally.of(pool, pool.group), {}
        for group, rows in zip(groups, members(index), strict=True):
            tally = replace(whole[rows], slot=whole.slot[rows].unique(return_inverse=True)[1])
            found[group] = judge(self.target, tally, tally.untilted(self.target), float(not self.sampled_prompts))
        return found

    def _start(self, groups: Mapping[str, Population], weigh: Weigh | None) -> dict[str, Search]:
        by_prompt = self.target.declaration.moments_by == "prompt"
        prompts = max(self.num_samples // _PER_PROMPT // len(groups), 1 if by_prompt or len(groups) == 1 else 4)
        chosen = sum(min(prompts, len(population)) for population in groups.values())
        each = max(min(_PER_PROMPT, self.num_samples), self.num_samples // chosen)
        self._batches = []
        return {group: Search(self.target, own, prompts, each, weigh) for group, own in groups.items()}

    def _run(
        self,
        groups: Mapping[str, Population],
        sampler: Sampler,
        precision: Mapping[str, Precision],
        weigh: Weigh | None = None,
        adapt: Callable[[Drawn], Sampler] | None = None,
        strict: bool = False,
    ) -> dict[str, Search]:
        if not groups:
            return {}
        target, known, start, stage = self.target, self.target.report.groups, self.drawn, 0
        searches = self._start(groups, weigh)
        first = sum(int(search.wanted.sum()) for search in searches.values())
        floor = 16 * first if len(groups) > 1 else 0
        reach = max(self.max_samples or MAX_FIT_SAMPLES, floor)
        budget = max(self.max_samples or MAX_PRECISE_SAMPLES, floor)
        with tqdm(
            desc="Fitting λ", total=first, delay=QUIET_SECONDS, leave=False, disable=sampler.lm.world.rank > 0
        ) as bar:
            while active := [search for search in searches.values() if search.wanted.any()]:
                example = self._draw(active, sampler, bar, keep=not (self.precise or strict))
                spent, size = self.drawn - start, sum(search.size for search in searches.values())
                rules, unsure = (target.report.pinned, target.report.exhaustive), False
                if not known:
                    features = torch.cat([search.tally.features for search in searches.values()])
                    unsure = settle(target, features, example, finally_=2 * spent >= reach)
                changed = rules != (target.report.pinned, target.report.exhaustive)
                for group, search in searches.items():
                    if not (changed or search.wanted.any()):
                        continue
                    aim = Aim(
                        GOOD_ESS,
                        DEPTH,
                        precision.get(group, Precision()),
                        math.inf if strict else UNASKED_SAMPLES / len(groups),
                    )
                    if not target.steered or (adapt and size >= 4 * first):  # A trainer refits later.
                        aim = Aim(WORKABLE_ESS, depth=0)
                    search.update(aim, sampler.draws_from(target.reference) and not weigh)
                    if (search.judgement.problem or not strict) and search.size >= max(reach / len(groups), _PER_GROUP):
                        search.wanted.zero_()
                judged = {group: search.judgement for group, search in searches.items()}
                self._refuse({g: j for g, j in judged.items() if j.hopeless and not (unsure or strict)})
                if not strict:
                    fits = {group: judgement.fit for group, judgement in judged.items() if judgement.fit}
                    target.report = target.report.with_groups(fits)
                stuck = [judgement for judgement in judged.values() if judgement.problem]
                learnable = stuck and not unsure and all(j.fit for j in judged.values()) and _rare(stuck)
                if adapt and learnable and stage < _STAGES:
                    sampler, stage = adapt(Drawn.join(self._batches)), stage + 1
                    searches = self._start(groups, weigh)
                    continue
                wanted = sum(int(search.wanted.sum()) for search in searches.values())
                forecast = max(sum(search.forecast for search in searches.values()), spent + wanted)
                out = spent + wanted > (reach if len(stuck) == len(judged) else budget)
                if strict and wanted and not stuck and (out or forecast > 2 * budget):
                    raise BudgetError(_too_dear(searches, forecast, budget))
                if out:
                    break
                if wanted:
                    reason = max(searches.values(), key=lambda search: search.wanted.sum()).reason
                    bar.total = math.ceil(min(forecast, reach if stuck else budget))
                    bar.set_description(f"Fitting λ ({reason})", refresh=False)
        self._refuse({group: search.judgement for group, search in searches.items()})
        return searches

    def _draw(self, searches: list[Search], sampler: Sampler, bar: tqdm, keep: bool) -> Drawn:
        """Give each search what it wants, and return one of the samples."""
        slots = [torch.repeat_interleave(search.wanted) for search in searches]
        prompts = [search.prompts[i] for search, own in zip(searches, slots, strict=True) for i in own.tolist()]
        parts, slot = [], torch.cat(slots)
        for batch in blocks(self.target, prompts, sampler, self.seed, "fit", first=self.drawn):
            parts.append(Tally.of(batch, slot[: len(batch)]))
            slot, self._batches = slot[len(batch) :], self._batches + [batch] * keep
            bar.update(len(batch))
        self.drawn += len(prompts)
        sizes = list(map(len, slots))
        columns = (column.split(sizes) for column in Tally.join(parts).columns().values())
        for search, *own in zip(searches, *columns, strict=True):
            search.parts.append(Tally(*own))
        return batch[:1]

    def _refuse(self, judged: Mapping[str, Judgement]) -> None:
        for group, judgement in judged.items():
            if judgement.problem:
                raise UnreachableError(
                    f"{f'In group {group!r}: ' * bool(group)}{judgement.problem} Check the scorers and change the "
                    "goal, or pass a proposal that reaches further."
                )

    def _warn(self, searches: Mapping[str, Search], refits: bool) -> None:
        barren = [
            text_of(prompt.content)
            for search in searches.values()
            for prompt, depth in zip(search.prompts, search.judgement.depths.tolist(), strict=False)
            if not depth
        ]
        if barren:
            message = f"No sample met the constraints for {len(barren)} prompts, such as {barren[0][:60]!r}."
            warnings.warn(f"{message} The fit leaves them out.", stacklevel=4)
        least = min(self.target.report.groups[group].ess for group in searches)
        if self.target.steered and least < GOOD_ESS and not refits:
            message = f"λ rests on {least:.1f} effective samples, too few to trust."
            warnings.warn(f"{message} Raise max_samples, or pass a proposal nearer to the target.", stacklevel=4)


def _rare(judged: list[Judgement]) -> bool:
    """Whether these pools hold enough to learn from, but so little that a tuned proposal would do far better."""
    return all(j.fit and WORKABLE_ESS <= j.support.sum() <= j.fit.samples / 8 for j in judged)


def _too_dear(searches: Mapping[str, Search], forecast: float, budget: int) -> str:
    group, search = max(searches.items(), key=lambda pair: pair[1].forecast)
    return (
        f"Making the moments precise would take about {forecast:,.0f} draws, and {budget:,} are allowed: "
        f"{f'in group {group!r}, ' * bool(group)}{search.reason}. Set max_fit_samples to {2 * forecast:.0f}, ask for "
        "fewer completions, or train a policy and sample with that as the proposal."
    )
