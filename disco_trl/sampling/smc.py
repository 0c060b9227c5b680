"""Sample rare targets with particles, which are steered, stopped and resampled while they are written."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from tqdm.auto import tqdm

from ..ebm.drawing import BLOCK
from ..ebm.fit import Precision
from ..ebm.population import count_of
from ..ebm.tables import Table
from ..kinds import Prompts, Record
from ..lm.prompts import Prompt
from ..maths.groups import index_of, members
from ..maths.importance import TRUSTED_ESS
from ..scorers.calling import text_of
from .base import TargetSampler
from .plan import MOST_DRAWS, Plan
from .pool import REPLICATES, Error, Pool
from .runs import Families, Runner
from .samples import Request, Sample, require_counts
from .summary import Summary

DEFAULT_TVD = 0.05
# A prompt's completions are chosen this many at a time, which bounds the pool that is held.
_INSTALMENT = 4096
# The particles of a first round, over all its prompts; and those after which one that none has survived is given up.
_ROUND, _HOPELESS = 1024, 2048


@dataclass(frozen=True)
class _Aim:
    """A stated `tvd` bounds the error's upper end. The default bounds its estimate, and the moments' `shift`."""

    tvd: float | None
    shift: float

    def allows(self, error: Error) -> bool:
        return error.tvd_high <= self.tvd if self.tvd else error.tvd <= DEFAULT_TVD and error.shift <= self.shift

    @property
    def ess(self) -> float:
        return min(TRUSTED_ESS, 1 / (self.tvd or DEFAULT_TVD))


@dataclass(eq=False)
class _Job:
    """One prompt's progress. `errors` holds each instalment's size, error and effective samples."""

    index: int
    prompt: Prompt
    left: int = 0
    aim: _Aim = _Aim(None, math.inf)
    pool: Pool = field(default_factory=Pool)
    errors: list[tuple[int, Error, float]] = field(default_factory=list)

    @property
    def wanted(self) -> int:
        return math.ceil(self.left / math.ceil(self.left / _INSTALMENT)) if self.left else 0

    def can_give(self, count: int) -> bool:
        pool = self.pool
        return count <= len(pool.log_weights) and pool.ess >= self.aim.ess - 1e-6 and self.aim.allows(pool.error(count))

    def next_round(self, budget: int) -> int:
        """Particles to add: at most as many again, and fewer if the pool is large or nearly serves."""
        pool = self.pool
        if pool.particles >= budget or (pool.particles >= _HOPELESS and not pool.ended):
            return 0
        if not pool.drawn:
            return min(math.ceil(max(1.5 * self.wanted, 3 * self.aim.ess)), budget - pool.particles)
        growth = next((g for g in (1.125, 1.25, 1.5) if self.can_give(math.ceil(self.wanted / g))), 2)
        return min(math.ceil(pool.drawn * (growth - 1)), max(BLOCK, pool.drawn // 8), budget - pool.particles)


class SMC(TargetSampler):
    """Sequential Monte Carlo, for targets that the model seldom meets on its own. Every sample meets the constraints.

    Grammars mask the tokens, and scorers' `prefix` methods stop or favour unfinished completions. Weights correct for
    both. Particles are added until the error is met, and no two completions descend from the same particle.

    Args:
        target: A fitted target.
        proposal: A `Twist`, `Prompted` or `Proposal`, a model or its name. None means the base model.
        max_fit_samples: The most draws that one request may spend on precise moments. None means 4,194,304.
    """

    method = "smc"

    def diagnose(self, prompts: Prompts = None, num_samples: int = 1024, seed: int | None = None) -> Table:
        """Each prompt's log Z with its standard error and bounds, from about `num_samples` particles.

        Under constraints alone, Z is the base model's probability of meeting them.
        """
        require_counts(num_samples=num_samples)
        seed, rows = self._seed(seed), Table()
        source = self._open(prompts, seed)[1]
        runner = Runner(self.target, self.sampler)
        for block in self._blocks(source, max(_ROUND // num_samples, 1)):
            jobs = [_Job(index, prompt) for index, prompt in block.items()]
            self._round(runner, dict.fromkeys(jobs, num_samples), seed, jobs[0].index)
            for job in jobs:
                counts = {"ess": job.pool.ess, "drawn": job.pool.particles}
                rows.append({"prompt": text_of(job.prompt.asked), **job.pool.log_z(), **counts})
        return rows

    def _stream(self, request: Request, prompts: Prompts, earlier: Sequence[Sample]) -> Iterator[Sample]:
        if request.acceptance_rate or request.calibration_samples:
            raise ValueError("acceptance_rate and calibration_samples belong to QRS. SMC takes max_tvd.")
        n, target, summary = request.n, self.target, Summary(self.target)
        asked, source = self._open(prompts, request.seed)
        runner = Runner(target, self.sampler)
        plan = Plan(target, self.sampler, replace(request, acceptance_rate=1.0, max_tvd=None), asked)
        plan.refine(Precision(tvd=request.max_tvd / 2) if request.max_tvd else None)
        kept, budget = Counter(sample.index for sample in earlier), request.max_samples or MOST_DRAWS * (n + 10)
        for sample in earlier:
            summary.add(sample)
        generator, hopeless = np.random.default_rng([request.seed, len(earlier)]), False
        total, hidden = (count := count_of(source)) and n * count, self.sampler.lm.world.rank > 0
        with tqdm(desc="Accepted", total=total, initial=len(earlier), delay=2, disable=hidden) as bar:
            for block in self._blocks(source, max(_ROUND // max(2 * n, 32), 1)):
                plan.cover(list(block.values()))
                jobs = [
                    _Job(i, prompt, max(n - kept[i], 0), self._aim(prompt, request, plan))
                    for i, prompt in block.items()
                ]
                for sample in self._fill(runner, jobs, budget, generator, summary, bar):
                    bar.update()
                    yield sample
                summary.rows += [self._row(job, n) for job in jobs]
                hopeless |= any(job.left and not job.pool.ended for job in jobs)
        reason = f"max_samples={budget} particles ran out"
        if hopeless:
            reason = f"no particle reached a valid end, perhaps for lack of room in {runner.lm.max_new_tokens} tokens"
        promised = None if request.max_tvd else plan.precision.moments
        self.diagnostics = summary.close(n, reason, plan.drawn, promised)

    def _aim(self, prompt: Prompt, request: Request, plan: Plan) -> _Aim:
        tvd = request.max_tvd
        return _Aim(tvd and max(tvd - 2 * self._fit_error(prompt), tvd / 2), plan.precision.moments / 2)

    def _fit_error(self, prompt: Prompt) -> float:
        """The distance from p that λ's noise leaves."""
        target = self.target.within(prompt)
        return target.report.groups[target.group_of(prompt)].tvd_error if target.steered else 0.0

    def _fill(
        self, runner: Runner, jobs: list[_Job], budget: int, generator: np.random.Generator, summary: Summary, bar: tqdm
    ) -> Iterator[Sample]:
        """Whatever stops it, each prompt first gives the completions that its pool can give within the error."""

        def give(job: _Job, count: int) -> list[Sample]:
            job.errors.append((count, job.pool.error(count), job.pool.ess))
            job.left -= count
            return self._samples([job.index] * count, job.pool.take(count, generator), summary)

        def remainders() -> Iterator[Sample]:
            for job in jobs:
                if most := bisect_left(range(1, job.wanted + 1), True, key=lambda count: not job.can_give(count)):
                    yield from give(job, most)

        while sizes := {job: size for job in jobs if job.left and (size := job.next_round(budget))}:
            try:
                self._round(runner, sizes, int(generator.integers(2**62)), bar=bar)
            except KeyboardInterrupt, Exception:
                yield from remainders()
                raise
            for job in sizes:
                if job.can_give(job.wanted):
                    yield from give(job, job.wanted)
        yield from remainders()

    def _round(self, runner: Runner, sizes: dict[_Job, int], *seed: object, bar: tqdm | None = None) -> None:
        """Add about that many particles to each pool, in runs that are as large as fit."""
        plan: list[tuple[_Job, int, int]] = []
        for job, size in sizes.items():
            each = math.ceil(size / REPLICATES)
            parts = math.ceil(each / runner.largest(job.prompt))
            plan += [(job, run % REPLICATES, math.ceil(each / parts)) for run in range(parts * REPLICATES)]
        for found in runner([job.prompt for job, _, _ in plan], [size for _, _, size in plan], *seed):
            self._deal(found, plan)
            if bar is not None:
                bar.set_postfix(particles=sum(job.pool.particles for job in sizes), refresh=False)
                bar.update(0)

    def _deal(self, found: Families, plan: list[tuple[_Job, int, int]]) -> None:
        for run in found.runs.tolist():
            job, replicate, size = plan[run]
            job.pool.count(replicate, size, found.log_weights[found.run == run])
        for run in found.ended.tolist():
            plan[run][0].pool.ended = True
        if found.batch is not None:
            index, jobs = index_of(plan[run][0] for run in found.run.tolist())
            for job, rows in zip(jobs, members(index), strict=True):
                own, batch = self.target.within(job.prompt), found.batch[rows]
                values = own.values(batch, own.steered) if own.steered else torch.zeros(len(rows), 0).double()
                job.pool.add(batch, found.log_weights[rows], values)

    def _row(self, job: _Job, n: int) -> Record:
        row: Record = {"prompt": text_of(job.prompt.asked), **(job.pool.log_z() if job.pool.particles else {})}
        if job.errors:
            counts, errors, sizes = zip(*job.errors, strict=True)
            tvd, high = np.average([(error.tvd, error.tvd_high) for error in errors], 0, counts).tolist()
            noise = self._fit_error(job.prompt)
            row |= {"tvd": min(tvd + noise, 1.0), "tvd_high": min(high + 2 * noise, 1.0), "ess": sum(sizes)}
            row["trusted"] = min(sizes) >= TRUSTED_ESS - 1e-6
        return {**row, "drawn": job.pool.particles, "accepted": n - job.left}
