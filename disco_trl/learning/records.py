"""A step's records, in the order that they appear. Per-token tensors are `(samples, tokens)`, 0 past each length."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..critics.base import Rollout, Trust
from ..critics.survey import TwistValues
from ..ebm.records import Completions, total


@dataclass(frozen=True)
class Clock:
    """A step's number, from 0, and the run's length."""

    step: int
    steps: int

    @property
    def remaining(self) -> float:
        """The share of the run that is to come, this step included."""
        return 1 - self.step / self.steps


@dataclass(frozen=True, eq=False)
class Update(Completions):
    """One process's samples, with all that their gradient needs.

    Attributes:
        log_pi: Under the policy as it was before this step.
        advantages: The weight of each token's ∇log π.
        options: Tokens that could have come at each place, `(samples, tokens, options)`. There may be none.
        soft_targets: The weight of each option's ∇log π.
        slopes: The decoder's hidden-state gradients ∂log π/∂state, `(samples, tokens, width)`, on its device. The width
            is 0 if it kept none, and they are stale after any optimizer step.
    """

    log_pi: Tensor
    advantages: Tensor
    options: Tensor
    soft_targets: Tensor
    slopes: Tensor

    @classmethod
    def of(cls, batch: Completions, log_pi: Tensor, advantages: Tensor) -> Update:
        """With no options and no slopes."""
        none = torch.zeros(*batch.ids.shape, 0)
        return cls(batch.prompts, batch.ids, batch.lengths, log_pi, advantages, none.int(), none, none)


@dataclass(frozen=True)
class Samples:
    """A step's samples, as one process holds them.

    Attributes:
        batch: Those of all processes.
        twist: The critic's Q along each of them.
        own: This process's. Its advantages are still 0, and its soft targets are still p̂ itself.
        first: Where `own` starts in `batch`.
        sampling_gap: The mean absolute difference between the log-probabilities from decoding and from scoring, at
            the latest check. NaN unless the policy drew the samples here.
    """

    batch: Rollout
    twist: TwistValues
    own: Update
    first: int
    sampling_gap: float


@dataclass(frozen=True)
class Signals:
    """Everything that an estimator reads.

    Attributes:
        batch: All processes' samples.
        score: log b + score under the corrected target, `(samples,)`.
        values: The critic's V before each token.
        twist: Its Q.
        trust: Its say.
        sharpness: See `Sharpening.level`.
    """

    batch: Rollout
    score: Tensor
    values: Tensor
    twist: TwistValues
    trust: Trust
    sharpness: float

    @property
    def ratio(self) -> Tensor:
        """π/q, `(samples,)`."""
        return (total(self.batch.log_pi) - total(self.batch.log_q)).exp()


@dataclass(frozen=True)
class Estimate:
    """A divergence and its gradient, as estimated on one batch.

    Attributes:
        advantages: Per token, in the divergence's own units.
        twist_share: The share of the update that the twist leads.
        loss: The distance that training lowers.
        mean_reward: The mean of h(w), for the running baseline.
        informative: How many of the samples, in effect, show the way toward p.
        weights: p/q under the corrected target, `(samples,)`. They are 0 where Z is unknown.
    """

    advantages: Tensor
    twist_share: float
    loss: float
    mean_reward: float
    informative: float
    weights: Tensor
