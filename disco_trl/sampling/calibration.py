"""Set each prompt's κ on draws of its own, which are then discarded so that they cannot bias the samples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..ebm.drawing import draw_many
from ..ebm.fitting import BudgetError
from ..ebm.proposal import Sampler
from ..ebm.records import Drawn
from ..ebm.target import Target
from ..lm.prompts import Prompt
from ..maths.coverage import unseen_mass
from ..maths.qrs import WeightPool
from ..scorers.calling import text_of

POOL = 256
# The samples that must pass before a rate is set. A pool grows this many times for them, and further for a TVD.
_PASSING, _GROWTH, _TVD_GROWTH = 10, 32, 256


@dataclass(frozen=True)
class Threshold:
    """A prompt's κ, the draws that it will take for each completion, and the `unseen` of its pool.

    `tvd` is known only for a κ that the fit found.
    """

    log_kappa: float
    draws: float
    unseen: float
    tvd: float = 0.0


class Calibrator:
    """Keeps `rate` of the draws, or comes within `tvd` of the target, or else keeps a quarter of those that pass.

    Args:
        size: Each prompt's first pool.
        strict: A `tvd` that cannot be shown is an error.
    """

    def __init__(
        self,
        target: Target,
        sampler: Sampler,
        size: int,
        rate: float | None,
        tvd: float | None,
        strict: bool,
        seed: int,
    ) -> None:
        self.target, self.sampler, self.size, self.seed = target, sampler, size, seed
        self.rate, self.tvd, self.strict = rate, tvd, strict
        self.drawn = 0
        self._known: dict[str, Threshold] = {}
        # The pools that are large enough to describe their prompt's samples, until they are asked for.
        self._pools: dict[str, Drawn] = {}

    def thresholds(self, prompts: list[Prompt], rough: int | None = None) -> list[Threshold]:
        """`rough` is the size of a first pool, for prompts that will not be sampled."""
        pending = {prompt.key: prompt for prompt in prompts if prompt.key not in self._known}
        pools: dict[str, Drawn] = {}
        while pending:
            sizes = [len(pools[key]) if key in pools else min(rough or self.size, self.size) for key in pending]
            for key, new in zip(list(pending), self.draw(pending.values(), sizes), strict=True):
                pools[key] = Drawn.join([pools.get(key), new])
                if threshold := self._threshold(pools[key]):
                    self._known[key], pool = threshold, pools.pop(key)
                    self._pools.update({key: pool} if not rough and (self.size >= POOL or self.tvd) else {})
                    del pending[key]
        return [self._known[prompt.key] for prompt in prompts]

    def pool(self, prompt: Prompt) -> Drawn | None:
        return self._pools.pop(prompt.key, None)

    def draw(self, prompts: Iterable[Prompt], sizes: list[int]) -> list[Drawn]:
        """A pool for each prompt."""
        listed = [prompt for prompt, size in zip(prompts, sizes, strict=True) for _ in range(size)]
        batch = draw_many(self.target, listed, self.sampler, self.seed, "calibrate", first=self.drawn)
        self.drawn += len(batch)
        return [batch[rows] for rows in torch.arange(len(batch)).split(sizes)]

    def _threshold(self, batch: Drawn) -> Threshold | None:
        """None while the pool is too small to tell."""
        pool, most = weight_pool(self.target, batch), max(self.size, POOL)
        if pool is None or len(pool.log_weights) < min(_PASSING, self.size / 2):
            if len(batch) < _GROWTH * most:
                return None
            if pool is None:
                return Threshold(-math.inf, len(batch), 1.0)  # With no weight to judge by, keep whatever passes.
        hidden = unseen(self.target, batch) if self.tvd else 0.0
        if self.tvd is None:
            log_kappa = pool.kappa_for_acceptance(self.rate or pool.pass_rate / 4)
        else:
            needed, last = 2 * len(batch) * hidden / self.tvd, _TVD_GROWTH * most
            if len(batch) < min(needed, last if self.strict and needed < 8 * last else _GROWTH * most):
                return None
            if hidden > self.tvd and self.strict:
                raise BudgetError(
                    f"max_tvd cannot be shown for {text_of(batch.prompts[0].content)[:60]!r}: after {len(batch):,} "
                    f"draws, {hidden:.1%} of the target may lie in completions that the proposal has not drawn. Allow "
                    f"that much more, set calibration_samples to {needed / _GROWTH:.0f}, or use a nearer proposal."
                )
            log_kappa = pool.kappa_for_tvd(max(self.tvd - hidden, 0.0), self.seed)
        return Threshold(log_kappa, 1 / pool.acceptance(log_kappa), hidden)


def weight_pool(target: Target, batch: Drawn) -> WeightPool | None:
    """Of one prompt's samples; None if none of them passes."""
    log_weights, numbers = target.log_weights(batch), target.numbers(batch)
    features = {f"moment/{name}": numbers[name].numpy() for name in target.declaration.features if name in numbers}
    return WeightPool(log_weights.numpy(), features) if log_weights.isfinite().any() else None


def unseen(target: Target, batch: Drawn) -> float:
    """The allowance for what one prompt's pool has missed.

    Weights look even in a pool that lacks the very samples that p favours. The fit knows how large a tilt those have,
    and a reward that never varies may hide one of any size until the pool is large.
    """
    log_weights = target.log_weights(batch)
    found, passing = unseen_mass(log_weights, batch.group), log_weights.isfinite()
    if target.steered:
        favoured = target.report.groups[target.group_of(batch.prompts[0])].favoured(0.01)
        found = max(found, math.exp(min(favoured - float(target.tilts(batch)[passing].max()), 50)) / int(passing.sum()))
    if target.declaration.rewards and len(batch) < _GROWTH * POOL and len(target.reward(batch)[passing].unique()) == 1:
        found = max(found, 0.5)
    return min(found, 1.0)
