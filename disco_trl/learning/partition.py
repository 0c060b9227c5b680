"""Estimate each prompt's Z during training, however few samples it gets."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..maths.groups import group_logsumexp
from ..state import Stateful, keys


@dataclass(eq=False)
class Partition(Stateful):
    """Z from a window of samples: the prompt's own in this batch, filled up with an earlier estimate.

    A small group's own mean weight is badly biased; for one sample it makes every w equal 1. An estimate that ignores
    the batch goes stale, and a policy that overshoots then sees w ≈ 0 everywhere. The window has neither fault.

    Both methods take the prompts' keys, each sample's log P − log q and its index among the prompts, and the critic's
    `guess` at each prompt's log Z, which is `-inf` if it has none.

    Attributes:
        window: The samples behind an estimate.
        guess_weight: A guess fills the window now, but is remembered as only this many samples, so it fades fast.
        capacity: How many prompts are remembered. The least recently seen is dropped first.
        known: log Z and the samples behind it, by prompt.
    """

    window: int = 128
    guess_weight: float = 8.0
    capacity: int = 100_000
    known: dict[str, tuple[float, float]] = field(default_factory=dict)

    saved = keys("known")

    def reset(self) -> None:
        self.known = {}

    def log_z(self, prompts: list[str], log_weights: Tensor, group: Tensor, guess: Tensor) -> Tensor:
        """Per prompt; NaN if nothing of it has ever passed."""
        prior, behind, room = self._prior(prompts, group, guess)
        log_z = _pooled(prior, torch.where(prior.isfinite(), room, behind.minimum(room)), log_weights, group)
        return log_z.masked_fill(log_z.isneginf(), math.nan)

    def update(self, prompts: list[str], log_weights: Tensor, group: Tensor, guess: Tensor) -> None:
        prior, behind, room = self._prior(prompts, group, guess)
        size = torch.where((behind == 0) & prior.isfinite(), self.guess_weight, behind).minimum(room)
        estimates = zip(
            _pooled(prior, size, log_weights, group).tolist(), (size + group.bincount()).tolist(), strict=True
        )
        for prompt, estimate in zip(prompts, estimates, strict=True):
            self.known.pop(prompt, None)
            self.known[prompt] = estimate
        while len(self.known) > self.capacity:
            del self.known[next(iter(self.known))]

    def _prior(self, prompts: list[str], group: Tensor, guess: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The earlier log Z, the samples behind it, and the room that this batch leaves in the window."""
        known = [self.known.get(prompt, (new, 0.0)) for prompt, new in zip(prompts, guess.tolist(), strict=True)]
        prior, behind = torch.tensor(known, dtype=torch.float64).T
        return prior, behind, (self.window - group.bincount().double()).clamp(min=0)


def _pooled(prior: Tensor, size: Tensor, log_weights: Tensor, group: Tensor) -> Tensor:
    return torch.logaddexp(prior + size.log(), group_logsumexp(log_weights, group)) - (size + group.bincount()).log()
