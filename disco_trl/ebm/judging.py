"""Fit one group's λ on a given pool, and say how far the result can be trusted."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..maths.caps import caps
from ..maths.coverage import depths, overshoot, stopped, unseen_mass
from ..maths.dual import Pool, Solution, solve
from ..maths.feasibility import Conflict, find_conflict
from ..maths.groups import group_sum
from ..maths.importance import Weighted
from ..maths.shares import Masses, share_caps, solve_shares
from .boundaries import is_binary, is_surely_binary
from .declaration import describe
from .fit import GroupFit
from .labels import indicator, positions
from .records import Drawn, Rows, total

if TYPE_CHECKING:
    from .target import Target

# The depth at which a prompt's own moments are unbiased to a fraction of a point.
DEPTH = 10.0


@dataclass(frozen=True, eq=False)
class Tally(Rows):
    """All that a fit needs of its samples. `slot` numbers their prompts, and `log_ratio` is log a − log q."""

    slot: Tensor
    features: Tensor
    rewards: Tensor
    log_ratio: Tensor

    @classmethod
    def of(cls, batch: Drawn, slot: Tensor) -> Tally:
        return cls(slot, batch.features, batch.rewards, total(batch.log_a) - total(batch.log_q))

    @property
    def group(self) -> Tensor:
        return self.slot

    def untilted(self, target: Target) -> Tensor:
        """log P − log q, without λ·φ."""
        return self.log_ratio + target.untilted(self)


@dataclass(frozen=True)
class Judgement:
    """One group's fit. Under a conflict, λ comes as near as it can; with no passing sample there is no fit.

    Attributes:
        depths: Each prompt's effective samples.
        support: The same before rewards weigh in. More samples from a cannot make up for a reward of many β.
        overshoot: The most that a moment is biased, in deviations, by samples that outweigh their whole prompt.
        hopeless: More samples are unlikely to solve the `problem`.
    """

    fit: GroupFit | None
    depths: Tensor
    support: Tensor
    problem: str | None = None
    hopeless: bool = False
    overshoot: float = 0.0


def judge(
    target: Target,
    tally: Tally,
    untilted: Tensor,
    share: float,
    depth: float = DEPTH,
    from_base: bool = False,
    listed: Tensor | None = None,
) -> Judgement:
    """Fit λ on the pool.

    Args:
        target: Its own λ is not used.
        tally: The pool.
        untilted: The log-weights to tilt.
        share: The share of the group's prompts that the pool holds.
        depth: What each prompt was drawn up to.
        from_base: The base model drew the pool, which therefore shows its moments.
        listed: Marks the entries that are no samples, but answers with their exact probabilities.
    """
    names, slot = target.steered, tally.slot
    if untilted.isneginf().all():
        met = ", ".join(f"{name!r} in {int(holds.sum())}" for name, holds in target.conditions(tally).items())
        nothing = depths(untilted, slot)
        return Judgement(None, nothing, nothing, f"None of {len(tally)} samples met every constraint ({met}).")
    if feature := lone_label_feature(target):
        return _judge_shares(target, feature, tally, untilted, share, depth, from_base, listed)
    features = target.values(tally, names)

    def pool_of(log_weights: Tensor) -> Pool:
        return Pool.of(features.numpy(), log_weights.numpy(), slot.numpy())

    def tilted(log_weights: Tensor, solution: Solution) -> Tensor:
        return log_weights + features @ torch.from_numpy(solution.lambdas)

    low, high = target.bounds
    pool, used = pool_of(untilted), torch.ones(len(tally), dtype=torch.bool)
    solution, problem, hopeless = solve(pool, low, high, share), None, False
    if not solution.interior and (conflict := find_conflict(pool, low, high)):
        problem, hopeless = _explain(target, conflict, len(tally)), _well_seen(pool, conflict, low, high, share)
        solution = solve(pool, low, high, share, ridge=0.05)
    elif names and pool.prompts > 1:
        for _ in range(2):  # Where to stop depends on λ, if only a little.
            kept = stopped(tilted(untilted, solution), slot, depth)
            shorter = pool_of(untilted.masked_fill(~kept, -math.inf))
            if (better := solve(shorter, low, high, share)).interior or not find_conflict(shorter, low, high):
                pool, used, solution = shorter, kept, better

    log_weights = tilted(untilted, solution)
    reached = support = depths(log_weights, slot)
    if target.declaration.rewards:
        plain = untilted - target.scaled_reward(tally)
        support = depths(tilted(plain, solve(pool_of(plain), low, high, ridge=0.05 * bool(problem))), slot)
    under_p, passing = Weighted(log_weights[used], slot[used]), group_sum(untilted.isfinite().double(), slot) > 0
    bias = _shallowness(reached, passing)
    lost = 0.0
    if solution.lambdas.any() and pool.prompts > 1:
        centred = (features[used].numpy() - pool.tilted(solution.lambdas)[2].mean(0)) / pool.deviations(
            solution.lambdas
        )
        lost = float(np.abs(overshoot(log_weights[used], slot[used]).numpy() @ centred).max())
    bias = bias * bool(solution.lambdas.any()) + lost
    fit = GroupFit(
        lambdas=dict(zip(names, solution.lambdas.tolist(), strict=True)),
        stderr=dict(zip(names, solution.stderr.tolist(), strict=True)),
        base=_base_means(target, tally) if from_base else {},
        samples=len(tally),
        ess=float(depths(log_weights[used], slot[used]).sum()),
        log_z=under_p.log_z(),
        kl=under_p.kl((log_weights - tally.log_ratio)[used]),
        barren=int((~passing).sum()),
        moment_error=math.hypot(solution.moment_error, bias),
        tvd_error=math.hypot(solution.tvd_error, bias / 2),
        unseen=_unseen(target, features[untilted.isfinite()], solution.lambdas, log_weights, slot),
        caps=caps(pool, solution.lambdas, slot[used].bincount()[passing].numpy()),
        row_goals=target.declaration.row_goals,
    )
    return Judgement(fit, reached, support, problem, hopeless, lost)


def lone_label_feature(target: Target) -> str | None:
    """The label feature whose shares are all that has a λ, if there is one."""
    indicators = target.declaration.indicators
    owners = {indicators[name][0] if name in indicators else None for name in target.steered}
    return owners.pop() if len(owners) == 1 else None


def label_tilts(
    target: Target, feature: str, tally: Tally, log_weights: Tensor, share: float = 1.0, sampled: Tensor | None = None
) -> tuple[Masses, Solution, Tensor]:
    """The pool's mass on each label, the λ that gives it the declared shares, and each entry's λ·φ."""
    declared, names = target.declaration, target.steered
    label = positions(tally.features[:, declared.column(feature)], [declared.indicators[name][1] for name in names])
    noisy = np.ones(len(tally)) if sampled is None else sampled.numpy()
    masses = Masses.of(label.numpy(), log_weights.numpy(), tally.slot.numpy(), len(names), noisy)
    low, high = target.bounds
    solution = solve_shares(masses, low, high, share)
    return masses, solution, torch.from_numpy(np.r_[solution.lambdas, 0])[label]


def _judge_shares(
    target: Target,
    feature: str,
    tally: Tally,
    untilted: Tensor,
    share: float,
    depth: float,
    from_base: bool,
    listed: Tensor | None,
) -> Judgement:
    """`judge`, in time and memory that grow with the samples plus the labels, and not with their product."""
    names, declared, slot = target.steered, target.declaration, tally.slot
    used = torch.ones(len(tally), dtype=torch.bool)
    sampled = used if listed is None else ~listed
    fitted = partial(label_tilts, target, feature, tally, share=share, sampled=sampled)
    masses, solution, tilts = fitted(untilted)
    if solution.interior and listed is None and len(masses.shares) > 1:
        kept = stopped(untilted + tilts, slot, depth)
        if (shorter := fitted(untilted.masked_fill(~kept, -math.inf)))[1].interior:
            (masses, solution, tilts), used = shorter, kept

    log_weights, passing = untilted + tilts, group_sum(untilted.isfinite().double(), slot) > 0
    reached = support = depths(log_weights, slot)
    if declared.rewards:
        plain = untilted - target.scaled_reward(tally)
        support = depths(plain + fitted(plain)[2], slot)
    under_p = Weighted(log_weights[used], slot[used])
    log_z, kl = under_p.log_z(), under_p.kl((log_weights - tally.log_ratio)[used])
    ess, bias, unlisted = float(depths(log_weights[used], slot[used]).sum()), 0.0, None
    if listed is None:
        bias = _shallowness(reached, passing) * bool(solution.lambdas.any())
    else:
        unlisted = float(under_p.weights[~listed].sum() / under_p.weights.sum())
        ess = 1 / max(solution.moment_error**2, 1e-9)
        log_z, kl = (estimate._replace(stderr=2 * solution.tvd_error) for estimate in (log_z, kl))
    fit = GroupFit(
        lambdas=dict(zip(names, solution.lambdas.tolist(), strict=True)),
        stderr=dict(zip(names, solution.stderr.tolist(), strict=True)),
        base=_base_means(target, tally) if from_base else {},
        samples=int(sampled.sum()),
        ess=ess,
        log_z=log_z,
        kl=kl,
        barren=int((~passing).sum()),
        moment_error=math.hypot(solution.moment_error, bias),
        tvd_error=math.hypot(solution.tvd_error, bias / 2),
        unseen=0.0,
        caps=share_caps(masses, solution.lambdas, slot[used].bincount()[passing].numpy()),
        row_goals=declared.row_goals,
        unlisted=unlisted,
    )
    problem = None if solution.interior else _explain_shares(target, feature, masses, len(tally))
    return Judgement(fit, reached, support, problem)


def _explain_shares(target: Target, feature: str, masses: Masses, samples: int) -> str:
    seen = np.asarray(masses.shares.any(0))
    held = " and ".join(f"the constraint on {name!r}" for name in target.required)
    wanted = zip(target.steered, target.bounds[0], seen, strict=False)
    missing = [target.declaration.indicators[name][1] for name, low, found in wanted if low > 0 and not found]
    where = f"In {samples} samples{' that had to meet ' * bool(held)}{held}"
    if missing:
        more = f" or {len(missing) - 5} more labels" * (len(missing) > 5)
        return f"{where}, {feature!r} was never {' or '.join(map(repr, missing[:5]))}{more}."
    if not seen[-1] and target.bounds[1].clip(max=1)[seen[:-1]].sum() < 1 - 1e-9:
        return f"{where}, {feature!r} had no other label to take the share that the declared ones leave."
    return f"{where}, too few prompts gave some labels of {feature!r} for any λ to give them their shares."


def _shallowness(reached: Tensor, passing: Tensor) -> float:
    """Shallow prompts bias λ, which its standard error does not show."""
    return float(torch.where(reached < DEPTH / 2, 0.5 / reached.clamp(min=1), 0.0)[passing].mean())


def _base_means(target: Target, tally: Tally) -> dict[str, float]:
    """Of a pool from the base model. A label feature has its declared labels' shares."""
    declared = target.declaration
    found: dict[str, float] = {}
    weights = tally.log_ratio.exp() / tally.slot.bincount()[tally.slot] / len(tally.slot.unique())
    for name, column in zip(declared.features, tally.features.T, strict=True):
        if labels := list(declared.shares.get(name, ())):
            shares = positions(column, labels).bincount(weights, len(labels) + 1).tolist()
            found |= {indicator(name, label): share for label, share in zip(labels, shares, strict=False)}
        elif name not in target.labelled:
            found[name] = float(weights @ column)
    return found


