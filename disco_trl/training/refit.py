"""Refit λ and Z on the policy's samples, which soon meet a rare target far more often than the first pool did."""

from dataclasses import replace

import torch

from ..ebm.fitting import Fitter
from ..ebm.target import Target
from ..lm.prompts import Prompt
from ..maths.groups import group_mean, index_of
from ..state import Stateful
from .rollout import Rollout

_MOST_SAMPLES, _ENOUGH_ESS = 16_384, 1000


class Refit(Stateful):
    """A rough fit gives way to one with twice its effective size.

    That is tried after each eighth of the run's first half, and at its end. A change in between would unsettle the
    moments. Each sample keeps the log q of the policy that drew it, so the weights are exact across steps.
    """

    saved = ("kept",)

    def __init__(self, target: Target) -> None:
        self.target = target
        self.kept: list[dict] = []

    def observe(self, batch: Rollout, step: int, steps: int, stopping: bool) -> bool:
        """Whether λ changed."""
        target = self.target
        if not target.steered or target.report.ess >= _ENOUGH_ESS:
            self.kept = []
            return False
        labels = [(prompt.key, target.group_of(prompt)) for prompt in batch.prompts]
        sums = {name: getattr(batch, name).sum(1, keepdim=True) for name in ("log_q", "log_a")}
        self.kept.append({"labels": labels, "features": batch.features, "rewards": batch.rewards, **sums})
        del self.kept[: -max(1, _MOST_SAMPLES // len(batch))]
        if not (stopping or step + 1 == steps or (step < steps / 2 and (step + 1) % max(1, steps // 8) == 0)):
            return False
        pool, self.kept = Rollout.join([self._rebuilt(**part) for part in self.kept]), []
        fitter = Fitter(target)
        # If new prompts were still arriving, there are more, and their choice is part of λ's error.
        fitter.sampled_prompts = bool(pool.group[: (len(pool) + 1) // 2].max() < pool.group.max())
        # Normalising per prompt is biased where a prompt has few samples.
        few = pool.group.bincount()[pool.group] < 32
        index = index_of(map(target.group_of, pool.prompts))[0]
        pool = pool[~few & (group_mean(few.double(), index) < 0.1)[index]]
        changed = False
        for group, verdict in (fitter.judge(pool) if len(pool) else {}).items():
            earlier = target.report.groups[group]
            if verdict.fit and not verdict.problem and verdict.fit.ess > 2 * earlier.ess:
                target.report = target.report.with_groups({group: replace(verdict.fit, base=earlier.base)})
                changed = True
        return changed

    def _rebuilt(self, labels: list[tuple[str, str]], **tensors: torch.Tensor) -> Rollout:
        column = self.target.declaration.moments_by or ""
        # Stand-ins with the same groups. Their ids tell the prompts apart.
        prompts = {(key, group): Prompt(tuple(key.encode()), group, {column: group}) for key, group in set(labels)}
        lengths = torch.ones(len(labels), dtype=torch.long)
        return Rollout([prompts[label] for label in labels], lengths[:, None], lengths, **tensors)  # type: ignore[arg-type]
