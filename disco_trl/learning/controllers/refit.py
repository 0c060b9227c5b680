"""Refit λ and Z on the policy's samples, which soon meet a rare target far more often than the first pool did."""

from dataclasses import dataclass, replace
from typing import TypedDict

import torch
from torch import Tensor

from ...ebm.fitting import Fitter
from ...ebm.records import Drawn
from ...ebm.target import Target
from ...lm.prompts import Prompt
from ...maths.groups import group_mean, index_of
from ...state import Stateful, keys
from ..records import Clock


class _Kept(TypedDict):
    """What a fit needs of a batch. A label is a prompt's key and its group, and log-probabilities are sums."""

    labels: list[tuple[str, str]]
    features: Tensor
    rewards: Tensor
    log_q: Tensor
    log_a: Tensor


@dataclass(eq=False)
class Refit(Stateful):
    """A rough fit gives way to one with twice its effective size.

    That is tried after each eighth of the run's first half, and at its end. A change in between would unsettle the
    moments. Each sample keeps the log q of the policy that drew it, so the weights are exact across steps.

    Attributes:
        enough: A fit with this many effective samples is left alone.
        capacity: The most samples that are kept.
        per_prompt: Prompts with fewer samples are left out, since normalising per prompt would bias them.
    """

    target: Target
    enough: float = 1000.0
    capacity: int = 16_384
    per_prompt: int = 32

    saved = keys("kept")

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.kept: list[_Kept] = []

    def update(self, batch: Drawn, clock: Clock, stopping: bool) -> bool:
        """Whether λ changed."""
        target, done = self.target, clock.step + 1
        if not target.steered or target.report.ess >= self.enough:
            self.reset()
            return False
        labels = [(prompt.key, target.group_of(prompt)) for prompt in batch.prompts]
        log_q, log_a = batch.log_q.sum(1, keepdim=True), batch.log_a.sum(1, keepdim=True)
        self.kept.append(_Kept(labels=labels, features=batch.features, rewards=batch.rewards, log_q=log_q, log_a=log_a))
        del self.kept[: -max(1, self.capacity // len(batch))]
        early = clock.step < clock.steps / 2 and done % max(1, clock.steps // 8) == 0
        if not (early or stopping or done == clock.steps):
            return False
        pool = Drawn.join([self._rebuilt(part) for part in self.kept])
        self.reset()
        return self._refit(pool)

    def _refit(self, pool: Drawn) -> bool:
        target, fitter = self.target, Fitter(self.target)
        # If new prompts were still arriving, there are more, and their choice is part of λ's error.
        fitter.sampled_prompts = bool(pool.group[: (len(pool) + 1) // 2].max() < pool.group.max())
        few = pool.group.bincount()[pool.group] < self.per_prompt
        index = index_of(map(target.group_of, pool.prompts))[0]
        pool = pool[~few & (group_mean(few.double(), index) < 0.1)[index]]
        better = {}
        for group, verdict in (fitter.judge(pool) if len(pool) else {}).items():
            earlier = target.report.groups[group]
            if verdict.fit and not verdict.problem and verdict.fit.ess > 2 * earlier.ess:
                better[group] = replace(verdict.fit, base=earlier.base)
        if better:
            target.report = target.report.with_groups(better)
        return bool(better)

    def _rebuilt(self, kept: _Kept) -> Drawn:
        """One-token stand-ins. A prompt has its own group, and ids that spell its key."""
        column, labels = self.target.declaration.moments_by or "", kept["labels"]
        distinct = {(key, group): Prompt(tuple(key.encode()), group, {column: group}) for key, group in set(labels)}
        prompts, ones = [distinct[label] for label in labels], torch.ones(len(labels), dtype=torch.long)
        scores: tuple[Tensor, Tensor, list] = kept["features"], kept["rewards"], [{}] * len(labels)
        return Drawn(prompts, ones[:, None], ones, [""] * len(labels), *scores, kept["log_q"], kept["log_a"])
