"""Draw samples from the target itself, with a stated error."""

import math
import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ..ebm.drawing import draw_many
from ..ebm.proposal import as_sampler
from ..ebm.records import Drawn
from ..ebm.tables import Table
from ..ebm.target import Target
from ..lm.prompts import Prompt, as_rows
from ..maths.importance import effective_size
from ..maths.qrs import Curve, WeightPool
from ..scorers.calling import text_of

_PROMPTS_AT_ONCE, _ROUND, _CURVE_POINTS = 16, 512, 12
# Weights at or above κ that a calibration pool needs before its TVD means anything, and how far it may grow.
_TAIL, _GROWTH = 10, 32


@dataclass(frozen=True)
class Sample:
    """One accepted completion. `index` is its prompt's position among those given."""

    index: int
    prompt: Any
    completion: Any
    completion_ids: list[int]
    features: dict[str, float]


@dataclass
class Samples:
    """Completions in prompt order, each beside its prompt.

    Attributes:
        diagnostics: Each estimate averaged over prompts; `per_prompt` and `curve`, tables that hold the intervals as
            `<name>_low` and `<name>_high`; and `stopped`, which is None unless the budget ran out.
    """

    prompts: list = field(default_factory=list)
    completions: list = field(default_factory=list)
    completion_ids: list[list[int]] = field(default_factory=list)
    features: list[dict[str, float]] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, samples: list[Sample], diagnostics: dict[str, Any]) -> "Samples":
        ordered = sorted(samples, key=lambda sample: sample.index)
        names = ("prompt", "completion", "completion_ids", "features")
        prompts, completions, ids, features = ([getattr(sample, name) for sample in ordered] for name in names)
        return cls(prompts, completions, ids, features, diagnostics)

    def __len__(self) -> int:
        return len(self.completions)


@dataclass
class _Job:
    """One prompt's progress."""

    index: int
    prompt: Prompt
    row: dict[str, Any]
    log_kappa: float = math.inf
    drawn: int = 0
    accepted: int = 0


