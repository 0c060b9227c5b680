"""Weighted maximum likelihood on the pool that fitted λ, for targets too rare to meet on-policy at first."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ebm.records import Completions, total
from ..ebm.target import Target
from ..learning.weights import TrainedWeights, drop_momentum
from ..lm.model import LanguageModel
from ..maths.importance import mean, normalised
from .credit import Credit
from .rollout import Rollout
from .step_size import StepSize
from .update import Updater

_SAMPLES, _STEPS, _STEP_KL, _RATE, _DRIFT = 64, 32, 0.02, 1e-6, 0.3


def starts_slowly(target: Target, samples: int) -> bool:
    """Whether a batch from a would hold under two samples that matter to p."""
    return math.exp(-target.report.kl) * samples < 2


class Drift:
    """KL(π_start‖π), from samples of the policy as it is now. One serves all the stages of a fit."""

    def __init__(self, policy: LanguageModel, pool: Completions) -> None:
        self.policy = policy
        prompts = [prompt.ids for prompt in pool.spaced(256).prompts]
        prompts *= -(-256 // len(prompts))
        rows, uniforms = policy.world.share(len(prompts)), policy.uniforms(len(prompts), "drift")
        parts = policy.world.run_models(lambda: policy.sample(prompts[rows], uniforms[rows]))
        self.sequences = prompts, torch.cat([p.ids for p in parts]), torch.cat([p.lengths for p in parts])
        self.start = total(policy.world.score(policy, *self.sequences))

    def is_within(self, bound: float) -> bool:
        drift = mean(self.start - total(self.policy.world.score(self.policy, *self.sequences)))
        return drift.value + 2 * drift.stderr <= bound


def warm_start(
    target: Target,
    updater: Updater,
    optimizer: Any,
    pool: Rollout,
    credit: Credit,
    max_grad_norm: float,
    drift: Drift,
    trained: TrainedWeights,
) -> None:
    """Raise the likelihood of heavy samples while that of a held-out quarter rises too, and π stays near a."""
    world, policy = updater.world, updater.policy
    weights = normalised(target.log_weights(pool), pool.group)
    drawn = torch.multinomial(weights, 4 * _SAMPLES, replacement=True, generator=torch.Generator().manual_seed(0))
    rows, counts = drawn.unique(return_counts=True)
    if len(rows) < 4:
        return
    held = torch.arange(len(rows)) % 4 == 0
    check, check_counts = pool[rows[held]], counts[held]
    rows, counts = rows[~held], counts[~held]
    ordinary = pool.spaced(96)

    def likelihood(batch: Rollout) -> Tensor:
        return total(world.score(policy, *batch.sequences))

    def held_out() -> float:
        return float(likelihood(check) @ check_counts.double() / check_counts.sum())

    size = StepSize(policy, trained, _STEP_KL, _RATE)
    rates, best = [group["lr"] for group in optimizer.param_groups], held_out()
    generator = torch.Generator().manual_seed(0)
    for step in range(_STEPS):
        chosen = torch.randperm(len(rows), generator=generator)[:_SAMPLES]
        chosen = chosen.repeat(-(-world.size // len(chosen)))
        batch = pool[rows[chosen]]
        batch = replace(
            batch,
            advantages=batch.mask * credit.decisive(batch) * (counts[chosen] / counts[chosen].float().mean())[:, None],
        )
        for group in optimizer.param_groups:
            group["lr"] = size.rate
        before = trained.copy()
        size.before(ordinary, step, size.rate)
        updater.backward(batch[world.share(len(batch))], fresh=True, samples=len(batch) / world.size)
        updater.step(optimizer, max_grad_norm)
        size.after()
        if not drift.is_within(_DRIFT):
            for keep in (0.5, 0.5, 0.0) if before else ():
                trained.restore(before, keep)
                if drift.is_within(_DRIFT):
                    break
            break
        score = held_out()
        if step >= 6 and score < best + 0.02:
            break
        best = score
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    drop_momentum(optimizer)
