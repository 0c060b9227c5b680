"""Measure a model against its goals, on fresh samples."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ..ebm.boundaries import is_surely_binary
from ..ebm.declaration import describe
from ..ebm.labels import indicator
from ..ebm.records import Drawn, Marks, total
from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Record
from ..maths.importance import Estimate, mean
from ..scorers.base import to_dict
from .census import Census
from .distances import distances
from .passes import pass_measures
from .shares import AnswerBook, averaged, share_distance
from .statistics import Quantity, between_prompts, distinct, goals, sample_values
from .verdicts import Goal, Measure, Verdict, overall

# The default budget for a verdict: multiples of the first samples, in all or for each group, up to a limit.
_GROWTH, _PER_GROUP, _MOST = 16, 4, 524_288


@dataclass(frozen=True)
class Evaluation:
    """A model's measures. `others` do not change with more samples, and `figures` have no standard error."""

    target: Target
    census: Census
    others: dict[Quantity, Measure]
    book: AnswerBook
    figures: dict[str, float] = field(default_factory=dict)
    # The base model on the same prompts.
    base: Evaluation | None = None
    # What `decided` last drew for.
    tolerance: float | None = None

    @classmethod
    def of(cls, target: Target, census: Census) -> Evaluation:
        """What the model's own samples show."""
        first, declared = census.first, target.declaration
        others = pass_measures(target, census)
        means = [name for name in declared.goals if name not in declared.shares]
        if means and declared.moments_by != "prompt" and min(len(census.population), census.size // 32) > 1:
            for name in means:
                found = between_prompts(target.values(census.panel.samples, [name])[:, 0], census.panel)
                others.update({Quantity(kind, name): measure for kind, measure in found.items()})
        for n in (1, 2, 3):
            if first.lengths.max() >= n and not census.lm.served:
                others[Quantity(f"distinct_{n}")] = Measure.of(distinct(first.completion_ids, n))
        for name in means:
            # A built-in scorer that returns numbers counts something, and may be 2 however seldom.
            if not to_dict(declared.features[name]) and is_surely_binary(target.values(first, [name])):
                target.require_share(name)
        return cls(target, census, others, AnswerBook(target, census.lm))

    @classmethod
    def against(cls, target: Target, own: Census, base: Census) -> Evaluation:
        """Also the divergences from a fitted target. `base` holds a's samples of the same prompts."""
        if target.declaration.moment_columns:
            rows = list(dict.fromkeys(own.panel.samples.prompts))
            target.cover(rows if target.by_row else own.population, own.size)
        found = distances(target, own.lm, own.panel, base.panel)

        def measured(census: Census, moved: Estimate, estimates: dict[str, Estimate]) -> Evaluation:
            plain = cls.of(target, census)
            more = {Quantity(name): Measure.of(value) for name, value in {"kl_pi_a": moved, **estimates}.items()}
            return replace(plain, others={**plain.others, **more})

        after = measured(own, mean(total(own.first.log_q) - total(own.first.log_a)), found.policy)
        return replace(after, figures=found.figures, base=measured(base, Estimate(0.0, 0.0), found.base))

    @property
    def samples(self) -> Drawn:
        """The first samples, with their `completions` and `completion_ids`."""
        return self.census.first

    @property
    def goals(self) -> dict[str, Goal]:
        declared = self.target.declaration
        return {**declared.moments, **dict.fromkeys(declared.constraints, (1.0, 1.0))}

    @cached_property
    def measures(self) -> dict[Quantity, Measure]:
        target, census = self.target, self.census
        values = sample_values(target, census.everyone, by_group=False, every_label=True)
        rest = {quantity: Measure.of_mean(column) for quantity, column in values.items()}
        moments = {quantity: rest.pop(quantity) for quantity in values if quantity.kind.startswith("moment")}
        self.book.read([prompt for part in (census.everyone, *census.extra) for prompt in part.prompts])
        moments |= self._exact(census.everyone, None)
        if target.grouped:
            pool, groups = census.by_group
            for group, rows in groups.items():
                columns = self._within(group).numbers(Marks.of(pool, rows)).items()
                moments |= {Quantity("moment", name, group): Measure.of_mean(column) for name, column in columns}
                moments |= self._exact(pool[rows], group) if self.book else {}
        return moments | self._share_distances(moments) | rest | self.others

    def _within(self, group: str | None) -> Target:
        return self.target if group is None else self._group_targets[group]

    @cached_property
    def _group_targets(self) -> dict[str, Target]:
        pool, groups = self.census.by_group
        return {group: self.target.within(pool.prompts[int(rows[0])]) for group, rows in groups.items()}

    def _exact(self, batch: Drawn, group: str | None) -> dict[Quantity, Measure]:
        population = self.census.population if group is None else self.census.population.groups[group]
        measures = self.book.measures(batch, complete=population.share(len(batch)) == 1)
        return {Quantity("moment", name, group): measure for name, measure in measures.items()}

    def _share_distances(self, moments: dict[Quantity, Measure]) -> dict[Quantity, Measure]:
        """With groups, each one's, and their mean."""
        found: dict[str, dict[str | None, Measure]] = {}
        for group in self._group_targets if self.target.grouped else [None]:
            for name, wanted in self._within(group).declaration.shares.items():
                own = {label: moments[Quantity("moment", indicator(name, label), group)] for label in wanted}
                found.setdefault(name, {})[group] = share_distance(wanted, own)
        return {
            Quantity("share_distance", name, group): measure
            for name, own in found.items()
            for group, measure in {None: averaged(list(own.values())), **own}.items()
        }

    def goal(self, quantity: Quantity) -> Goal | None:
        if quantity.kind != "moment":
            return None
        declared = self._within(quantity.group).declaration
        return (1.0, 1.0) if quantity.feature in declared.constraints else declared.moments.get(quantity.feature)

    def shares(self) -> dict[str, list[Record]]:
        """By label feature, rows of `label`, `wanted`, `value`, `low` and `high`, over all prompts.

        `wanted` is a range, or None. With goals by row, it is their mean over the rows.
        """
        target, found = self.target, {}
        owns = [target]
        if target.declaration.moment_columns:
            owns = list(map(target.within, self.census.everyone.prompts))
        for name in self.samples.labels[0]:
            start = indicator(name, "")
            wanted: dict[str, tuple[float, float]] = {}
            for own in owns:
                for label, (low, high) in own.declaration.shares.get(name, {}).items():
                    so_far = wanted.get(label, (0.0, 0.0))
                    wanted[label] = so_far[0] + low / len(owns), so_far[1] + high / len(owns)
            found[name] = [
                {"label": label, "wanted": wanted.get(label), "value": own.value, "low": own.low, "high": own.high}
                for quantity, own in self.measures.items()
                if (quantity.kind, quantity.group) == ("moment", None) and quantity.feature.startswith(start)
                for label in [quantity.feature.removeprefix(start)]
            ]
        return found

    def verdicts(self, tolerance: float | None = None, among: int = 1) -> dict[Quantity, Verdict]:
        """A `tolerance` is absolute. None means a tenth of each feature's deviation at its goal."""
        if tolerance is not None and not tolerance >= 0:
            raise ValueError(f"tolerance={tolerance} must be at least 0.")
        return {
            quantity: measure.verdict(goal, tolerance, among)
            for quantity, measure in self.measures.items()
            if (goal := self.goal(quantity))
        }

    def decided(self, tolerance: float | None = None, max_samples: int | None = None) -> Evaluation:
        """With more samples, until each goal is met or clearly missed, or `max_samples` have been drawn in all."""
        now, least = replace(self, tolerance=tolerance), _GROWTH * self.census.size
        while True:
            # Among many goals, some look missed by chance.
            verdicts = now.verdicts(tolerance)
            clear = {q for q, verdict in now.verdicts(tolerance, len(verdicts) + 1).items() if verdict == "missed"}
            open_ = {q.group for q, verdict in verdicts.items() if verdict != "met" and q not in clear}
            groups = len({quantity.group for quantity in verdicts}) - 1
            most = max_samples or max(least, 0 if clear else min(_PER_GROUP * groups * self.census.size, _MOST))
            if not open_ or len(now.census) >= most:
                return now
            now = replace(now, census=now.census.doubled(open_ - {None} or open_, most))

    def verdict(self, tolerance: float | None = None) -> Verdict | None:
        """Of the target as a whole; None if it has no goal."""
        return overall(self.verdicts(tolerance).values())

    def metrics(self) -> dict[str, float]:
        """Flat, with each standard error under its estimate's name and `_se`."""
        flat = {}
        for quantity, measure in self.measures.items():
            flat[str(quantity)], flat[f"{quantity}_se"] = measure.value, measure.stderr
        return {**flat, **goals(self.target), **self.figures}

    def _repr_html_(self) -> str:
        return (self.comparison if self.base else self.table)(self.tolerance)._repr_html_()

    def table(self, tolerance: float | None = None) -> Table:
        """A row per measure with its 95% interval and, if it has a goal, its verdict. Then the `figures`."""
        verdicts, rows = self.verdicts(tolerance), Table()
        for quantity, measure in self.measures.items():
            verdict, goal = verdicts.get(quantity), self.goal(quantity)
            row: Record = {"quantity": quantity.kind, "feature": quantity.feature, "group": quantity.group}
            row.update(value=measure.value, low=measure.low, high=measure.high, stderr=measure.stderr)
            row.update(goal=goal and describe(*goal), verdict=verdict)
            rows.append({**row, "met": verdict and verdict == "met"})
        return Table(rows + [{"quantity": name, "feature": "", "value": value} for name, value in self.figures.items()])

    def comparison(self, tolerance: float | None = None) -> Table:
        """As `table`, with the base model's value and interval as `before`, and this model's as `after`."""
        rows, before = Table(), self.base.measures if self.base else {}
        for (quantity, after), row in zip(self.measures.items(), self.table(tolerance), strict=False):
            rows.append({name: row[name] for name in ("quantity", "feature", "group", "goal")})
            for when, measure in (("before", before.get(quantity)), ("after", after)):
                ends = (measure.value, measure.low, measure.high) if measure else (None,) * 3
                rows[-1].update(zip((when, f"{when}_low", f"{when}_high"), ends, strict=True))
            rows[-1].update(verdict=row["verdict"], met=row["met"])
        return rows
