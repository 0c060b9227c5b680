"""A batch's figures under GRPO's names."""

import torch
from torch import Tensor

from ..ebm.records import Scored
from ..ebm.target import Target
from ..learning.best import standardised
from ..maths.groups import group_sum
from ..maths.rewards import unscored
from ..measuring.statistics import Quantity, sample_values


def grpo_figures(target: Target, batch: Scored) -> dict[str, float]:
    """As in TRL, a reward's figures leave out the samples for which it was None."""
    cut = sample_values(target, batch, by_group=False)[Quantity("truncated")].bool()
    found = {"completions/clipped_ratio": float(cut.double().mean())}
    for kind, lengths in (("length", batch.lengths), ("terminated_length", batch.lengths[~cut])):
        for name, reduce in (("mean", torch.mean), ("min", torch.min), ("max", torch.max)):
            found[f"completions/{name}_{kind}"] = float(reduce(lengths.double())) if len(lengths) else 0.0
    for name, values in zip(target.declaration.rewards, batch.rewards.T, strict=True):
        if len(given := values[~values.isnan()]):
            found |= {f"rewards/{name}/mean": float(given.mean()), f"rewards/{name}/std": _deviation(given)}
    rewards, scored = target.reward(batch), ~unscored(batch.rewards)
    varied = group_sum(standardised(rewards, scored, batch.group).abs(), batch.group)[batch.group] > 0
    return found | {
        "reward_std": _deviation(rewards[scored]),
        "frac_reward_zero_std": 1 - float(varied.double().mean()),
    }


def _deviation(values: Tensor) -> float:
    return float(values.std()) if len(values) > 1 else 0.0
