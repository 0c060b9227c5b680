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
    """KL(π_before‖π_after) per sequence. It uses an earlier step's samples, as an update moves its own far more.

    While every update is measured, it keeps to the same samples, so that each measurement starts where the last ended.
    """

    saved = keys("sequences")

    def __init__(self, policy: LanguageModel, weights: TrainedWeights) -> None:
        self.policy = policy
        self.weights = weights
        self.sequences: Sequences | None = None
        # Their log-probabilities, and the step before whose update those hold.
        self._known: tuple[int, Tensor] | None = None

    def mark(self, batch: Completions, pace: Pace) -> Mark:
        """`batch` holds all processes' samples."""
        following = batch.spaced(max(4, min(_TOKENS // batch.ids.shape[1], len(batch) // 2))).sequences
        sequences, known, self._known = self.sequences or following, self._known, None
        log_probs = known[1] if known and known[0] == pace.streak else self._score(sequences)
        noise = 0.0 if self.policy.exact else self._rounding_noise(sequences, log_probs)
        return Mark(sequences, log_probs, noise, self.weights.copy(), following)

    def limit(self, mark: Mark, pace: Pace) -> Move:
        """Measure the update since `mark`. If it overshot, cut it to its goal, or in the end undo it."""
        goal = pace.goal(mark.noise)
        after = self._score(mark.sequences)
        tried = kept = _distance(mark.log_probs, after)
        for last in (False, False, True):
            if not mark.weights or kept <= pace.tolerance * goal + 2 * mark.noise:
                break
            self.weights.restore(mark.weights, keep=0.0 if last else math.sqrt(goal / kept))
            after = self._score(mark.sequences)
            kept = _distance(mark.log_probs, after)
        if pace.streak is None or self.sequences is None:
            self.sequences = mark.following
        else:
            self.sequences, self._known = mark.sequences, (pace.streak + 1, after)
        return Move(tried, kept, goal, mark.noise)

    def _rounding_noise(self, sequences: Sequences, log_probs: Tensor) -> float:
        """In few bits, any change at all rounds differently. This is the distance that a negligible one shows."""

        def nudge(module: nn.Module, inputs: tuple, embedded: Tensor) -> Tensor:
            return embedded * (1 + 2**-7 * (torch.arange(embedded.shape[-1], device=embedded.device) % 2).to(embedded))

        with self.policy.network.base.get_input_embeddings().register_forward_hook(nudge):
            return _distance(log_probs, self._score(sequences))

    def _score(self, sequences: Sequences) -> Tensor:
        return self.policy.world.score(self.policy, *sequences)


def _distance(before: Tensor, after: Tensor) -> float:
    return float((after - before).square().sum(1).mean().nan_to_num(math.inf) / 2)
