"""How far a policy and its base are from the target.

The estimates use an equal mixture of π and a as proposal. Samples from π alone would miss the modes that it has lost,
and those from a alone would rarely meet the target.
"""

import math
from dataclasses import dataclass, replace

import torch

from ..ebm.records import Drawn, total
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..maths.coverage import depths, unseen_mass
from ..maths.importance import Estimate, Weighted
from .census import Panel

# The most of p that may lie beyond the pool's weights, for estimates to be trusted.
_UNSEEN = 0.05


@dataclass(frozen=True)
class Distances:
    """Estimates by name for the policy and for the base, and `figures` on how far to trust them."""

    policy: dict[str, Estimate]
    base: dict[str, Estimate]
    figures: dict[str, float]


def distances(target: Target, policy: LanguageModel, own: Panel, base: Panel) -> Distances:
    passing = target.passes(base.samples).nonzero()[:, 0]
    log_pi = base.samples.log_a.clone()  # Samples that fail have no weight, whatever this holds for them.
    log_pi[passing] = policy.world.score(policy, *base.samples[passing].sequences)
    both, slot = Drawn.join([own.samples, replace(base.samples, log_q=log_pi)]), torch.cat([own.slot, base.slot])
    log_pi, log_a, score = total(both.log_q), total(both.log_a), target.score(both)
    log_mixture = torch.logaddexp(log_pi, log_a) - math.log(2)
    log_weights = log_a + score - log_mixture
    under_p, reached = Weighted(log_weights, slot, own.sampled), depths(log_weights, slot)
    trusted = under_p.trusted and unseen_mass(log_weights, slot) <= _UNSEEN and _saw_favoured(target, both)
    figures = {"ess": float(reached.sum()), "ess_per_prompt": float(reached.median()), "trusted": float(trusted)}
    if not under_p.ess.any():
        return Distances({}, {}, figures)
    # Normalising each prompt on its own samples leaves a bias of about this size, which more prompts do not reduce.
    bias = float((1 / under_p.ess - 1 / slot.bincount())[under_p.ess > 0].mean())

    def widened(estimates: dict[str, Estimate]) -> dict[str, Estimate]:
        return {name: Estimate(value, math.hypot(stderr, bias)) for name, (value, stderr) in estimates.items()}

    kl_p_a = under_p.kl(score)
    after = {"kl_p_pi": under_p.kl(log_a + score - log_pi), "kl_p_a": kl_p_a}
    after |= {"tvd": under_p.tvd((log_pi - log_mixture).exp()), "log_z": under_p.log_z()}
    before = {"kl_p_pi": kl_p_a, "tvd": under_p.tvd((log_a - log_mixture).exp())}
    return Distances(widened(after), widened(before), figures)


def _saw_favoured(target: Target, pool: Drawn) -> bool:
    """Weights look even in a pool that lacks the very samples that p favours, so this asks whether it holds some."""
    passing = pool[target.passes(pool)]
    if target.declaration.rewards and any(len(column.unique()) == 1 for column in passing.rewards.T):
        return False
    if not target.steered:
        return True
    fits = [target.report.groups[target.group_of(prompt)] for prompt in passing.prompts]
    favoured = torch.tensor([fit.favoured(_UNSEEN) for fit in fits], dtype=torch.float64)
    return bool((target.tilts(passing) >= favoured - 1e-6).any())
