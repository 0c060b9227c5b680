"""A twist that has studied a pool, for decoding from the frozen base model."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ebm.records import Completions, Drawn
from ..ebm.target import Target
from ..lm.prompts import Prompt
from .base import SKETCH, Rollout, Tilted
from .lexicon import CALLS
from .token_critic import TokenCritic

# A classifier also passes texts that no token foretells, and those get the heaviest weights. Tempering Q by this halved
# the weights' variance on a sentiment classifier. At 0.5, too few draws passed a toxicity classifier to learn from.
_DOUBT = 0.75


class Guide:
    """Predicts what each next token is worth, so that a·e^Q is near p. It reads no states of the model.

    Attributes:
        kinds: Each token's kind, `(vocabulary,)`. Tokens of one kind are worth the same.
        power: Multiplies Q.
    """

    def __init__(self, critic: TokenCritic) -> None:
        self.critic = critic
        self._rows, self.kinds = critic.q.kinds()
        self.power = _DOUBT if critic.features.regression.lexicon.fixed.any() else 1.0

    @classmethod
    def study(cls, target: Target, pool: Drawn, calls: int = CALLS) -> Guide:
        """`pool` may come from any proposal. `calls` is the budget for asking each scorer about single tokens."""
        critic = TokenCritic(target, token_calls=calls)
        critic.study(Rollout.of_pool(pool), Tilted(target))
        return cls(critic)

    def refined(self, pool: Drawn) -> Guide:
        """After a further pool, with no more calls. This guide is then out of date."""
        self.critic.study(Rollout.of_pool(pool), Tilted(self.critic.target))
        return Guide(self.critic)

    @property
    def calls(self) -> int:
        return self.critic.calls

    @property
    def level(self) -> float | None:
        """Its estimate of log Z. None while nothing has passed."""
        return self.critic.level

    @property
    def trust(self) -> float:
        """From 0, if it predicts nothing, to 0.9."""
        return self.critic.trust.twist

    def following(self, prompts: list[Prompt], ids: Tensor) -> Tensor:
        """The log worth of a next token of each kind, `(samples, kinds)`, after `ids`, `(samples, tokens so far)`."""
        ids = pad(ids.cpu(), (0, 1))
        batch = Completions(prompts, ids, torch.full((len(ids),), ids.shape[1]))
        features = self.critic.features(batch, torch.zeros(()).expand(*ids.shape, SKETCH))
        return self.power * self.critic.q.of_kinds(features[:, -1], self._rows)
