"""Draw pools until λ is known well enough, or say why it cannot be."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..kinds import Prompts
from ..lm.prompts import Prompt
from ..maths.groups import index_of, members
from ..scorers.calling import text_of
from .boundaries import settle
from .drawing import blocks
from .fit import GroupFit, Precision
from .judging import DEPTH, Judgement, Tally, judge, lone_label_feature
from .listed_fit import fit_listed
from .listing import listed_feature
from .population import Population
from .proposal import Sampler
from .records import Drawn
from .search import Aim, Search, Weigh
from .steered import masked, ready

if TYPE_CHECKING:
    from .target import Target

type Searches = Mapping[str, Search]

FIT_SAMPLES = 1024
# Unless a budget is given: the most draws to reach the goals at all, and to make them precise.
MAX_FIT_SAMPLES, MAX_PRECISE_SAMPLES = 131_072, 4_194_304
# Effective samples per group that give λ to about 0.3, and that a warm start can learn from.
GOOD_ESS, WORKABLE_ESS = 40.0, 6.0
# What a default fit spends on a precision that sampling may never ask for.
UNASKED_SAMPLES = 32_768
# A label that so many draws have not shown needs a proposal, not more of them.
_FOR_LABELS, _PER_LABEL = 8192, 128
# Where answers are listed, draws serve only for other spellings, and a fit starts with this share of its usual pool.
_FOR_UNLISTED = 1 / 16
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
        self, target: Target, num_samples: int | None = None, max_samples: int | None = None, seed: int = 0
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
        population = Population.of(target, prompts, self.seed)
        groups = population.groups
        missing, self._batches = {group: own for group, own in groups.items() if not target.is_fitted(own.first)}, []
        try:
            if missing and listed_feature(target) and sampler.draws_from(target.reference):
                self._fit_listed(missing)
            elif missing:
                sampler = ready(sampler, target, population, self.seed)
                self._warn(self._fit(missing, sampler, adapt), refits=adapt is not None)
        except BaseException:
            target.report = before
            raise
        target.populations = {**groups, **target.populations, **missing}
        return Drawn.join(self._batches) if self._batches else None

    def fit_in_passing(self, prompts: list[Prompt], sampler: Sampler) -> None:
        """Fit the rows that have no λ yet, on a few times `num_samples` at most, for a step that cannot wait or fail.

        A row whose goals those samples do not reach gets the nearest λ, and one with no passing sample gets none.
        """
        target = self.target
        if not (new := [prompt for prompt in dict.fromkeys(prompts) if not target.is_fitted(prompt)]):
            return
        searches = self._start(Population.of(target, new, self.seed).groups)
        each = 4 * _wanted(searches) // len(searches)
        budget = _Budget(2 * each * len(searches), 2 * each * len(searches), each)
        with _progress(sampler) as bar:
            while self._draw(searches, sampler, budget, bar, keep=False):
                for search in searches.values():
                    search.update(Aim(WORKABLE_ESS, depth=0), sampler.draws_from(target.reference), each)
        fits = {
            group: search.judgement.fit or GroupFit.untilted(search.target.steered, search.target.declaration.row_goals)
            for group, search in searches.items()
        }
        target.report = target.report.with_groups(fits)

    def search(
        self,
        groups: Mapping[str, Population],
        sampler: Sampler,
        precision: Mapping[str, Precision],
        weigh: Weigh | None = None,
    ) -> Searches:
        """Pools whose fits have each group's precision, or a `BudgetError`. The target is left as it is."""
        if not groups:
            return {}
        sampler = ready(sampler, self.target, next(iter(groups.values())), self.seed)
        searches, from_base = self._start(groups, weigh), sampler.draws_from(self.target.reference) and not weigh
        budget = self._budget(searches)
        with _progress(sampler) as bar:
            while self._draw(searches, sampler, budget, bar, keep=False):
                for group, search in searches.items():
                    search.update(Aim(GOOD_ESS, DEPTH, precision[group], math.inf), from_base, budget.each)
                forecast = sum(search.forecast for search in searches.values())
                if forecast < math.inf and (forecast > 2 * budget.most or not budget.allows(searches)):
                    raise BudgetError(_too_dear(searches, max(forecast, budget.needed(searches)), budget.most))
        _refuse(searches)
        return searches

    def judge(self, pool: Drawn) -> dict[str, Judgement]:
        """Fit each group of a pool that was drawn elsewhere."""
        index, groups = index_of(map(self.target.group_of, pool.prompts))
        whole, found = Tally.of(pool, pool.group), {}
        for group, rows in zip(groups, members(index), strict=True):
            # A prompt that was drawn several times as often as the others is that many of the dataset's rows.
            slot, counts = whole.slot[rows].unique(return_inverse=True, return_counts=True)[1:]
            copies = (counts / counts.min()).round().long()
            for own, first, count in zip(members(slot), copies.cumsum(0) - copies, copies, strict=True):
                slot[own] = first + torch.arange(len(own)) % count
            tally, sizes = replace(whole[rows], slot=slot), counts / copies
            complete = not self.sampled_prompts and sizes.max() < 1.25 * sizes.min()
            within = self.target.within(pool.prompts[int(rows[0])])
            found[group] = judge(within, tally, tally.untilted(within), float(complete))
        return found

    def _fit_listed(self, groups: Mapping[str, Population]) -> None:
        first = math.ceil(self.num_samples * _FOR_UNLISTED * (4 if self.precise else 1))
        most = self.max_samples or (UNASKED_SAMPLES if self.precise else self.num_samples)
        found, drawn = fit_listed(self.target, groups, first, most, Precision.for_rows(math.inf), self.seed)
        _refuse_judged(found)
        self.drawn += drawn
        self.target.report = self.target.report.with_groups({g: own.fit for g, own in found.items() if own.fit})

    def _fit(
        self, groups: Mapping[str, Population], sampler: Sampler, adapt: Callable[[Drawn], Sampler] | None
    ) -> Searches:
        target, searches, stage = self.target, self._start(groups), 0
        budget, first, is_first_fit = self._budget(searches), _wanted(searches), not target.report.groups
        precision = Precision.for_rows(10_000 / len(groups)) if self.precise else Precision()
        with _progress(sampler) as bar:
            while example := self._draw(searches, sampler, budget, bar, keep=not self.precise):
                rules, unsure = (target.report.pinned, target.report.exhaustive), False
                if is_first_fit:
                    features = torch.cat([search.tally.features for search in searches.values()])
                    unsure = settle(target, features, example, last_chance=2 * budget.spent >= budget.reach)
                aim = Aim(GOOD_ESS, DEPTH, precision, UNASKED_SAMPLES / len(groups))
                free = not any(search.target.steered for search in searches.values())
                if free or (adapt and sum(search.size for search in searches.values()) >= 4 * first):
                    aim = Aim(WORKABLE_ESS, depth=0)  # A trainer refits later.
                changed = rules != (target.report.pinned, target.report.exhaustive)
                for search in searches.values():
                    search.update(aim, sampler.draws_from(target.reference), budget.each, changed)
                _refuse({group: s for group, s in searches.items() if s.judgement.hopeless and not unsure})
                fits = {group: s.judgement.fit for group, s in searches.items() if s.judgement.fit}
                target.report = target.report.with_groups(fits)
                if adapt and not unsure and stage < _STAGES and len(fits) == len(groups) and _rare(searches):
                    sampler, stage = masked(adapt(Drawn.join(self._batches)), target), stage + 1
                    searches, self._batches = self._start(groups), []
        _refuse(searches)
        return searches

    def _start(self, groups: Mapping[str, Population], weigh: Weigh | None = None) -> Searches:
        least = 1 if self.target.declaration.moments_by in (None, "prompt") else 4
        prompts = max(self.num_samples // _PER_PROMPT // len(groups), least)
        chosen = sum(min(prompts, len(population)) for population in groups.values())
        each = max(min(_PER_PROMPT, self.num_samples), self.num_samples // chosen)
        return {group: Search(self.target, own, prompts, each, weigh) for group, own in groups.items()}

    def _budget(self, searches: Searches) -> _Budget:
        floor = _wanted(searches) * (16 if len(searches) > 1 else 1)
        owns, reach = [search.target for search in searches.values()], MAX_FIT_SAMPLES
        if all(map(lone_label_feature, owns)):
            reach = min(max(_PER_LABEL * sum(len(own.steered) for own in owns), _FOR_LABELS), reach)
        reach, most = (max(self.max_samples or default, floor) for default in (reach, MAX_PRECISE_SAMPLES))
        return _Budget(reach, most, max(reach / len(searches), _PER_GROUP))

    def _draw(self, searches: Searches, sampler: Sampler, budget: _Budget, bar: tqdm, keep: bool) -> Drawn | None:
        """Give each search what it wants, and return one of the samples. None if there is nothing to draw."""
        active = [search for search in searches.values() if search.wanted.any()]
        if not active or not budget.allows(searches):
            return None
        forecast, needed = sum(search.forecast for search in searches.values()), budget.needed(searches)
        bar.total = max(round(min(forecast, budget.most)) if forecast < math.inf else budget.reach, needed)
        bar.set_description(f"Fitting λ{max(active, key=lambda search: search.wanted.sum()).reason}", refresh=False)
        slots = [torch.repeat_interleave(search.wanted) for search in active]
        prompts = [search.prompts[i] for search, own in zip(active, slots, strict=True) for i in own.tolist()]
        parts, slot = [], torch.cat(slots)
        for batch in blocks(self.target, prompts, sampler, self.seed, "fit", first=self.drawn):
            parts.append(Tally.of(batch, slot[: len(batch)]))
            slot, self._batches = slot[len(batch) :], self._batches + [batch] * keep
            bar.update(len(batch))
        self.drawn, budget.spent = self.drawn + len(prompts), needed
        columns = (column.split(list(map(len, slots))) for column in Tally.join(parts).columns().values())
        for search, *own in zip(active, *columns, strict=True):
            search.add(Tally(*own))
        return batch[:1]

    def _warn(self, searches: Searches, refits: bool) -> None:
        barren = [
            text_of(prompt.content)
            for search in searches.values()
            for prompt, depth in zip(search.prompts, search.judgement.depths.tolist(), strict=False)
            if not depth
        ]
        if barren:
            tried = sum(len(search.judgement.depths) for search in searches.values())
            rows = sum(len(search.population) for search in searches.values())
            message = f"No sample met the constraints for {len(barren)} of the {tried} prompts that the fit tried"
            message += f", such as {barren[0][:60]!r}. It leaves them out."
            others = f" It did not try the other {rows - tried}, which may hold more." * (rows > tried)
            warnings.warn(message + others, stacklevel=4)
        least = min(self.target.report.groups[group].ess for group in searches)
        if any(search.target.steered for search in searches.values()) and least < GOOD_ESS and not refits:
            message = f"λ rests on {least:.1f} effective samples, too few to trust."
            warnings.warn(f"{message} Raise max_samples, or pass a proposal nearer to the target.", stacklevel=4)


def provisional(target: Target, pool: Drawn) -> tuple[Target, Tensor]:
    """The target, or if it has no λ yet, a copy with a rough one from this pool; and the pool's log-weights for it.

    They are `-inf` in a group of which nothing has passed.
    """
    if not all(map(target.is_fitted, set(pool.prompts))) and target.declaration.has_goals:
        fits = {group: found.fit for group, found in Fitter(target).judge(pool).items() if found.fit}
        target = copy.copy(target)
        target.report = target.report.with_groups(fits)
    known = torch.tensor([not target.declaration.has_goals or target.is_fitted(prompt) for prompt in pool.prompts])
    log_weights = torch.full((len(pool),), -math.inf, dtype=torch.float64)
    if known.any():
        log_weights[known] = target.log_weights(pool[known])
    return target, log_weights


@dataclass
class _Budget:
    """The most draws while no group has reached its goals, in all, and for one group that has no precision to meet."""

    reach: int
    most: int
    each: float
    spent: int = 0

    def needed(self, searches: Searches) -> int:
        return self.spent + _wanted(searches)

    def allows(self, searches: Searches) -> bool:
        lost = all(search.judgement.problem for search in searches.values())
        return self.needed(searches) <= (self.reach if lost else self.most)


def _wanted(searches: Searches) -> int:
    return sum(int(search.wanted.sum()) for search in searches.values())


def _progress(sampler: Sampler) -> tqdm:
    return tqdm(delay=QUIET_SECONDS, leave=False, disable=sampler.lm.world.rank > 0)


def _rare(searches: Searches) -> bool:
    """Whether the pools that fall short hold enough to learn from, but a tuned proposal would do far better."""
    stuck = [search for search in searches.values() if search.judgement.problem]
    return bool(stuck) and all(WORKABLE_ESS <= s.judgement.support.sum() <= s.size / 8 for s in stuck)


def _refuse(searches: Searches) -> None:
    _refuse_judged({group: search.judgement for group, search in searches.items()})


def _refuse_judged(judgements: Mapping[str, Judgement]) -> None:
    for group, judgement in judgements.items():
        if problem := judgement.problem:
            raise UnreachableError(
                f"{f'In group {group!r}: ' * bool(group)}{problem} Check the scorers and change the goal, or pass a "
                "proposal that reaches further."
            )


def _too_dear(searches: Searches, forecast: float, budget: int) -> str:
    group, search = max(searches.items(), key=lambda pair: pair[1].forecast)
    return (
        f"Making the moments precise{f' in group {group!r}' * bool(group)} would take about {forecast:,.0f} draws, and "
        f"{budget:,} are allowed{search.reason}. Set max_fit_samples to {2 * forecast:.0f}, ask for fewer completions, "
        "or train a policy and sample with that as the proposal."
    )
