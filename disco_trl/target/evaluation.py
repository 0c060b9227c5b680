"""Measure a model against a target, on fresh samples."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..lm.model import LanguageModel
from ..lm.prompts import Prompt
from ..maths.groups import index_of, members
from ..maths.importance import Estimate, Weighted, mean
from .proposal import Sampler
from .rollout import Rollout, total
from .target import Target

_BLOCK = 2048


@dataclass(frozen=True)
class Evaluation:
    """`estimates` have standard errors and `figures` do not. `samples` are the model's own."""

    estimates: dict[str, Estimate]
    figures: dict[str, float]
    samples: Rollout

    def metrics(self) -> dict[str, float]:
        """Flat, with each standard error under its estimate's name and `_se`."""
        flat = {}
        for name, (value, stderr) in self.estimates.items():
            flat[name], flat[f"{name}_se"] = value, stderr
        return {**flat, **self.figures}


def sample_statistics(target: Target, batch: Rollout, by_group: bool = True) -> dict[str, Tensor]:
    """By logged name, the values whose mean describes the distribution that drew the batch."""
    declared, passes = target.declaration, target.passes(batch)
    values: dict[str, Tensor] = {}
    for name, column in zip(declared.features, batch.features.T, strict=True):
        values[f"moment/{name}"] = column
        if target.required and name not in target.required and passes.any():
            values[f"moment_passing/{name}"] = column[passes]
    if by_group and declared.moments_by is not None:
        index, groups = index_of(map(target.group_of, batch.prompts))
        for group, rows in zip(groups, members(index), strict=True):
            for name, column in zip(declared.features, batch.features[rows].T, strict=True):
                values[f"moment/{name}/{group}"] = column
    if target.required:
        values["constraint_rate"] = passes.double()
    if declared.rewards:
        values["reward"] = target.reward(batch)
        if len(declared.rewards) > 1:
            values.update(zip((f"reward/{name}" for name in declared.rewards), batch.rewards.T, strict=True))
    return {**values, "length": batch.lengths.double()}


def goals(target: Target) -> dict[str, float]:
    """Each moment's goal, named to sort beside it."""
    found = {}
    for name, (low, high) in target.declaration.moments.items():
        sides = {"goal": low} if low == high else {"goal_low": low, "goal_high": high}
        found.update({f"moment/{name}_{side}": value for side, value in sides.items() if math.isfinite(value)})
    return found


def distinct(completions: list[list[int]], n: int) -> Estimate:
    """The share of token n-grams that are distinct, pooled over the samples. It falls as the sample grows."""
    holders: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for sample, ids in enumerate(completions):
        for gram in zip(*(ids[i:] for i in range(n)), strict=False):
            holders[gram].add(sample)
    sizes = torch.tensor([max(len(ids) - n + 1, 0) for ids in completions], dtype=torch.float64)
    alone = torch.tensor([min(held) for held in holders.values() if len(held) == 1], dtype=torch.long)
    # The jackknife: leaving a sample out removes the n-grams that it alone holds.
    without = (len(holders) - alone.bincount(minlength=len(sizes))) / (sizes.sum() - sizes)
    return Estimate(float(len(holders) / sizes.sum()), mean(without).stderr * (len(sizes) - 1))


def draw_many(target: Target, prompts: list[Prompt], sampler: Sampler, *seed: object, weigh: bool = True) -> Rollout:
    """`Target.draw` in blocks, with progress."""
    starts = tqdm(range(0, len(prompts), _BLOCK), "Sampling", delay=5, leave=False, disable=target.world.rank > 0)
    return Rollout.join([target.draw(prompts[i : i + _BLOCK], sampler, *seed, i, weigh_failed=weigh) for i in starts])


def describe_samples(target: Target, batch: Rollout) -> dict[str, Estimate]:
    estimates = {name: mean(values) for name, values in sample_statistics(target, batch).items()}
    ids = batch.completion_ids
    return {**estimates, **{f"distinct_{n}": distinct(ids, n) for n in (1, 2, 3) if batch.lengths.max() >= n}}


def evaluate(target: Target, policy: LanguageModel, base: Rollout, seed: int) -> Evaluation:
    """Moments, divergences and ESS.

    The estimates under p use an equal mixture of π and a as proposal. Samples from π alone would miss the modes that
    it has lost, and those from a alone would rarely meet the target.

    Args:
        target: A fitted target.
        policy: π.
        base: Samples from a. The policy completes the same prompts.
        seed: Fixes the policy's samples.
    """
    own = draw_many(target, base.prompts, Sampler(policy), seed, "policy")
    estimates = describe_samples(target, own)
    estimates["kl_pi_a"] = mean(total(own.log_q) - total(own.log_a))

    passing = target.passes(base).nonzero()[:, 0]
    mine = base[passing[target.world.share(len(passing))]]
    log_pi = base.log_a.clone()  # Samples that fail have no weight, whatever this holds for them.
    log_pi[passing] = torch.cat(target.world.run_models(lambda: policy.score(*mine.sequences)))
    both = Rollout.join([replace(own, log_pi=own.log_q), replace(base, log_pi=log_pi)])
    log_pi, log_a, score = total(both.log_pi), total(both.log_a), target.score(both)
    log_mixture = torch.logaddexp(log_pi, log_a) - math.log(2)
    under_p = Weighted(log_a + score - log_mixture, both.group)
    if under_p.ess.any():
        estimates["kl_p_pi"] = under_p.kl(log_a + score - log_pi)
        estimates["kl_p_a"] = under_p.kl(score)
        estimates["tvd"] = under_p.tvd((log_pi - log_mixture).exp())
        estimates["log_z"] = under_p.log_z()
    figures = {
        **goals(target),
        "ess": float(under_p.ess.sum()),
        "ess_per_prompt": float(under_p.ess.median()),
        "trusted": float(under_p.trusted),
    }
    return Evaluation(estimates, figures, own)
