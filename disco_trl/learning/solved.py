"""Which prompts the run has found a right answer to."""

import torch

from ..critics.base import Rollout
from ..ebm.records import total
from ..ebm.target import Target
from ..maths.groups import group_sum
from ..measuring.passes import checks, is_pass_or_fail
from ..measuring.statistics import Quantity
from ..state import Stateful, keys


class Solved(Stateful):
    """A ledger for each verifier, named as in `checks`.

    Attributes:
        prompts: Whether any sample has been right, by the key of each prompt that the verifier has scored.
        counts: How many of those have been solved.
        levels: The verifier's distinct values. Once they are more than a pass and a fail, its ledger is dropped.
    """

    saved = keys("prompts", "counts", "levels")

    def __init__(self, target: Target) -> None:
        self.target = target
        self.prompts: dict[str, dict[str, bool]] = {}
        self.counts: dict[str, int] = {}
        self.levels: dict[str, list[float]] = {}

    def pass_rate(self, batch: Rollout) -> float:
        """The policy's, on prompts that are known to be solvable, or on all if none is.

        A sample counts if another sample has solved its prompt. Its own success is no evidence, or a prompt that is
        met once would show a pass rate of 1.
        """
        passes, known = self.target.passes(batch).double(), self.prompts.get("", {})
        earlier = torch.tensor([known.get(prompt.key, False) for prompt in batch.prompts])
        counted = earlier | (group_sum(passes, batch.group)[batch.group] > passes)
        counted |= ~counted.any()
        return float((total(batch.log_pi) - total(batch.log_q))[counted].softmax(0) @ passes[counted])

    def update(self, batch: Rollout) -> None:
        for name, values in checks(self.target, batch).items():
            if not is_pass_or_fail(self.levels.get(name, ())):
                continue
            self.levels[name] = sorted({*self.levels.get(name, ()), *values[~values.isnan()].tolist()})[:3]
            known = self.prompts.setdefault(name, {})
            for prompt, value in zip(batch.prompts, values.tolist(), strict=True):
                if value == value and not known.get(prompt.key):
                    known[prompt.key] = value > 0
                    self.counts[name] = self.counts.get(name, 0) + (value > 0)
            if not (known and is_pass_or_fail(self.levels[name])):
                del self.prompts[name]

    def summary(self) -> str:
        """In words, or empty if every prompt has been solved."""
        return " ".join(
            f"No sample {f'passed {name!r}' if name else 'was right'} for {len(known) - self.counts[name]:,} of the "
            f"{len(known):,} prompts trained on."
            for name, known in self.prompts.items()
            if len(known) > self.counts[name]
        )

    def figures(self) -> dict[str, float]:
        """Counts over the whole run so far."""
        found: dict[str, float] = {}
        for name, known in self.prompts.items():
            found[str(Quantity("prompts_tried", name))] = len(known)
            found[str(Quantity("prompts_unsolved", name))] = len(known) - self.counts[name]
        return found
