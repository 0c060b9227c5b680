"""Draw samples from the target itself, with a stated error."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import tqdm

from ..ebm.drawing import draw_many
from ..ebm.population import Population, count_of
from ..ebm.records import Drawn
from ..ebm.tables import Table
from ..kinds import Prompts, Record
from ..lm.prompts import Prompt
from ..maths.importance import effective_size
from ..scorers.calling import text_of
from .base import TargetSampler
from .calibration import POOL, Calibrator, Threshold, weight_pool
from .plan import FEW_PROMPTS, MOST_DRAWS, Plan
from .samples import Request, Sample, Samples, require_counts
from .summary import Summary, curve_rows
from .supply import Supply

# Draws in a round. Among many prompts, one in `_SURVEYED` has a pool to estimate the TVD on, and at least `_SURVEYS`.
_ROUND, _SURVEYED, _SURVEYS = 512, 128, 4


@dataclass
class _Job:
    """One prompt's progress. `kept` counts completions from an earlier run."""

    index: int
    prompt: Prompt
    threshold: Threshold
    kept: int
    drawn: int = 0
    passed: int = 0
    accepted: int = 0

    def budget(self, request: Request) -> int:
        """A prompt that has few completions needs a margin for bad luck, unless nothing of it ever passes."""
        return request.max_samples or MOST_DRAWS * (request.n + 10 * bool(self.passed))

    def next_round(self, request: Request, most: int) -> int:
        """About enough draws for the completions still wanted."""
        each = (self.drawn + self.threshold.draws) / (self.accepted + 1)
        wanted = max(request.n - self.kept - self.accepted, 0)
        return max(min(round(wanted * max(each, 1)), most, self.budget(request) - self.drawn), 0)


