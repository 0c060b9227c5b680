"""Measure a model against a target, on fresh samples."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..ebm.declaration import describe
from ..ebm.drawing import draw_many
from ..ebm.proposal import Sampler
from ..ebm.records import Drawn, Scored, total
from ..ebm.selection import select_prompts
from ..ebm.tables import Table
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..lm.prompts import Prompt
from ..maths.groups import index_of, members
from ..maths.importance import Estimate, Weighted, interval, mean

# Estimates under p are normalised per prompt, so they want this many samples of each.
PER_PROMPT = 32


@dataclass(frozen=True)
class Quantity:
    """What is measured: `kind`, such as `moment` or `tvd`, and for a moment its feature and group."""

    kind: str
    feature: str = ""
    group: str | None = None

    def __str__(self) -> str:
        return "/".join(
            [self.kind, *[self.feature] * bool(self.feature), *[self.group or ""] * (self.group is not None)]
        )


@dataclass(frozen=True)
class Evaluation:
    """`estimates` have standard errors and `figures` do not. `samples` are the model's own."""

    target: Target
    estimates: dict[Quantity, Estimate]
    samples: Drawn
    figures: dict[str, float] = field(default_factory=dict)
    # The base model on the same prompts.
    base: "Evaluation | None" = None

    @property
    def goals(self) -> dict[str, tuple[float, float]]:
        declared = self.target.declaration
        return {**declared.moments, **dict.fromkeys(declared.constraints, (1.0, 1.0))}

    def comparison(self, tolerance: float = 0.0) -> Table:
        """As `table`, with the base model's value and interval as `before`, and this model's as `after`."""
        names = ("quantity", "feature", "group")
        before = {tuple(map(row.get, names)): row for row in self.base.table()} if self.base else {}
        rows = Table()
        for row in self.table(tolerance)[: len(self.estimates)]:
            rows.append({name: row[name] for name in (*names, "goal")})
            for when, source in (("before", before.get(tuple(map(row.get, names)), {})), ("after", row)):
                rows[-1] |= {
                    when: source.get("value"),
                    f"{when}_low": source.get("low"),
                    f"{when}_high": source.get("high"),
                }
            rows[-1]["met"] = row["met"]
        return rows

    def metrics(self) -> dict[str, float]:
        """Flat, with each standard error under its estimate's name and `_se`."""
        flat = {}
        for quantity, (value, stderr) in self.estimates.items():
            flat[str(quantity)], flat[f"{quantity}_se"] = value, stderr
        return {**flat, **goals(self.target), **self.figures}

    def table(self, tolerance: float = 0.0) -> Table:
        """A row per estimate, with its 95% interval. A goal is `met` if the interval comes within `tolerance` of it."""
        wanted, rows = self.goals, Table()
        statistics = sample_statistics(self.target, self.samples)
        for quantity, estimate in self.estimates.items():
            low, high = interval(estimate, statistics[quantity][0] if quantity in statistics else None)
            row: dict[str, Any] = {"quantity": quantity.kind, "feature": quantity.feature, "group": quantity.group}
            row.update(value=estimate.value, low=low, high=high, stderr=estimate.stderr, goal=None, met=None)
            if quantity.kind == "moment" and (goal := wanted.get(quantity.feature)):
                met = low - tolerance <= goal[1] and goal[0] <= high + tolerance
                row.update(goal=describe(*goal), met=met)
            rows.append(row)
        return Table(rows + [{"quantity": name, "feature": "", "value": value} for name, value in self.figures.items()])