class QRS:
    """Quasi-rejection sampling from a target. Every sample meets the constraints.

    Args:
        target: A fitted target.
        proposal: A model, its name or a `Proposal`. None means the base model.
    """

    def __init__(self, target: Target, proposal: Any = None) -> None:
        target.require_fit()
        self.target, self.sampler = target, as_sampler(proposal, target.reference)
        self.diagnostics: dict[str, Any] = {}

    def sample(
        self,
        n: int,
        prompts: Any = None,
        acceptance_rate: float | None = None,
        max_tvd: float | None = None,
        **options: Any,
    ) -> Samples:
        """`n` completions per prompt. The arguments are those of `stream`."""
        return Samples.of(list(self.stream(n, prompts, acceptance_rate, max_tvd, **options)), self.diagnostics)

    def stream(
        self,
        n: int,
        prompts: Any = None,
        acceptance_rate: float | None = None,
        max_tvd: float | None = None,
        *,
        calibration_samples: int = 256,
        max_samples: int | None = None,
        seed: int | None = None,
    ) -> Iterator[Sample]:
        """Yield samples as they are accepted. `self.diagnostics` is complete once the stream ends.

        κ is set for each prompt on a pool that is then discarded, so calibration cannot bias the samples. With neither
        a rate nor a TVD, sampling is exact where the weights have a known bound; otherwise a quarter of the samples
        that meet the constraints are accepted.

        Args:
            n: Completions per prompt.
            prompts: Strings, chats, rows or a dataset. None means unconditional generation.
            acceptance_rate: The share of the proposal's samples to keep.
            max_tvd: The largest total variation distance from p to allow.
            calibration_samples: Each prompt's first pool. It grows while few of its samples pass or reach κ.
            max_samples: The most draws per prompt after calibration. None means 2,000 for each one wanted.
            seed: Fixes the samples. None takes one from torch's generator.
        """
        if acceptance_rate is not None and max_tvd is not None:
            raise ValueError("Give acceptance_rate or max_tvd, not both: each fixes the other.")
        for name, share in (("acceptance_rate", acceptance_rate), ("max_tvd", max_tvd)):
            if share is not None and not 0 < share <= 1:
                raise ValueError(f"{name}={share} must be above 0 and at most 1.")
        _require_counts(
            n=n, calibration_samples=calibration_samples, max_samples=1 if max_samples is None else max_samples
        )
        rule = acceptance_rate, max_tvd, calibration_samples
        return self._stream(n, prompts, rule, max_samples or 2000 * n, self._seed(seed))

    def diagnose(self, prompts: Any = None, num_samples: int = 4096, seed: int | None = None) -> Table:
        """Acceptance rate, TVD, its bound, KL and the moments over the whole range of κ, from one pool per prompt."""
        seed, rows = self._seed(seed), Table()
        for jobs in self._jobs(prompts):
            for job, batch in zip(jobs, self._draw(jobs, [num_samples] * len(jobs), seed, "curve"), strict=True):
                if pool := self._pool(batch):
                    rows += _rows(job, pool.curve(pool.grid(_CURVE_POINTS), seed))
        return rows

    def resample(self, n: int, prompts: Any = None, pool_size: int = 64, seed: int | None = None) -> Samples:
        """Sampling-importance-resampling: each completion is picked by weight from its own `pool_size` draws.

        The cost is fixed, and the bias falls as the pool grows. A pool in which nothing passes gives no completion.
        """
        _require_counts(n=n, pool_size=pool_size)
        seed, samples, table = self._seed(seed), [], Table()
        generator = np.random.default_rng(seed)
        for jobs in self._jobs(prompts, at_once=max(1, _ROUND // (n * pool_size))):
            for job, batch in zip(jobs, self._draw(jobs, [n * pool_size] * len(jobs), seed, "sir"), strict=True):
                log_weights = self.target.log_weights(batch)
                noisy = (log_weights + torch.from_numpy(generator.gumbel(size=len(batch)))).view(n, pool_size)
                best, picked = noisy.max(1)
                samples += self._samples(job, batch[(picked + torch.arange(n) * pool_size)[best.isfinite()]])
                ess = float(effective_size(log_weights, torch.arange(len(batch)) // pool_size).mean())
                table.append({**job.row, "ess": ess, "drawn": len(batch), "accepted": int(best.isfinite().sum())})
        self._summarise(table, Table(), n, f"nothing met the constraints in some pools of {pool_size}")
        return Samples.of(samples, self.diagnostics)

    def _stream(
        self, n: int, prompts: Any, rule: tuple[float | None, float | None, int], budget: int, seed: int
    ) -> Iterator[Sample]:
        table, curves, generator = Table(), Table(), np.random.default_rng(seed)
        rows = as_rows(prompts)
        wanted = n * len(rows) if isinstance(rows, list) or hasattr(rows, "num_rows") else None
        with tqdm(desc="Accepted", total=wanted, delay=2, disable=self.sampler.lm.world.rank > 0) as bar:
            for jobs in self._jobs(rows):
                curves += self._calibrate(jobs, *rule, seed)
                while active := [job for job in jobs if job.accepted < n and job.drawn < budget]:
                    sizes = [min(_next_round(job, n, len(active)), budget - job.drawn) for job in active]
                    for job, batch in zip(active, self._draw(active, sizes, seed, "sample"), strict=True):
                        log_weights = self.target.log_weights(batch)
                        if job.row["exact"] and log_weights.max() > job.log_kappa + 1e-6:
                            job.row["exact"] = False  # A feature that looked binary is not.
                        thresholds = torch.from_numpy(job.log_kappa - generator.exponential(size=len(batch)))
                        kept = batch[log_weights > thresholds][: n - job.accepted]
                        job.drawn, job.accepted = job.drawn + len(batch), job.accepted + len(kept)
                        bar.update(len(kept))
                        yield from self._samples(job, kept)
                table += [{**job.row, "drawn": job.drawn, "accepted": job.accepted} for job in jobs]
        self._summarise(table, curves, n, f"max_samples={budget} draws ran out")

    def _calibrate(self, jobs: list[_Job], rate: float | None, tvd: float | None, size: int, seed: int) -> Table:
        """Set each job's κ, and return the curves."""
        target, curves = self.target, Table()
        on_base = rate is None and self.sampler.draws_from(target.reference) and not target.declaration.rewards
        batches: dict[int, Drawn] = {}
        while jobs:
            sizes = [len(batches[job.index]) if job.index in batches else size for job in jobs]
            unsettled = []
            for job, new in zip(jobs, self._draw(jobs, sizes, seed, "calibrate", sizes[0], len(batches)), strict=True):
                batch = batches[job.index] = Drawn.join([batches.get(job.index), new])
                values, pool = target.values(batch, target.steered), self._pool(batch)
                exact = on_base and tvd is None and bool(((values == 0) | (values == 1)).all())
                if exact:
                    job.log_kappa = float(target.coefficients(batch[:1]).clamp(min=0).sum())
                elif pool and tvd is not None:
                    job.log_kappa = pool.kappa_for_tvd(tvd, seed)
                elif pool:
                    job.log_kappa = pool.kappa_for_acceptance(rate or pool.pass_rate / 4)
                reached = 0 if not pool else (pool.log_weights >= (job.log_kappa - 1e-6 if tvd else -math.inf)).sum()
                if reached < _TAIL and not exact and len(batch) < _GROWTH * size:
                    unsettled.append(job)
                    continue
                job.row["exact"] = exact
                if pool:
                    job.row.update(_rows(job, pool.curve(np.array([job.log_kappa]), seed))[0])
                    curves += _rows(job, pool.curve(pool.grid(_CURVE_POINTS), seed))
                elif not exact:
                    job.log_kappa = -math.inf  # With no weight to judge by, keep whatever passes.
                job.row["trusted"] = exact or bool(reached >= _TAIL)
            jobs = unsettled
        return curves

    def _jobs(self, prompts: Any, at_once: int = _PROMPTS_AT_ONCE) -> Iterator[list[_Job]]:
        rows = enumerate(as_rows(prompts))
        while block := list(islice(rows, at_once)):
            encoded = self.target.reference.encode(row for _, row in block)
            yield [_Job(i, p, {"prompt": text_of(p.content)}) for (i, _), p in zip(block, encoded, strict=True)]

    def _draw(self, jobs: list[_Job], sizes: list[int], *seed: Any) -> list[Drawn]:
        prompts = [job.prompt for job, size in zip(jobs, sizes, strict=True) for _ in range(size)]
        batch = draw_many(self.target, prompts, self.sampler, *seed, jobs[0].index, jobs[0].drawn)
        return [batch[rows] for rows in torch.arange(len(batch)).split(sizes)]

    def _pool(self, batch: Drawn) -> WeightPool | None:
        log_weights, names = self.target.log_weights(batch), self.target.declaration.features
        features = {f"moment/{name}": column.numpy() for name, column in zip(names, batch.features.T, strict=True)}
        return WeightPool(log_weights.numpy(), features) if log_weights.isfinite().any() else None

    def _samples(self, job: _Job, batch: Drawn) -> list[Sample]:
        names = self.target.declaration.features
        return [
            Sample(job.index, job.prompt.content, completion, ids, dict(zip(names, values, strict=True)))
            for completion, ids, values in zip(
                batch.completions, batch.completion_ids, batch.features.tolist(), strict=True
            )
        ]

    def _summarise(self, table: Table, curves: Table, n: int, reason: str) -> None:
        short = [row for row in table if row["accepted"] < n]
        stopped = None
        if short:
            stopped = f"{len(short)} of {len(table)} prompts have fewer than {n} completions: {reason}."
            warnings.warn(f"{stopped} Allow more draws, or use a proposal nearer to the target.", stacklevel=3)
        if not all(row.get("trusted", True) for row in table):
            warnings.warn("Too few calibration samples passed or reached κ, so the TVD may be too low.", stacklevel=3)
        floats = dict.fromkeys(name for row in table for name, value in row.items() if isinstance(value, float))
        means = {name: statistics.fmean(row[name] for row in table if name in row) for name in floats}
        totals = {name: sum(row[name] for row in table) for name in ("drawn", "accepted")}
        exact = all(row.get("exact") for row in table)
        self.diagnostics = {**means, **totals, "exact": exact, "stopped": stopped, "per_prompt": table, "curve": curves}

    def _seed(self, seed: int | None) -> int:
        return self.sampler.lm.world.gather(lambda: int(torch.randint(2**31, ())))[0] if seed is None else seed


def _next_round(job: _Job, n: int, sharing: int) -> int:
    """About enough draws for the completions still wanted."""
    rate = max(job.row.get("acceptance_rate", 0.0), 1e-4)
    return min(math.ceil((n - job.accepted) / rate) + 4, max(64, _ROUND // sharing))


def _rows(job: _Job, curve: Curve) -> list[dict[str, Any]]:
    return [
        {"prompt": job.row["prompt"], "log_kappa": float(log_kappa)}
        | {
            name + suffix: float(value)
            for name, values in curve.estimates.items()
            for suffix, value in zip(("", "_low", "_high"), values[:, point], strict=True)
        }
        for point, log_kappa in enumerate(curve.log_kappas)
    ]


def _require_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name}={value!r} must be a whole number, at least 1.")