class QRS(TargetSampler):
    """Quasi-rejection sampling from a target. Every sample meets the constraints.

    Args:
        target: A fitted target.
        proposal: A model, its name or a `Proposal`. None means the base model.
        max_fit_samples: The most draws that one request may spend on precise moments. None means 4,194,304.
    """

    method = "qrs"

    def diagnose(self, prompts: Prompts = None, num_samples: int = 4096, seed: int | None = None) -> Table:
        """Acceptance rate, TVD, its bound, KL and the moments over the whole range of κ, from one pool per prompt."""
        seed, rows = self._seed(seed), Table()
        for _, prompt, batch in self._pools(prompts, num_samples, seed):
            if pool := weight_pool(self.target, batch):
                rows += curve_rows(prompt, pool, seed)
        return rows

    def resample(self, n: int, prompts: Prompts = None, pool_size: int = 64, seed: int | None = None) -> Samples:
        """Sampling-importance-resampling: each completion is picked by weight from its own `pool_size` draws.

        The cost is fixed, and the bias falls as the pool grows. A pool in which nothing passes gives no completion.
        """
        require_counts(n=n, pool_size=pool_size)
        seed, samples, summary = self._seed(seed), [], Summary(self.target)
        generator = np.random.default_rng(seed)
        for index, prompt, batch in self._pools(prompts, n * pool_size, seed):
            log_weights = self.target.log_weights(batch)
            best, picked = (log_weights + torch.from_numpy(generator.gumbel(size=len(batch)))).view(n, -1).max(1)
            kept = batch[(picked + torch.arange(n) * pool_size)[best.isfinite()]]
            samples += self._samples([index] * len(kept), kept, summary)
            ess = float(effective_size(log_weights, torch.arange(len(batch)) // pool_size).mean())
            row = {"prompt": text_of(prompt.asked), "ess": ess, "drawn": len(batch), "accepted": len(kept)}
            summary.rows.append(row)
        self.diagnostics = summary.close(n, f"nothing met the constraints in some pools of {pool_size}")
        return Samples.of(samples, self.diagnostics)

    def _stream(self, request: Request, prompts: Prompts, earlier: Sequence[Sample]) -> Iterator[Sample]:
        head, rows = self._open(prompts, request.seed)
        summary, n, count = Summary(self.target), request.n, count_of(rows)
        plan = Plan(self.target, self.sampler, request, head)
        kept, stride = Counter(sample.index for sample in earlier), min(_SURVEYED, max(len(head) // _SURVEYS, 1))
        for sample in earlier:
            summary.add(sample)
        # Another seed, or the first draws of a resumed stream would repeat those that were kept.
        generator = np.random.default_rng([request.seed, len(earlier)])
        hidden = self.sampler.lm.world.rank > 0
        with tqdm(desc="Accepted", total=count and n * count, initial=len(earlier), delay=2, disable=hidden) as bar:
            for block in self._blocks(rows, min(max(_ROUND // n, FEW_PROMPTS), _ROUND // 2)):
                todo = {index: prompt for index, prompt in block.items() if kept[index] < n}
                found = zip(todo.items(), plan.thresholds(list(todo.values())), strict=True)
                jobs = {index: _Job(index, prompt, threshold, kept[index]) for (index, prompt), threshold in found}
                for sample in self._fill(list(jobs.values()), plan, generator, summary):
                    bar.update()
                    yield sample
                for index, prompt in block.items():
                    row, drawn, accepted = {"prompt": text_of(prompt.asked), "exact": True}, 0, kept[index]
                    if job := jobs.get(index):
                        pool = plan.calibrator.pool(prompt)
                        surveyed = len(head) <= FEW_PROMPTS or (not plan.shared and index % stride == 0)
                        if not pool and surveyed and not self.sampler.lm.served:  # A server may charge for each draw.
                            (pool,) = plan.calibrator.draw([prompt], [request.calibration_samples or POOL])
                        row = summary.describe(plan, prompt, job.threshold, pool)
                        drawn, accepted = job.drawn, accepted + job.accepted
                    summary.rows.append({**row, "drawn": drawn, "accepted": accepted})
        promised = None if request.acceptance_rate or request.max_tvd else plan.precision.moments
        budget = request.max_samples or MOST_DRAWS * n
        self.diagnostics = summary.close(n, f"max_samples={budget} draws ran out", plan.drawn, promised)

    def _supply(self, request: Request, population: Population, prompts: list[Prompt]) -> Supply:
        self._open(population.source, request.seed)
        return _Supply(self, Plan(self.target, self.sampler, request, population), prompts)

    def _fill(
        self, jobs: list[_Job], plan: Plan, generator: np.random.Generator, summary: Summary, once: bool = False
    ) -> Iterator[Sample]:
        """Draw for these prompts together, `once`, or until each has its completions or has spent its budget."""
        request = plan.request
        while jobs := [job for job in jobs if job.next_round(request, 1)]:
            owners = [job for job in jobs for _ in range(job.next_round(request, max(_ROUND // len(jobs), 8)))]
            batch = draw_many(self.target, [job.prompt for job in owners], self.sampler, int(generator.integers(2**62)))
            chances = plan.log_chances(
                batch, torch.tensor([job.threshold.log_kappa for job in owners], dtype=torch.double)
            )
            chosen, rows = (chances.numpy() > -generator.exponential(size=len(batch))).tolist(), []
            summary.tried, summary.chosen = summary.tried + len(batch), summary.chosen + sum(chosen)
            for row, (job, passes) in enumerate(zip(owners, chances.isfinite().tolist(), strict=True)):
                job.drawn, job.passed = job.drawn + 1, job.passed + passes
                if chosen[row] and job.kept + job.accepted < request.n:
                    job.accepted += 1
                    rows.append(row)
            yield from self._samples([owners[row].index for row in rows], batch[torch.tensor(rows).long()], summary)
            if once:
                return

    def _pools(self, prompts: Prompts, size: int, seed: int) -> Iterator[tuple[int, Prompt, Drawn]]:
        rows = self._open(prompts, seed)[1]
        drawer = Calibrator(self.target, self.sampler, size, None, None, False, seed)
        for block in self._blocks(rows, max(1, _ROUND // size)):
            yield from zip(block, block.values(), drawer.draw(block.values(), [size] * len(block)), strict=True)


class _Supply(Supply):
    """Keeps one plan, and each prompt's κ."""

    sampler: QRS

    def __init__(self, sampler: QRS, plan: Plan, prompts: list[Prompt]) -> None:
        super().__init__(sampler, plan.request, prompts)
        self._plan, self._summary = plan, Summary(sampler.target)
        self._jobs: dict[int, _Job] = {}

    @property
    def overhead(self) -> int:
        return self._plan.drawn

    def take(self, wanted: Mapping[int, int], seed: int, whole: bool) -> list[Sample]:
        new = {index: self.prompts[index] for index in wanted if index not in self._jobs}
        thresholds = self._plan.thresholds(list(new.values())) if new else []
        self._jobs |= {i: _Job(i, prompt, own, 0) for (i, prompt), own in zip(new.items(), thresholds, strict=True)}
        jobs = [self._jobs[index] for index in wanted]
        for job in jobs:  # As if an earlier run had left it short of just these.
            job.kept = self.request.n - job.accepted - wanted[job.index]
        samples = list(self.sampler._fill(jobs, self._plan, np.random.default_rng(seed), self._summary, not whole))
        for job in jobs:
            self.drawn[job.index] = job.drawn
        self.spent.update(job.index for job in jobs if job.drawn >= job.budget(self.request))
        return samples

    def describe(self, index: int) -> Record:
        job = self._jobs[index]
        return self._summary.describe(self._plan, job.prompt, job.threshold, self._plan.calibrator.pool(job.prompt))
