"""Draw pools until λ is known well enough, or say why it cannot be."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..lm.prompts import Prompt
from ..maths.dual import Pool, Solution, solve
from ..maths.feasibility import Conflict, find_conflict
from ..maths.groups import index_of, members
from ..maths.importance import Weighted, effective_size
from ..scorers.calling import text_of
from .declaration import describe
from .drawing import draw_many
from .fit import GroupFit
from .proposal import Sampler
from .records import Drawn, total
from .selection import select_prompts

if TYPE_CHECKING:
    from .target import Target

FIT_SAMPLES, MAX_FIT_SAMPLES = 1024, 131_072
# Effective samples per group that give λ to about 0.3, and that a warm start can learn from.
GOOD_ESS, WORKABLE_ESS = 40.0, 6.0
# Those that put p's binary moments within about 3 points, and the most samples per group that this is worth.
PRECISE_ESS, _PRECISE_SAMPLES = 256.0, 8192
_PER_PROMPT, _STAGES = 64, 3


class UnreachableError(ValueError):
    """No distribution near the model has the declared moments and constraints."""


@dataclass(frozen=True)
class Verdict:
    """One group's fit. Under a conflict, λ comes as near as it can; with no passing sample there is no fit."""

    fit: GroupFit | None
    problem: str | None = None
    hopeless: bool = False
    # The effective size before rewards weigh in: more samples from a cannot make up for a reward of many β.
    support: float = 0.0
    barren: tuple[str, ...] = ()


