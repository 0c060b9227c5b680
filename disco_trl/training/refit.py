"""Refit λ and Z on the policy's samples, which soon meet a rare target far more often than the first pool did."""

from dataclasses import replace

import torch

from ..lm.prompts import Prompt
from ..target.fitting import GOOD_ESS, Fitter
from ..target.rollout import Rollout
from ..target.target import Target
from .state import Stateful

_MOST_SAMPLES = 16_384


class Refit(Stateful):
    """After each eighth of the run's first half, a thin fit gives way to one with twice its effective size.

    Each sample keeps the log q of the policy that drew it, so the weights are exact across steps.
    """

    saved = ("kept",)

    def __init__(self, target: Target) -> None:
        self.target = target
        self.kept: list[dict] = []

    def observe(self, batch: Rollout, step: int, steps: int) -> bool:
        """Whether λ changed."""
        target = self.target
        if not target.steered or target.report.ess >= GOOD_ESS or step >= steps / 2:
            self.kept = []
            return False
        labels = [(prompt.key, target.group_of(prompt)) for prompt in batch.prompts]
        sums = {name: getattr(batch, name).sum(1, keepdim=True) for name in ("log_q", "log_a")}
        self.kept.append({"labels": labels, "features": batch.features, "rewards": batch.rewards, **sums})
        del self.kept[: -max(1, _MOST_SAMPLES // len(batch))]
        if (step + 1) % max(1, steps // 8):
            return False
        pool, self.kept = Rollout.join([self._rebuilt(**part) for part in self.kept]), []
        # Normalising per prompt is biased where a prompt has few samples.
        pool = pool[pool.group.bincount()[pool.group] >= 32]
        verdicts = Fitter(target, 1, 1, 0).judge(pool) if len(pool) else {}
        changed = False
        for group, verdict in verdicts.items():
            earlier = target.report.groups[group]
            if verdict.fit and not verdict.problem and earlier.ess < GOOD_ESS and verdict.fit.ess > 2 * earlier.ess:
                target.report.groups[group], changed = replace(verdict.fit, base=earlier.base), True
        return changed

    def _rebuilt(self, labels: list[tuple[str, str]], **tensors: torch.Tensor) -> Rollout:
        column = self.target.declaration.moments_by or ""
        prompts = {label: Prompt((), label[1], {"key": label[0], column: label[1]}) for label in set(labels)}
        lengths = torch.ones(len(labels), dtype=torch.long)
        return Rollout([prompts[label] for label in labels], lengths[:, None], lengths, **tensors)  # type: ignore[arg-type]
