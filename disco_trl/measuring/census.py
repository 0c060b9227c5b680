"""A model's fresh samples, laid out over the prompts as each kind of estimate needs them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..ebm.drawing import draw_many
from ..ebm.population import Population
from ..ebm.proposal import Sampler
from ..ebm.records import Drawn
from ..lm.model import LanguageModel
from ..lm.prompts import Prompt
from ..maths.groups import index_of, members

# Estimates under p are normalised per prompt, so they want this many samples of each.
PER_PROMPT = 32


@dataclass(frozen=True)
class Panel:
    """Many samples of each of a few prompts, numbered by `slot`. The two halves are independent of each other."""

    samples: Drawn
    slot: Tensor
    second_half: Tensor
    # Whether there are other prompts, so that the choice of these is part of the error.
    sampled: bool


@dataclass(frozen=True)
class Census:
    """Samples for the moments, which want many prompts.

    Attributes:
        first: The samples that were asked for, in which every prompt is equally likely.
        everyone: Those and any later ones like them. Groups play no part in it.
        extra: More samples of the groups that those leave short.
        attempts: The samples in each of the `trials`.
    """

    population: Population
    sampler: Sampler
    seed: tuple
    size: int
    first: Drawn
    everyone: Drawn
    extra: tuple[Drawn, ...]
    attempts: int

    @classmethod
    def take(
        cls,
        population: Population,
        model: LanguageModel | Sampler,
        size: int,
        *seed: object,
        attempts: int = PER_PROMPT,
    ) -> Census:
        sampler = model if isinstance(model, Sampler) else Sampler(model)
        prompts = population.cycle(size)
        half = len(population) * (len(prompts) // len(population) // 2)
        first = _in_halves(population, sampler, prompts, half, seed)
        census = cls(population, sampler, seed, size, first, first, (), min(attempts, size))
        if population.target.declaration.moments_by is None:
            return census
        fair, groups = max(size // len(population.groups), 2), census.by_group[1]
        return census.topped_up({group: fair - len(groups.get(group, ())) for group in population.groups})

    @property
    def lm(self) -> LanguageModel:
        return self.sampler.lm

    def __len__(self) -> int:
        return len(self.everyone) + sum(map(len, self.extra))

    @cached_property
    def by_group(self) -> tuple[Drawn, dict[str, Tensor]]:
        """All samples, and each group's rows among them."""
        pool = Drawn.join([self.everyone, *self.extra])
        index, names = index_of(map(self.population.target.group_of, pool.prompts))
        rows = dict(zip(names, members(index), strict=True))
        return pool, {group: rows[group] for group in self.population.groups if group in rows}

    @cached_property
    def panel(self) -> Panel:
        """With few prompts, it is `first` again."""
        prompts = self.population.take(max(self.size // PER_PROMPT, 1))
        each, samples = math.ceil(self.size / len(prompts)), self.first
        half, index = len(prompts) * (each // 2), torch.arange(len(prompts) * each)
        if len(prompts) < len(self.population):
            samples = _in_halves(self.population, self.sampler, prompts * each, half, (*self.seed, "panel"))
        return Panel(samples, index % len(prompts), index >= half, self.population.share(len(prompts)) < 1)

    @cached_property
    def trials(self) -> Drawn:
        """Runs of `attempts` samples of one prompt. They are independent: the others' strata would inflate pass@k."""
        prompts = [own for own in self.population.cycle(self.size // self.attempts) for _ in range(self.attempts)]
        return draw_many(self.population.target, prompts, self.sampler, *self.seed, "trials")

    def doubled(self, groups: Collection[str | None], most: int) -> Census:
        """With twice the samples for these groups, where None is all prompts together, as far as `most` allows."""
        room = most - len(self)
        if None in groups:
            prompts = self.population.cycle(min(len(self.everyone), room), len(self.everyone))
            return replace(self, everyone=Drawn.join([self.everyone, self._draw(prompts)]))
        sizes = {group: max(len(rows), 8) for group, rows in self.by_group[1].items() if group in groups}
        scale = min(room / sum(sizes.values()), 1)
        return self.topped_up({group: math.ceil(size * scale) for group, size in sizes.items()})

    def topped_up(self, wanted: Mapping[str, int]) -> Census:
        groups, known = self.population.groups, self.by_group[1]
        cycles = (groups[group].cycle(n, len(known.get(group, ()))) for group, n in wanted.items() if n > 0)
        prompts = [prompt for cycle in cycles for prompt in cycle]
        return replace(self, extra=(*self.extra, self._draw(prompts))) if prompts else self

    def _draw(self, prompts: list[Prompt]) -> Drawn:
        return _measured(self.population, self.sampler, prompts, (*self.seed, "more", len(self)))


def _in_halves(population: Population, sampler: Sampler, prompts: list[Prompt], half: int, seed: tuple) -> Drawn:
    parts = enumerate((prompts[:half], prompts[half:]))
    return Drawn.join([_measured(population, sampler, part, (*seed, number)) for number, part in parts if part])


def _measured(population: Population, sampler: Sampler, prompts: list[Prompt], seed: tuple) -> Drawn:
    return draw_many(population.target, prompts, sampler, *seed, measuring=True)