class Fitter:
    """Fits the groups that have no λ yet, and stores them in the target's report.

    Without `num_samples`, the pool grows until λ is precise. Otherwise it grows only while it is thin.
    """

    def __init__(
        self, target: "Target", num_samples: int | None = None, max_samples: int = MAX_FIT_SAMPLES, seed: int = 0
    ) -> None:
        self.precise, num_samples = num_samples is None, FIT_SAMPLES if num_samples is None else num_samples
        if min(num_samples, max_samples) < 1:
            raise ValueError(f"A fit needs at least one sample, not {min(num_samples, max_samples)}.")
        self.target, self.num_samples, self.max_samples, self.seed = target, num_samples, max_samples, seed
        self.drawn, self.sampled_prompts = 0, False

    def fit(self, prompts: Any, sampler: Sampler, adapt: Callable[[Drawn], Sampler] | None = None) -> Drawn | None:
        """Returns the last pool. `adapt` turns a thin pool into a better proposal for the next stage."""
        target = self.target
        # More samples of the same prompts would not reduce the error that comes from their choice.
        distinct = self.num_samples // _PER_PROMPT * (4 if self.precise and target.steered else 1)
        groups, self.sampled_prompts = select_prompts(target, prompts, distinct, self.seed)
        chosen = [prompt for group, own in groups.items() if group not in target.report.groups for prompt in own]
        if not chosen:
            return None
        each, known = max(min(_PER_PROMPT, self.num_samples), self.num_samples // len(chosen)), target.report.groups
        budget = max(self.max_samples, 16 * each * len(chosen) if len(groups) > 1 else 0)
        first = wanted = [prompt for prompt in chosen for _ in range(each)]
        pool, stage = None, 0
        try:
            while wanted:
                new = draw_many(target, wanted, sampler, self.seed, "fit", first=self.drawn)
                pool, self.drawn = Drawn.join([pool, new]), self.drawn + len(new)
                self._pin(pool)
                verdicts = self.judge(pool, sampler.draws_from(target.reference))
                self._refuse(verdicts, only_hopeless=True)
                target.report = replace(
                    target.report, groups={**known, **{group: v.fit for group, v in verdicts.items() if v.fit}}
                )
                wanted = self._more(pool, verdicts, lenient=adapt is not None and len(pool) >= 4 * len(first))
                stuck = [v for v in verdicts.values() if v.problem]
                if adapt and stuck and stage < _STAGES and all(v.fit for v in verdicts.values()) and _rare(stuck):
                    sampler, pool, wanted, stage = adapt(pool), None, first, stage + 1
                elif self.drawn + len(wanted) > budget:
                    break
            self._refuse(verdicts, only_hopeless=False)
        except BaseException:
            target.report = replace(target.report, groups=known)
            raise
        self._warn(verdicts, refits=adapt is not None)
        return pool

    def judge(self, pool: Drawn, from_base: bool = False) -> dict[str, Verdict]:
        """Fit each group of a pool whose samples have log a and log q."""
        index, groups = index_of(map(self.target.group_of, pool.prompts))
        return {group: self._judge(pool[rows], from_base) for group, rows in zip(groups, members(index), strict=True)}

    def _pin(self, pool: Drawn) -> None:
        target = self.target
        for name in [] if target.report.groups else target.steered:
            values, (low, high) = target.values(pool, [name]), target.declaration.moments[name]
            if ((values == 0) | (values == 1)).all() and (low == 1 or high == 0):
                target.report = replace(target.report, pinned={**target.report.pinned, name: float(low == 1)})

    def _judge(self, pool: Drawn, from_base: bool) -> Verdict:
        target, names, group = self.target, self.target.steered, pool.group
        log_weights, features = target.log_weights(pool, tilted=False), target.values(pool, names)
        if log_weights.isneginf().all():
            met = {name: int((target.values(pool, [name]) == value).sum()) for name, value in target.required.items()}
            counts = ", ".join(f"{name!r} in {count}" for name, count in met.items())
            return Verdict(None, f"None of {len(pool)} samples met every constraint ({counts}).")
        solution, problem, hopeless = Solution(np.zeros(0), np.zeros(0), 0.0, True), None, False
        unrewarded = log_weights - target.reward(pool) / target.beta
        support = float(effective_size(unrewarded, group).sum())
        if names:
            low, high = target.bounds
            samples = Pool.of(features.numpy(), log_weights.numpy(), group.numpy())
            solution = solve(samples, low, high, sampled_prompts=self.sampled_prompts)
            if not solution.interior and (conflict := find_conflict(samples, low, high)):
                problem, hopeless = self._explain(conflict, len(pool)), _well_seen(samples, conflict, low, high)
                solution = solve(samples, low, high, ridge=0.05)
            support = solution.ess
            if target.declaration.rewards:
                plain = Pool.of(features.numpy(), unrewarded.numpy(), group.numpy())
                support = solve(plain, low, high, ridge=0.05 * bool(problem)).ess
        log_weights = log_weights + features @ torch.from_numpy(solution.lambdas)
        under_p = Weighted(log_weights, group)
        barren = {text_of(pool.prompts[i].content) for i in (under_p.ess[group] == 0).nonzero()[:, 0].tolist()}
        fit = GroupFit(
            lambdas=dict(zip(names, solution.lambdas.tolist(), strict=True)),
            stderr=dict(zip(names, solution.stderr.tolist(), strict=True)),
            base=dict(zip(target.declaration.features, pool.features.mean(0).tolist(), strict=True))
            if from_base
            else {},
            samples=len(pool),
            ess=float(under_p.ess.sum()),
            log_z=under_p.log_z(),
            kl=under_p.kl(log_weights + total(pool.log_q) - total(pool.log_a)),
            barren=len(barren),
        )
        return Verdict(fit, problem, hopeless, support, tuple(sorted(barren)))

    def _more(self, pool: Drawn, verdicts: dict[str, Verdict], lenient: bool) -> list[Prompt]:
        """As many samples again for thin groups, and for prompts where nothing passed. A trainer refits later."""
        needed = WORKABLE_ESS if lenient or not self.target.steered else GOOD_ESS
        thin = {group for group, verdict in verdicts.items() if verdict.problem or verdict.support < needed}
        if self.precise and self.target.steered and not thin:
            rough = {group: verdict.fit for group, verdict in verdicts.items() if verdict.support < PRECISE_ESS}
            thin = {group for group, fit in rough.items() if fit and 2 * fit.samples <= _PRECISE_SAMPLES}
        barren = {text for verdict in verdicts.values() for text in verdict.barren}
        counts = Counter(prompt.key for prompt in pool.prompts)
        return [
            prompt
            for prompt in pool.prompts
            if self.target.group_of(prompt) in thin or (text_of(prompt.content) in barren and counts[prompt.key] < 512)
        ]

    def _explain(self, conflict: Conflict, samples: int) -> str:
        names, goals = self.target.steered, self.target.declaration.moments
        name = names[conflict.feature]
        held = [f"{names[other]!r} at {describe(*goals[names[other]])}" for other in conflict.given]
        held += [f"the constraint on {other!r}" for other in self.target.required]
        return (
            f"No λ gives {name!r} a mean of {describe(*goals[name])}{' together with ' * bool(held)}"
            f"{' and '.join(held)}: on {samples} samples, it can only lie strictly between "
            f"{conflict.low + 0.0:.4g} and {conflict.high + 0.0:.4g}."
        )

    def _refuse(self, verdicts: dict[str, Verdict], only_hopeless: bool) -> None:
        for group, verdict in verdicts.items():
            if verdict.problem and (verdict.hopeless or not only_hopeless):
                raise UnreachableError(
                    f"{f'In group {group!r}: ' * bool(group)}{verdict.problem} Check the scorers and change the goal, "
                    "or pass a proposal that reaches further."
                )

    def _warn(self, verdicts: dict[str, Verdict], refits: bool) -> None:
        fits = [verdict.fit for verdict in verdicts.values() if verdict.fit]
        if barren := [text for verdict in verdicts.values() for text in verdict.barren]:
            message = f"No sample met the constraints for {len(barren)} prompts, such as {barren[0][:60]!r}."
            warnings.warn(f"{message} The fit leaves them out.", stacklevel=4)
        least = min(fit.ess for fit in fits)
        if self.target.steered and least < GOOD_ESS and not refits:
            message = f"λ rests on {least:.1f} effective samples, too few to trust."
            warnings.warn(f"{message} Raise max_samples, or pass a proposal nearer to the target.", stacklevel=4)


def _rare(verdicts: list[Verdict]) -> bool:
    """Whether these pools hold enough to learn from, but so little that a tuned proposal would do far better."""
    return all(v.fit and WORKABLE_ESS <= v.support <= v.fit.samples / 8 for v in verdicts)


def _well_seen(pool: Pool, conflict: Conflict, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether more samples are unlikely to help: independent features this common would have met many times."""
    features = pool.features[:, [*conflict.given, conflict.feature]]
    unusual = (features != np.median(features, axis=0)).mean(0)
    if len(features) * unusual.prod() < 12:
        return False
    as_one_prompt = replace(pool, prompt=np.zeros_like(pool.prompt))
    return len(features) >= 512 * pool.prompts or find_conflict(as_one_prompt, low, high) is not None
