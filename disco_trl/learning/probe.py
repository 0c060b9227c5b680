"""Measure how far an update moved the policy, and shorten one that went too far."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..ebm.records import Completions
from ..lm.model import LanguageModel
from ..lm.prompts import Ids
from ..state import Stateful, keys
from .controllers.rate import Move, Pace
from .weights import TrainedWeights

_TOKENS = 192
type Sequences = tuple[list[Ids], Tensor, Tensor]


@dataclass(frozen=True)
class Mark:
    """Where the policy stood before an update, and the samples on which to measure the update after that."""

    sequences: Sequences
    log_probs: Tensor
    noise: float
    weights: list[Tensor]
    following: Sequences


class StepProbe(Stateful):
    """KL(π_before‖π_after) per sequence. It uses an earlier step's samples, as an update moves its own far more."""

    saved = keys("sequences")

    def __init__(self, policy: LanguageModel, weights: TrainedWeights) -> None:
        self.policy = policy
        self.weights = weights
        self.sequences: Sequences | None = None

    def mark(self, batch: Completions) -> Mark:
        """`batch` holds all processes' samples."""
        following = batch.spaced(max(4, min(_TOKENS // batch.ids.shape[1], len(batch) // 2))).sequences
        sequences = self.sequences or following
        log_probs = self.policy.world.score(self.policy, *sequences)
        noise = 0.0 if self.policy.exact else self._rounding_noise(sequences, log_probs)
        return Mark(sequences, log_probs, noise, self.weights.copy(), following)

    def limit(self, mark: Mark, pace: Pace) -> Move:
        """Measure the update since `mark`. If it overshot, cut it to its goal, or in the end undo it."""
        goal = pace.goal(mark.noise)
        tried = kept = self._distance(mark.sequences, mark.log_probs)
        for last in (False, False, True):
            if not mark.weights or kept <= pace.tolerance * goal + 2 * mark.noise:
                break
            self.weights.restore(mark.weights, keep=0.0 if last else math.sqrt(goal / kept))
            kept = self._distance(mark.sequences, mark.log_probs)
        self.sequences = mark.following
        return Move(tried, kept, goal, mark.noise)

    def _rounding_noise(self, sequences: Sequences, log_probs: Tensor) -> float:
        """In few bits, any change at all rounds differently. This is the distance that a negligible one shows."""

        def nudge(module: nn.Module, inputs: tuple, embedded: Tensor) -> Tensor:
            return embedded * (1 + 2**-7 * (torch.arange(embedded.shape[-1], device=embedded.device) % 2).to(embedded))

        with self.policy.network.base.get_input_embeddings().register_forward_hook(nudge):
            return self._distance(sequences, log_probs)

    def _distance(self, sequences: Sequences, before: Tensor) -> float:
        changes = self.policy.world.score(self.policy, *sequences) - before
        return float(changes.square().sum(1).mean().nan_to_num(math.inf) / 2)
