"""Weighted maximum likelihood on samples that already exist: the fit's, a user's or a sampler's."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from statistics import fmean

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..critics.base import Critic, Rollout
from ..ebm.records import Completions, Drawn, total
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..maths.importance import Weighted, mean, normalised
from .controllers.rate import LearningRate
from .probe import StepProbe
from .records import Update
from .update import Updater
from .weights import TrainedWeights, drop_momentum

# `follow` ends at this KL(p‖π), or when so many steps bring no gain on those before, or after so many in all.
_NEAR, _PATIENCE, _MOST_STEPS = 1.0, 8, 128


def starts_slowly(target: Target, samples: int) -> bool:
    """Whether a batch from a would hold under two samples that matter to p."""
    return math.exp(-target.report.kl) * samples < 2


class Drift:
    """KL(π_start‖π), on samples of the policy as it is now, for a pool's prompts."""

    def __init__(self, policy: LanguageModel, pool: Completions, samples: int = 256) -> None:
        self.policy = policy
        prompts = [prompt.ids for prompt in pool.spaced(samples).prompts]
        prompts *= math.ceil(samples / len(prompts))
        rows, uniforms = policy.world.share(len(prompts)), policy.uniforms(len(prompts), "drift")

        def draw() -> tuple[Tensor, Tensor]:
            drawn = policy.sample(prompts[rows], uniforms[rows])
            return drawn.ids, drawn.lengths

        ids, lengths = zip(*policy.world.run_models(draw), strict=True)
        self.sequences = prompts, torch.cat(ids), torch.cat(lengths)
        self.start = total(policy.world.score(policy, *self.sequences))

    def is_within(self, bound: float) -> bool:
        """With two standard errors to spare."""
        drift = mean(self.start - total(self.policy.world.score(self.policy, *self.sequences)))
        return drift.value + 2 * drift.stderr <= bound