def sample_statistics(target: Target, batch: Scored, by_group: bool = True) -> dict[Quantity, tuple[Tensor, Any]]:
    """The values whose mean describes the distribution that drew the batch, and the rows that they come from."""
    declared, passes, everyone = target.declaration, target.passes(batch), slice(None)
    found: dict[Quantity, tuple[Tensor, Any]] = {}
    columns = dict(zip(declared.features, batch.features.T, strict=True))
    for name, column in columns.items():
        found[Quantity("moment", name)] = column, everyone
        if target.required and name not in target.required and passes.any():
            found[Quantity("moment_passing", name)] = column[passes], passes
    if by_group and declared.moments_by is not None:
        index, groups = index_of(map(target.group_of, batch.prompts))
        for group, rows in zip(groups, members(index), strict=True):
            found.update({Quantity("moment", name, group): (column[rows], rows) for name, column in columns.items()})
    if target.required:
        found[Quantity("constraint_rate")] = passes.double(), everyone
    if declared.rewards:
        found[Quantity("reward")] = target.reward(batch), everyone
    if len(declared.rewards) > 1:
        found.update(
            {Quantity("reward", n): (v, everyone) for n, v in zip(declared.rewards, batch.rewards.T, strict=True)}
        )
    return {**found, Quantity("length"): (batch.lengths.double(), everyone)}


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


def spread_over(target: Target, dataset: Any, samples: int, distinct: int, seed: int = 0) -> tuple[list[Prompt], bool]:
    """`samples` prompts or just over: about `distinct` of the dataset's, equally often. Also whether some are not."""
    groups, sampled = select_prompts(target, dataset, max(1, distinct), seed)
    prompts = [prompt for own in groups.values() for prompt in own]
    return [prompt for prompt in prompts for _ in range(math.ceil(samples / len(prompts)))], sampled


def describe_samples(target: Target, batch: Drawn, sampled_prompts: bool) -> Evaluation:
    """If the prompts are a sample of more, their choice is part of the error."""
    estimates = {
        quantity: mean(values, batch.group[rows] if sampled_prompts else None)
        for quantity, (values, rows) in sample_statistics(target, batch).items()
    }
    ids = batch.completion_ids
    estimates.update({Quantity(f"distinct_{n}"): distinct(ids, n) for n in (1, 2, 3) if batch.lengths.max() >= n})
    return Evaluation(target, estimates, batch)


def evaluate(target: Target, policy: LanguageModel, base: Drawn, sampled_prompts: bool, seed: int) -> Evaluation:
    """Moments, divergences and ESS.

    The estimates under p use an equal mixture of π and a as proposal. Samples from π alone would miss the modes that
    it has lost, and those from a alone would rarely meet the target.

    Args:
        target: A fitted target.
        policy: π.
        base: Samples from a. The policy completes the same prompts.
        sampled_prompts: The prompts are a sample of more.
        seed: Fixes the policy's samples.
    """
    own = draw_many(target, base.prompts, Sampler(policy), seed, "policy", measuring=True)
    divergences = {"kl_pi_a": mean(total(own.log_q) - total(own.log_a), own.group if sampled_prompts else None)}

    passing = target.passes(base).nonzero()[:, 0]
    log_pi = base.log_a.clone()  # Samples that fail have no weight, whatever this holds for them.
    log_pi[passing] = policy.world.score(policy, *base[passing].sequences)
    both = Drawn.join([own, replace(base, log_q=log_pi)])
    log_pi, log_a, score = total(both.log_q), total(both.log_a), target.score(both)
    log_mixture = torch.logaddexp(log_pi, log_a) - math.log(2)
    under_p = Weighted(log_a + score - log_mixture, both.group, sampled_prompts)
    if under_p.ess.any():
        divergences["kl_p_pi"] = under_p.kl(log_a + score - log_pi)
        divergences["kl_p_a"] = under_p.kl(score)
        divergences["tvd"] = under_p.tvd((log_pi - log_mixture).exp())
        divergences["log_z"] = under_p.log_z()
    figures: dict[str, Any] = {
        "ess": under_p.ess.sum(),
        "ess_per_prompt": under_p.ess.median(),
        "trusted": under_p.trusted,
    }
    estimates = describe_samples(target, own, sampled_prompts).estimates
    estimates.update({Quantity(name): estimate for name, estimate in divergences.items()})
    before = describe_samples(target, base, sampled_prompts)
    before.estimates[Quantity("kl_pi_a")] = Estimate(0.0, 0.0)
    if under_p.ess.any():
        before.estimates[Quantity("kl_p_pi")] = divergences["kl_p_a"]
        before.estimates[Quantity("tvd")] = under_p.tvd((log_a - log_mixture).exp())
    return Evaluation(target, estimates, own, {name: float(value) for name, value in figures.items()}, before)
