"""Estimate each prompt's Z during training, however few samples it gets."""

import math

import torch
from torch import Tensor

from ..maths.groups import group_logsumexp
from ..state import Stateful

WINDOW = 128
_REMEMBERED = 100_000


class Normaliser(Stateful):
    """Z from a window of samples: the prompt's own in this batch, filled up with an earlier estimate.

    A small group's own mean weight is badly biased; for one sample it makes every w equal 1. An estimate that ignores
    the batch goes stale, and a policy that overshoots then sees w ≈ 0 everywhere. The window has neither fault.
    """

    saved = ("memory",)

    def __init__(self) -> None:
        # log Z and the samples behind it, by prompt. The least recently seen is dropped first.
        self.memory: dict[str, tuple[float, float]] = {}

    def __call__(self, keys: list[str], log_weights: Tensor, group: Tensor, guess: Tensor) -> Tensor:
        """log Z per prompt. `guess` is the critic's prediction, `-inf` if it has none, and serves new prompts."""
        known = [self.memory.pop(key, (float(new), 0.0)) for key, new in zip(keys, guess, strict=True)]
        prior, behind = torch.tensor(known, dtype=torch.float64).T
        own = group.bincount().double()
        room = (WINDOW - own).clamp(min=0)
        sums = group_logsumexp(log_weights, group)

        def pooled(prior_size: Tensor, sums: Tensor) -> Tensor:
            return torch.logaddexp(prior + prior_size.log(), sums) - (prior_size + own).log()

        # A guess fills the window now, but fades fast from memory once the prompt has samples of its own.
        guessed = (behind == 0) & prior.isfinite()
        size = torch.where(guessed, 8.0, behind).minimum(room)
        self.memory.update(zip(keys, zip(pooled(size, sums).tolist(), (size + own).tolist(), strict=True), strict=True))
        while len(self.memory) > _REMEMBERED:
            del self.memory[next(iter(self.memory))]
        log_z = pooled(torch.where(prior.isfinite(), room, size), sums)
        return log_z.masked_fill(log_z.isneginf(), math.nan)
