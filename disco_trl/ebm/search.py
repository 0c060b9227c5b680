"""Grow one group's pool, by more prompts or more samples of each, until its λ is known well enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..lm.prompts import Prompt
from ..maths.groups import group_sum
from .fit import GroupFit, Precision
from .judging import DEPTH, Judgement, Tally, judge
from .population import Population

if TYPE_CHECKING:
    from .target import Target

# The log-weights to tilt, from a pool and the prompts of its slots.
type Weigh = Callable[[Tally, list[Prompt]], Tensor]

# A prompt is given up once it passes less often than once in this many draws, and far less often than the others.
_BARREN = 512
# Among this many prompts, any kind that could move a moment by a point or two is likely to be there.
_ENOUGH_PROMPTS = 256
# The factors by which one round may grow a pool.
_LEAST_GROWTH, _MOST_GROWTH = 1.3, 8.0
_NO_TIES = (
    "With beta=0 and a reward this finely graded, the target keeps one completion of each prompt, which leaves the "
    "moments no freedom. Set beta above 0."
)


@dataclass(frozen=True)
class Aim:
    """When a pool is large enough.

    Attributes:
        ess: The fewest effective samples.
        depth: The fewest for each prompt.
        precision: What the fit must reach as well.
        most: The largest pool that this precision is worth. If there is one, rewards do not count as making it thin.
    """

    ess: float
    depth: float = DEPTH
    precision: Precision = Precision()
    most: float = 0.0


class Search:
    """`wanted` is the number of further draws for each of `prompts`."""

    def __init__(self, target: Target, population: Population, prompts: int, each: int, weigh: Weigh | None) -> None:
        self.target, self.population, self.weigh = target.within(population.first), population, weigh
        self.prompts = population.take(prompts)
        self.wanted = torch.full((len(self.prompts),), each)
        self.size = 0
        self.tally: Tally
        # The effective samples being sought, the draws that the search is expected to take, and why it goes on.
        self.effort, self.forecast, self.reason = 0.0, float(self.wanted.sum()), ""
        # The depth that each prompt is being drawn up to, and the least that heavy samples have shown to be needed.
        self.depth = self.least_depth = 0.0
        self.judgement = Judgement(None, torch.zeros(0), torch.zeros(0))
        self._rounds, self._judged = 0, False

    def add(self, tally: Tally) -> None:
        self.tally, self._judged = Tally.join([self.tally, tally]) if self.size else tally, False
        self.size += len(tally)

    @property
    def share(self) -> float:
        return self.population.share(int(self.tally.slot.max()) + 1)

    def update(self, aim: Aim, from_base: bool, limit: float, again: bool = False) -> None:
        """Fit the pool if it has grown, or `again`, and decide what to draw next.

        Past `limit` samples, it draws only for a precision that must be reached.
        """
        if self._judged and not again:
            return
        tally, self._judged = self.tally, True
        untilted = self.weigh(tally, self.prompts) if self.weigh else tally.untilted(self.target)
        self.judgement = found = judge(self.target, tally, untilted, self.share, max(self.depth, DEPTH), from_base)
        if self.target.keeps_best and self.target.steered and _has_no_ties(self.target, tally, untilted):
            self.judgement = found = replace(found, problem=_NO_TIES, hopeless=True)
        drawn, self._rounds = tally.slot.bincount(), self._rounds + 1
        if found.problem or not found.fit:
            # What is missing may be rare in every prompt, or common in a prompt that has not been tried.
            widen = self._rounds % 2 == 0 and len(self.prompts) < len(self.population)
            self.wanted = drawn * (not widen)
            self._choose(len(self.prompts) * (1 + widen), int(drawn.double().mean()))
            self.forecast, self.reason = math.inf, " (no sample has reached the goals yet)"
        else:
            passed = group_sum(untilted.isfinite().double(), tally.slot)
            hopeful = drawn < max(_BARREN, 16 / float((passed / drawn).mean())) * (1 + passed)
            self._plan(aim, found.fit, drawn, hopeful, live=hopeful & (passed > 0))
        if self.size >= limit and (found.problem or aim.most < math.inf):
            self.wanted.zero_()

    def _plan(self, aim: Aim, fit: GroupFit, drawn: Tensor, hopeful: Tensor, live: Tensor) -> None:
        """Fill each prompt to its share of the effort. If that is not precise enough, raise the effort.

        More prompts serve better than deeper ones, so a higher effort first goes to new prompts.
        """
        reached = self.judgement.depths if aim.most == math.inf else self.judgement.support
        if not aim.depth:  # Only the total matters, so a prompt that nothing has solved gets no more than the others.
            reached = reached[live].mean().nan_to_num().expand_as(reached)
        prompts, living, room = len(drawn), max(int(live.sum()), 1), aim.most / fit.samples
        self.effort = max(self.effort, aim.ess)
        depth = max(self.effort / living, max(aim.depth, self.least_depth) if prompts > 1 else 0.0)
        shortfall, filled = aim.precision.shortfall(fit), bool((reached[live] >= depth).all())
        # A first pool's errors overstate what is missing: they hold the bias of shallow prompts and the choice of few.
        growth = shortfall if filled and self.share == 1 else min(shortfall, aim.precision.ess / fit.ess)
        self.forecast = fit.samples * max(min(growth, room), depth * living / max(float(reached.sum()), 1.0), 1.0)
        self.reason = f" (for precision: {fit.samples:,} samples were worth {fit.ess:,.0f})"
        if filled and shortfall > 1 and room > _LEAST_GROWTH:
            if (excess := self.judgement.overshoot / aim.precision.bias) > 1:
                self.least_depth = depth * min(_LEAST_GROWTH * math.sqrt(excess), _MOST_GROWTH)
                shortfall = min(shortfall, aim.precision.ess / fit.ess)
                prompts = min(prompts, _ENOUGH_PROMPTS)  # Deepening them all could cost many times the effort.
            if self.share < 1 and prompts < _ENOUGH_PROMPTS:  # The error allows widely for having so few prompts.
                shortfall = min(shortfall, max(aim.precision.ess / fit.ess, 2.0))
            self.effort = max(fit.ess, self.effort) * min(max(1.15 * shortfall, _LEAST_GROWTH), _MOST_GROWTH, room)
            slots, least = self.effort * len(drawn) / living, max(self.least_depth, DEPTH)
            prompts = min(max(math.ceil(slots / least), prompts), len(self.population))
            depth = max(slots / prompts, least)
        # An estimate of what a prompt lacks is rough while few samples count, so then it is at most doubled.
        factors = (1.05 * depth / reached).clamp(min=_LEAST_GROWTH)
        factors = factors.minimum(torch.where(reached >= DEPTH, _MOST_GROWTH, 2.0))
        self.wanted = (drawn * (factors - 1)).ceil().long() * (hopeful & (reached < depth))
        self.depth = depth
        self._choose(prompts, math.ceil(depth * float((drawn / reached)[live].median().nan_to_num(1))))

    def _choose(self, prompts: int, each: int) -> None:
        """Go on with the first so many prompts. New ones start with `each` draws."""
        if prompts < len(self.prompts):
            self.tally = self.tally[self.tally.slot < prompts]
            self.size = len(self.tally)
        self.prompts = self.population.take(prompts)
        self.wanted = pad(self.wanted, (0, len(self.prompts) - len(self.wanted)), value=each)


def _has_no_ties(target: Target, tally: Tally, untilted: Tensor) -> bool:
    """Whether the reward takes many values, and most prompts' best is reached by one sample alone."""
    best = group_sum(untilted.isfinite().double(), tally.slot)
    return len(target.reward(tally).unique()) > len(tally) / 4 and bool(best.median() <= 1)
