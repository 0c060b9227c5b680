"""`quota` and `unique`: choose the rows of a data set among any sampler's samples."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from tqdm.auto import tqdm

from ..ebm.drawing import draw_many
from ..ebm.fit import FitReport, Precision
from ..ebm.fitting import FIT_SAMPLES, Fitter
from ..ebm.listing import listed_feature
from ..ebm.population import Population
from ..ebm.target import Target
from ..kinds import Prompts, Record
from ..lm.prompts import Prompt
from ..maths.quotas import count_bounds
from ..scorers.calling import text_of
from .plan import MOST_DRAWS
from .quotas import Axis, Balancing, Filling
from .samples import Request, Sample
from .summary import Summary
from .supply import Supply

if TYPE_CHECKING:
    from .base import TargetSampler

_ROUND = 512
# Without a budget, a group stops after this many samples in a row were of no use, or this many were repeats.
_PATIENCE, _REPEATS = 2 * MOST_DRAWS, 1000


class Selection:
    """One request. Building it checks the request, and fits λ if the quotas need one and the target has none."""

    def __init__(self, sampler: TargetSampler, request: Request, prompts: Prompts, quota: bool, unique: bool) -> None:
        self.sampler, self.target, self.request, self.quota = sampler, sampler.target, request, quota
        self._population = Population.of(self.target, prompts, request.seed)
        if self._population.endless:
            raise ValueError("quota and unique need all the prompts first, and these are a stream. Pass a dataset.")
        self._groups = [list(own.order) for own in self._population.groups.values()]
        encoded = dict(zip(self._population.order, self._population.take(len(self._population)), strict=True))
        self.prompts = [encoded[index] for index in range(len(encoded))]
        self._seen: set[str] | None = set() if unique else None
        self._source, self._fit_draws = sampler, 0
        self._booleans: list[str] = []
        if quota:
            self._prepare_quotas()
        else:
            self._groups = [[index] for index in range(len(encoded))]

    def run(self, earlier: Sequence[Sample]) -> Iterator[Sample]:
        """Yield rows and drafts, and then set the sampler's diagnostics."""
        request, summary = self.request, Summary(self.target)
        groups = self._quotas()
        owner = {index: group for indices, group in zip(self._groups, groups, strict=True) for index in indices}
        _resume(owner, earlier)
        supply = self._source._supply(request, self._population, self.prompts)
        generator = np.random.default_rng([request.seed, len(earlier), 1])
        rows, accepted = [sample for sample in earlier if not sample.draft], Counter[int]()
        hidden, total = self.target.reference.world.rank > 0, request.n * len(self.prompts)
        with tqdm(desc="Accepted", total=total, delay=2, disable=hidden) as bar:
            bar.update(total - sum(group.left for group in groups))
            for sample in self._rounds(deque(groups), supply, generator, bar):
                if not sample.draft:
                    # Scarce labels come last, and a file that ended with them could not be split.
                    rows.append(sample := replace(sample, place=int(generator.integers(2**53))))
                yield sample
        repeats = sum(group.all_repeats for group in groups)
        for sample in rows:
            summary.add(sample)
            accepted[sample.index] += 1
        for index, prompt in enumerate(self.prompts):
            row: Record = {"prompt": text_of(prompt.asked), "exact": not supply.drawn[index]}
            row |= supply.describe(index) if supply.drawn[index] else {}
            row["exact"] &= self._seen is None and not isinstance(owner[index], Balancing)
            # Without `unique`, at most as many rows would have been others as there were repeats.
            row |= {name: min(row[name] + repeats / total, 1.0) for name in ("tvd", "tvd_high") if name in row}
            # A source without the quotas' tilt would predict the base model's moments.
            estimates = {name: value for name, value in row.items() if not name.startswith("moment/")}
            summary.rows.append({**estimates, "drawn": supply.drawn[index], "accepted": accepted[index]})
        reason = next((self._reason(group, supply) for group in groups if not group.done), "")
        promised = None if request.acceptance_rate or request.max_tvd else Precision.for_rows(total).moments
        self.sampler.diagnostics = summary.close(request.n, reason, supply.overhead + self._fit_draws, promised)
        self.sampler.diagnostics |= {
            "method": self.sampler.method,
            "quota": self.quota,
            "unique": self._seen is not None,
            "repeats": repeats,
        }

    def _prepare_quotas(self) -> None:
        target, request, sampler = self.target, self.request, self.sampler
        declared = target.within(self.prompts[0]).declaration
        if means := [name for name in declared.goals if name not in (*declared.shares, *declared.constraints)]:
            example = draw_many(target, self.prompts[:1], sampler.sampler, request.seed, "example")
            self._booleans, self._fit_draws = [name for name in means if target.returns_booleans(name, example)], 1
        if not (declared.shares or self._booleans):
            raise ValueError(
                "quota needs shares to count: give moments to a feature that returns labels, or True and False. "
                "scorers.Bins makes labels of numbers."
            )
        if len(means) == len(self._booleans):
            # The counts will be exact, so λ only says which prompts give which labels.
            self.request = replace(request, rough=True)
            alone = len(declared.shares) + len(means) == 1 and all(map(self._is_one_prompt, self._groups))
            # Listed answers are fitted cheaply, and the fit then reaches those that the model seldom gives.
            if alone and sampler.sampler.draws_from(target.reference) and not listed_feature(target):
                self._source = copy.copy(sampler)
                self._source.target = _without_goals(target)
                return
        fitter = Fitter(target, FIT_SAMPLES, request.max_fit_samples, request.seed)
        fitter.fit(self._population, sampler.sampler)
        self._fit_draws += fitter.drawn

    def _quotas(self) -> list[Filling]:
        """What one group's counts lose to rounding, later ones make up, so that the totals are right too."""
        owed: dict[str, float] = defaultdict(float)
        found: dict[int, Filling] = {}
        for number in np.random.default_rng(self.request.seed).permutation(len(self._groups)).tolist():
            indices, bounds = self._groups[number], [np.zeros((2, 0), int)]
            axes = self._axes(self.prompts[indices[0]]) if self.quota else []
            for axis in axes:
                shares, rows = np.array(list(axis.shares.values())).T, self.request.n * len(indices)
                own, short = count_bounds(shares, axis.closed, rows, np.array([owed[name] for name in axis.names]))
                bounds.append(own)
                for name, more in zip(axis.names, short.tolist(), strict=True):
                    owed[name] += more
            kind = Filling if len(axes) <= 1 and self._is_one_prompt(indices) else Balancing
            found[number] = kind(Counter(dict.fromkeys(indices, self.request.n)), axes, np.hstack(bounds), self._seen)
        return [found[number] for number in range(len(found))]

    def _axes(self, prompt: Prompt) -> list[Axis]:
        declared = self.target.within(prompt).declaration
        axes = [Axis(name, shares, name in declared.closed) for name, shares in declared.shares.items()]
        families = [family for family in self._source.target.report.exhaustive if {*family} <= {*self._booleans}]
        for family in families:
            whole = sum(declared.moments[name][0] for name in family)
            axes.append(Axis(None, {name: (declared.moments[name][0] / whole,) * 2 for name in family}, True))
        apart = [name for name in self._booleans if not any(name in family for family in families)]
        return axes + [Axis(None, {name: declared.moments[name]}, False) for name in apart]

    def _is_one_prompt(self, indices: list[int]) -> bool:
        return len(indices) == 1 or len({self.prompts[index].key for index in indices}) == 1

    def _rounds(
        self, queue: deque[Filling], supply: Supply, generator: np.random.Generator, bar: tqdm
    ) -> Iterator[Sample]:
        """Each round draws for the first groups of the queue together."""
        while queue:
            asked: dict[int, Filling] = {}
            wanted, size = Counter[int](), 0
            while queue and size < _ROUND:
                group = queue.popleft()
                own = Counter[int]() if group.done or self._gave_up(group) else group.wanted(_ROUND, generator)
                if own.keys() <= supply.spent:
                    yield from group.finish()
                    continue
                asked |= dict.fromkeys(own.keys() - supply.spent, group)
                wanted.update({index: count for index, count in own.items() if index not in supply.spent})
                size += own.total()
            offers: dict[Filling, list[Sample]] = {asked[index]: [] for index in wanted}
            redrawing = not all(group.left for group in offers)
            samples = supply.take(wanted, int(generator.integers(2**31)), whole=redrawing)
            for place in generator.permutation(len(samples)).tolist():
                offers[asked[samples[place].index]].append(samples[place])
            for group, own_samples in offers.items():
                left = group.left
                yield from group.offer(own_samples, generator) if own_samples else ()
                bar.update(left - group.left)
            for index in supply.spent.intersection(wanted):
                asked[index].open.pop(index, None)
            queue.extendleft(reversed(offers))

    def _gave_up(self, group: Filling) -> bool:
        patience = max(_PATIENCE, 20 * len(group.counts))
        return self.request.max_samples is None and (group.idle >= patience or group.repeats >= _REPEATS)

    def _reason(self, group: Filling, supply: Supply) -> str:
        lacking = f", and they lack {', '.join(group.lacking()[:5])}" * bool(group.lacking())
        if group.repeats >= min(_REPEATS, max(group.idle / 2, 1)):
            return f"the last {group.repeats:,} texts that could have been used were repeats{lacking}"
        if self._gave_up(group):
            return f"none of the last {group.idle:,} samples was of use{lacking}"
        return f"max_samples={self.request.max_samples or MOST_DRAWS * self.request.n} draws ran out{lacking}"


def _without_goals(target: Target) -> Target:
    """For one prompt, it gives a label's texts as the target does."""
    other = copy.copy(target)
    other.declaration = replace(target.declaration, goals={}, moment_columns={})
    other.report, other.populations = FitReport(), {}
    return other


def _resume(owner: dict[int, Filling], earlier: Sequence[Sample]) -> None:
    """Count the earlier rows, and take back the drafts that were neither replaced nor made final."""
    gone = Counter((sample.index, sample.replaces if sample.draft else sample.text) for sample in earlier)
    for sample in sorted(earlier, key=lambda sample: sample.draft):
        group = owner[sample.index]
        if not sample.draft:
            group.keep(sample)
        elif gone[sample.index, sample.text]:
            gone[sample.index, sample.text] -= 1
        elif isinstance(group, Balancing):
            group.draft(replace(sample, draft=False, replaces=None))
