"""What describes the distribution that drew some samples."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ebm.labels import indicator
from ..ebm.records import Scored
from ..ebm.target import Target
from ..maths.groups import group_mean, index_of, members
from ..maths.importance import Estimate, Z, mean
from ..maths.rewards import unscored
from .census import Panel
from .verdicts import Measure

# The most labels of one feature in a step's log.
_LOGGED_LABELS = 16

# How pages name a quantity. A feature's name follows.
LABELS = {
    "moment": "",
    "moment_passing": "where constraints hold:",
    "constraint_rate": "all constraints hold",
    "unsolved": "prompts with no right answer",
    "kl_p_pi": "KL(p‖π)",
    "kl_pi_a": "KL(π‖a)",
    "kl_p_a": "KL(p‖a)",
    "share_distance": "distance from the wanted shares:",
    "tvd": "TVD(p, π)",
    "log_z": "log Z",
    "length": "length in tokens",
    "truncated": "cut off at the length cap",
    "spread": "deviation between prompts:",
    "lowest_prompt": "lowest prompt:",
    "highest_prompt": "highest prompt:",
}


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


def sample_values(
    target: Target, batch: Scored, by_group: bool = True, every_label: bool = False
) -> dict[Quantity, Tensor]:
    """For each quantity, the values whose mean it is. Logs have only a few labels, the same in every batch."""
    declared, passes, found = target.declaration, target.passes(batch), {}
    columns = target.numbers(batch)
    if not every_label:
        logged = {*declared.features, *_logged_labels(target)}
        columns = {name: column for name, column in columns.items() if name in logged}
    for name, column in columns.items():
        found[Quantity("moment", name)] = column
        if target.constrained and name not in target.required and passes.any() and not _is_moot(target, name):
            found[Quantity("moment_passing", name)] = column[passes]
    if by_group and declared.moments_by is not None:
        index, groups = index_of(map(target.group_of, batch.prompts))
        for group, rows in zip(groups, members(index), strict=True):
            found.update({Quantity("moment", name, group): column[rows] for name, column in columns.items()})
    if target.constrained:
        found[Quantity("constraint_rate")] = passes.double()
    if declared.rewards:
        scored = ~unscored(batch.rewards)
        found[Quantity("reward")] = target.reward(batch)[scored if scored.any() else ~scored]
    if len(declared.rewards) > 1:
        given = {name: own[~own.isnan()] for name, own in zip(declared.rewards, batch.rewards.T, strict=True)}
        found.update({Quantity("reward", name): own for name, own in given.items() if len(own)})
    last = batch.ids[torch.arange(len(batch)), batch.lengths - 1]
    ended = torch.isin(last, torch.tensor(target.reference.stop_ids, dtype=torch.long))
    return {**found, Quantity("length"): batch.lengths.double(), Quantity("truncated"): (~ended).double()}


def _is_moot(target: Target, name: str) -> bool:
    """Whether a label's share among passing samples says nothing new, since only shares forbid anything."""
    return name not in target.declaration.features and not target.required


def _logged_labels(target: Target) -> list[str]:
    labels = {name: target.fixed_labels(name)[:_LOGGED_LABELS] for name in target.labelled}
    return [indicator(name, label) for name, own in labels.items() for label in own]


def goals(target: Target) -> dict[str, float]:
    """Each moment's goal, named to sort beside it."""
    declared, found = target.declaration, {}
    for name in [*declared.goals, *_logged_labels(target)]:
        low, high = declared.moments.get(name, (-math.inf, math.inf))
        sides = {"goal": low} if low == high else {"goal_low": low, "goal_high": high}
        found.update({f"moment/{name}_{side}": value for side, value in sides.items() if math.isfinite(value)})
    return found


def between_prompts(values: Tensor, panel: Panel) -> dict[str, Measure]:
    """How prompts differ in their means: `spread`, their deviation, and the `lowest_prompt` and `highest_prompt`.

    One half of the panel is set against the other, so that sampling noise passes for no difference.
    """
    slot, halves = panel.slot, (~panel.second_half, panel.second_half)
    first, second = (group_mean(values[half], slot[half]) for half in halves)
    prompts, noise = len(first), (values - group_mean(values, slot)[slot]).square().mean() * 2 * len(first) / len(slot)
    scale = prompts / (prompts - 1) if panel.sampled else 1.0
    products = (first - first.mean()) * (second - second.mean()) * scale
    variance = max(float(products.mean()), 0.0)
    error = math.sqrt(float(2 * variance * noise + noise**2) / prompts)
    error = max(error, mean(products).stderr) if panel.sampled else error
    low, high = math.sqrt(max(variance - Z * error, 0.0)), math.sqrt(variance + Z * error)
    found = {"spread": Measure(math.sqrt(variance), (high - low) / (2 * Z), low, high)}
    for name, pick in (("lowest_prompt", torch.argmin), ("highest_prompt", torch.argmax)):
        chosen = torch.where(panel.second_half, pick(first), pick(second))
        found[name] = Measure.of_mean(values[slot == chosen])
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