def _unseen(target: Target, features: Tensor, lambdas: np.ndarray, log_weights: Tensor, slot: Tensor) -> float:
    """The allowance for tilts above those seen. For binary features, those are combinations that never occurred."""
    if not lambdas.any():
        return 0.0
    if not is_binary(features):
        return unseen_mass(log_weights, slot)
    by_name = dict(zip(target.steered, lambdas.tolist(), strict=True))
    bound = sum(max(by_name.pop(name) for name in family) for family in target.report.exhaustive)
    for feature, shares in target.declaration.shares.items():
        own = [by_name.pop(name) for label in shares if (name := indicator(feature, label)) in by_name]
        bound += max(own + [0.0] * (feature not in target.declaration.closed))
    bound += sum(max(value, 0.0) for value in by_name.values())
    tilts = features @ torch.from_numpy(lambdas)
    step = min(bound - float(tilts.max()), float(np.abs(lambdas).max()))
    heaviest = Weighted(log_weights, slot).weights[log_weights.isfinite()][tilts >= tilts.max() - 1e-9].mean()
    return min(float(heaviest) * math.exp(step) / len(slot), 1.0) if step > 1e-9 else 0.0


def _explain(target: Target, conflict: Conflict, samples: int) -> str:
    names, goals = target.steered, target.declaration.moments
    name = names[conflict.feature]
    held = [f"{names[other]!r} at {describe(*goals[names[other]])}" for other in conflict.given]
    held += [f"the constraint on {other!r}" for other in target.required]
    return (
        f"No λ gives {name!r} a mean of {describe(*goals[name])}{' together with ' * bool(held)}"
        f"{' and '.join(held)}: on {samples} samples, it can only lie strictly between "
        f"{conflict.low + 0.0:.4g} and {conflict.high + 0.0:.4g}."
    )


def _well_seen(pool: Pool, conflict: Conflict, low: np.ndarray, high: np.ndarray, share: float) -> bool:
    """Whether more samples are unlikely to help: independent features this common would have met many times."""
    features = pool.features[:, [*conflict.given, conflict.feature]]
    values = torch.from_numpy(features[:, -1])
    if low[conflict.feature] >= 1 and is_binary(values) and not is_surely_binary(values):
        return False
    unusual = (features != np.median(features, axis=0)).mean(0)
    if len(features) * unusual.prod() < 12:
        return False
    if find_conflict(replace(pool, prompt=np.zeros_like(pool.prompt)), low, high):
        return True
    return len(features) >= 2048 * pool.prompts and (share == 1 or pool.prompts >= 64)