@dataclass(eq=False)
class WarmStart:
    """Raises the likelihood of a pool's heavy samples, while that of held-out ones rises too.

    When it falls, the best weights come back and the rate is halved.

    Attributes:
        bound: The most that thin pools together may move the policy, in nats. Unbounded, it memorised their few
            successes, and JS could not recover.
        thin: A pool is thin below this many effective samples.
        step_kl: The length of its steps.
        steps: The most steps on a thin pool, and the most checks on any.
        passes: The most passes over a larger one.
        setbacks: How many halvings end the work on a larger one.
        samples: The most samples in one step.
    """

    policy: LanguageModel
    target: Target
    critic: Critic
    updater: Updater
    weights: TrainedWeights
    optimizer: Optimizer
    max_grad_norm: float
    bound: float = 0.3
    thin: int = 256
    step_kl: float = 0.02
    steps: int = 32
    passes: int = 4
    setbacks: int = 4
    samples: int = 64
    _drift: Drift | None = field(default=None, init=False)

    def __call__(self, pool: Drawn) -> None:
        """On samples whose proposal is known."""
        self.teach(pool, normalised(self.target.log_weights(pool), pool.group))

    def teach(self, pool: Completions, weights: Tensor) -> None:
        """`weights` are p/q, `(samples,)`."""
        policy, size = self.policy, float(weights.sum() ** 2 / weights.square().sum()) if weights.any() else 0.0
        rows, counts = _resampled(weights, max(round(size), self.thin))
        if len(rows) < 4:
            return
        # After a larger pool, the bound is counted from where that has brought the policy.
        drift = self._drift = (self._drift or Drift(policy, pool)) if size < self.thin else None
        heavy = Rollout.of_pool(pool[rows]) if drift and isinstance(pool, Drawn) else pool[rows]
        held, ordinary = torch.arange(len(heavy)) % max(4, len(heavy) // self.thin) == 0, pool.spaced(96)
        check, check_counts = heavy[held], counts[held].double()
        heavy, counts = heavy[~held], counts[~held] / counts[~held].float().mean()

        def held_out() -> float:
            return float(total(policy.world.score(policy, *check.sequences)) @ check_counts / check_counts.sum())

        rate, probe = LearningRate(1e-6, search=True, step_kl=self.step_kl), StepProbe(policy, self.weights)
        steps = max(self.steps, self.passes * len(heavy) // self.samples)
        every = 1 if drift else max(4, steps // self.steps)
        best, kept, setbacks = held_out(), self.weights.copy(), 0
        for step, chosen in enumerate(islice(_batches(len(heavy), self.samples), steps), 1):
            chosen = chosen.repeat(math.ceil(policy.world.size / len(chosen)))
            with self._paced(rate, probe, step - 1, ordinary):
                self._learn(heavy[chosen], counts[chosen])
            if drift and not drift.is_within(self.bound):
                self._retreat(drift, kept)
                break
            if step % every and step < steps:
                continue
            if (likelihood := held_out()) > best:
                best, kept = likelihood, self.weights.copy()
            elif step > rate.search_steps:
                setbacks += 1
                if kept:
                    self.weights.restore(kept)
                if drift or not kept or setbacks == self.setbacks:
                    break
                rate.back_off()
        drop_momentum(self.optimizer)

    def follow(self, draw: Callable[[int], Drawn]) -> int:
        """Learn from a fresh pool at every step, until the policy can meet the target on its own. Returns the draws.

        For a steered proposal. A mask never draws what the policy gets wrong, so the step's baseline cannot be
        estimated from it, while the likelihood's gradient needs none. Fresh pools cannot be memorised, so no bound
        applies.
        """
        policy, drawn, distances = self.policy, 0, list[float]()
        rate, probe = LearningRate(1e-6, search=True), StepProbe(policy, self.weights)
        for step in range(_MOST_STEPS):
            pool = draw(step)
            log_weights, drawn = self.target.log_weights(pool), drawn + len(pool)
            if not (passes := log_weights.isfinite()).any():
                continue
            batch, under_p = Rollout.of_pool(pool[passes]), Weighted(log_weights, pool.group)
            log_pi = policy.world.score(policy, *batch.sequences)
            log_ratios = (log_weights + total(pool.log_q)).index_add(0, passes.nonzero()[:, 0], -total(log_pi))
            distances.append(under_p.kl(log_ratios).value)
            recent, earlier = distances[-_PATIENCE:], distances[-2 * _PATIENCE : -_PATIENCE]
            if fmean(distances[-3:]) < _NEAR or (len(distances) >= 3 * _PATIENCE and fmean(recent) > fmean(earlier)):
                break
            rows = torch.arange(len(batch)).repeat(math.ceil(policy.world.size / len(batch)))
            with self._paced(rate, probe, step, batch):
                self._learn(batch[rows], under_p.weights[passes][rows].float(), log_pi[rows])
        drop_momentum(self.optimizer)
        return drawn

    @contextmanager
    def _paced(self, rate: LearningRate, probe: StepProbe, step: int, sample: Completions) -> Iterator[None]:
        """For one optimizer step, whose length is measured on `sample`."""
        pace = rate.unscheduled_pace(self.optimizer, step)
        mark = probe.mark(sample) if pace.measured else None
        with rate.applied(self.optimizer, pace):
            yield
        if mark:
            rate.update(probe.limit(mark, pace))

    def _learn(self, batch: Completions, weights: Tensor, log_pi: Tensor | None = None) -> None:
        policy = self.policy
        log_pi = policy.world.score(policy, *batch.sequences) if log_pi is None else log_pi
        advantages = batch.mask * self._decisive(batch) * weights[:, None]
        update = Update.of(batch, log_pi, advantages)
        self.updater.backward(update[policy.world.share(len(batch))], True, len(batch) / policy.world.size)
        self.updater.step(self.optimizer, self.max_grad_norm)

    def _decisive(self, batch: Completions) -> Tensor:
        """The share of each token's probability that p has and a lacks, 1 − exp(V_t − V_{t+1})."""
        if not (isinstance(batch, Rollout) and self.critic.trust.ready):
            return torch.ones(batch.ids.shape)
        values = self.critic.values(batch, batch.states)
        last = torch.arange(values.shape[1]) >= batch.lengths[:, None] - 1
        following = torch.where(last, self.target.score(batch)[:, None], values.roll(-1, 1))
        return (1 - (values - following).exp()).clamp(min=0).float()

    def _retreat(self, drift: Drift, before: list[Tensor]) -> None:
        """Halve the way from the best weights until the bound holds, and in the end undo it."""
        for keep in (0.5, 0.5, 0.0) if before else ():
            self.weights.restore(before, keep)
            if drift.is_within(self.bound):
                return


def _resampled(weights: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """The distinct rows at equal steps of weight, and how often each was met."""
    if not weights.any():
        return torch.zeros(0), torch.zeros(0)
    steps = (torch.arange(draws, dtype=torch.float64) + 0.5) / draws
    return torch.searchsorted((weights / weights.sum()).cumsum(0), steps).unique(return_counts=True)


def _batches(samples: int, size: int) -> Iterator[Tensor]:
    """Rows in a new order on each pass, in batches of nearly equal size."""
    for index in count():
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(index))
        yield from order.tensor_split(math.ceil(samples / size))
