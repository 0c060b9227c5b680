"""Independent runs of sequential Monte Carlo, reduced to one weighted completion for each surviving family."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ebm.drawing import BLOCK
from ..ebm.proposal import Sampler
from ..ebm.records import Completions, Drawn
from ..ebm.steered import SteeredSampler
from ..ebm.target import Target
from ..lm.prompts import Prompt
from ..lm.steering import batches, capacity, steer
from ..maths.groups import group_logsumexp
from .guesses import Guesses


@dataclass(frozen=True)
class Families:
    """The descendants of one first particle are alike, so one of them, picked by weight, stands for them all.

    Attributes:
        batch: Those completions; None if nothing passed.
        log_weights: Each family's total. Over a run, their sum estimates Z times its number of particles.
        run: The run that each belongs to.
        ended: The runs in which some particle reached its end, whether or not it then passed.
        runs: All runs that were made.
    """

    batch: Drawn | None
    log_weights: Tensor
    run: Tensor
    ended: Tensor
    runs: Tensor


class Runner:
    """Makes runs for a target, with its grammars' masks and its scorers' guesses added to a ready proposal."""

    def __init__(self, target: Target, sampler: Sampler) -> None:
        if target.reference.served:
            raise ValueError("SMC steers the model token by token, which a Served model does not allow. Use QRS.")
        self.target, self.lm = target, sampler.lm
        self.steering = replace(SteeredSampler.of(sampler, target).steering, guess=Guesses.of(target))

    def largest(self, prompt: Prompt) -> int:
        """The most particles in one run."""
        most = capacity(self.lm, self.steering, [prompt], BLOCK)[1]
        return min(self.lm.world.gather(lambda: most))

    def __call__(self, prompts: list[Prompt], sizes: list[int], *seed: object) -> Iterator[Families]:
        """A run of each size for each prompt, a few at a time. The processes share them."""
        world, run = self.lm.world, torch.repeat_interleave(torch.tensor(sizes))
        for block in batches(run, BLOCK):
            runs = run[block].unique()

            def work(block: slice = block, runs: Tensor = runs) -> Families | None:
                own = torch.isin(run[block], runs[world.share(len(runs))])
                pairs = [self.lm.uniforms(len(own), *seed, block.start, part) for part in ("tokens", "ancestors")]
                return self._run(prompts, run[block][own], torch.cat(pairs, 2)[own]) if own.any() else None

            yield from filter(None, world.run_models(work))

    def _run(self, prompts: list[Prompt], run: Tensor, uniforms: Tensor) -> Families:
        target, listed = self.target, [prompts[number] for number in run.tolist()]
        found = steer(self.lm, self.steering, listed, uniforms, run)
        rows = found.log_offset.isfinite().nonzero()[:, 0]
        nothing = Families(None, found.log_offset[:0], run[:0], run[rows].unique(), run.unique())
        if not len(rows):
            return nothing
        scored = target.with_scores(Completions(listed, found.ids, found.lengths)[rows])
        passes = target.passes(scored)
        if not passes.any():
            return nothing
        scored, rows = scored[passes], rows[passes]
        log_a = found.log_model[rows] if self.lm is target.reference else target.reference.score(*scored.sequences)
        batch = Drawn(**scored.columns(), log_q=found.log_q[rows], log_a=log_a)
        log_weights = target.log_weights(batch) + found.log_offset[rows]
        family = found.family[rows].unique(return_inverse=True)[1]
        keys = log_weights - (-uniforms[rows, 0, 3].log()).log()  # Gumbel's trick.
        order = keys.argsort(descending=True)
        order = order[family[order].argsort(stable=True)]
        picked = order[torch.searchsorted(family[order], torch.arange(int(family.max()) + 1))]
        totals = group_logsumexp(log_weights, family)
        picked, totals = picked[totals > -math.inf], totals[totals > -math.inf]
        return replace(nothing, batch=batch[picked], log_weights=totals, run=run[rows[picked]])
