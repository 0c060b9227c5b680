"""A critic of every token that could come next. With the reference, it predicts p's next-token distribution."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ..lm.scoring import DRAWS, SKETCH
from ..maths.credit import log_surprises
from ..state import Stateful
from .critic import RANGE, RATE, Critic, Memory, adam, after_token, exponential_pull, regress, two_layers
from .rollout import Rollout

_WATCHED, _LEVELS, _PRIOR = 160, 8, 0.3
# The most numbers in the inputs of one pass.
_ROOM = 1 << 21


class Guide(Stateful):
    """Q(prefix, token) ≈ log E_a[b·e^score | prefix, token], less the running level, and with it p̂ ∝ a·e^Q.

    It reads the critic's inputs, with the token's evidence added to the prefix's. So every token after a keyword
    teaches what that keyword is worth, and a keyword is worth no more for being said twice. Of the states it reads only
    the prompt's: it would learn the noise of the others, and the policy would copy that. The tokens told apart are the
    stop tokens and those with the most evidence. The rest share one value.
    """

    saved = ("net", "optimizer", "memory", "top", "surprise")

    def __init__(self, critic: Critic, stop_ids: tuple[int, ...], seed: int) -> None:
        self.evidence = critic.evidence
        self.stops = torch.isin(torch.arange(len(self.evidence.table)), torch.tensor(stop_ids, dtype=torch.long))
        self.net = two_layers(SKETCH, critic.width - 2 * SKETCH + 1, seed)
        self.optimizer, self.memory = adam(self.net), Memory()
        # The best score remembered, which no Q can exceed.
        self.top = 0.0
        self.surprise = 0.0

    def strength(self, tokens: Tensor) -> Tensor:
        """How much each token is thought to decide the outcome: about 1 for a keyword."""
        return self.evidence.table[tokens].abs().amax(-1)

    def watched(self) -> Tensor:
        known = ((self.evidence.counts > 0) | self.stops).nonzero()[:, 0]
        strength = self.strength(known).masked_fill(self.stops[known], torch.inf)
        return known[strength.topk(min(_WATCHED, len(known))).indices]

    @torch.no_grad()
    def __call__(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        """Q of one token after each prefix."""
        described, places = self._described()
        return self._values(inputs, described[places[tokens]]).clamp(-RANGE, self.top)

    @torch.no_grad()
    def consult(self, batch: Rollout, inputs: Tensor, options: Tensor, chances: Tensor) -> Rollout:
        """Add the outlook, and p̂ as pulls. `options` and `chances` are the reference's, with `watched` first."""
        described, places = self._described()
        kinds, kind = described.unique(dim=0, return_inverse=True)
        parts = inputs[batch.mask].split(max(1, _ROOM // (len(kinds) * inputs.shape[2])))
        table = torch.zeros(*batch.ids.shape, len(kinds))
        table[batch.mask] = torch.cat([self._values(part[:, None].expand(-1, len(kinds), -1), kinds) for part in parts])
        table.clamp_(-RANGE, self.top)
        masses = chances.log() + table[..., torch.cat([kind[:-1], kind[-1:].expand(DRAWS)])]
        values = masses.logsumexp(2, keepdim=True).masked_fill(~batch.mask[..., None], 0)
        outlook = torch.cat([values, table.gather(2, kind[places[batch.ids, None]])], 2)
        return replace(batch, outlook=outlook, options=options, pulls=masses.sub_(values).exp_())

    def learn(self, targets: Tensor, prior: float, remaining: float, steps: int | None) -> None:
        """The policy follows every tremor of the guide, so its rate falls with the share of the run that remains."""
        (described, places), inputs, ratios = self._described(), self.memory["inputs"], self.memory["ratios"]
        self.top = max(float((targets - ratios).max()), 0.0)

        def predict(rows: Tensor) -> Tensor:
            return self._values(inputs[rows], described[places[self.memory["tokens"][rows]]])

        def pull(rows: Tensor, outputs: Tensor) -> Tensor:
            # The ratios average 1. Where the best score is as good as won, they are all of a return's noise.
            noise = (outputs - self.top).clamp(max=0).exp() * ratios[rows].clamp(max=20).expm1()
            return exponential_pull(targets[rows], outputs, prior * _PRIOR) - noise

        self.optimizer.param_groups[0]["lr"] = RATE * remaining
        regress(predict, pull, self.optimizer, self.memory, steps)

    def _described(self) -> tuple[Tensor, Tensor]:
        """Rows for the watched tokens and one for all others, and each token's row.

        A row is the token's evidence, rounded so that many are alike, and whether it stops.
        """
        watched = self.watched()
        evidence = self.evidence.table[watched]
        unit = evidence.abs().amax(0).clamp(min=1e-6) / _LEVELS
        rows = pad(torch.cat([(evidence / unit).round() * unit, self.stops[watched, None]], 1), (0, 0, 0, 1))
        return rows, torch.full((len(self.stops),), len(watched)).index_put_((watched,), torch.arange(len(watched)))

    def _values(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        return self.net(after_token(inputs[..., SKETCH:], tokens[..., :-1], tokens[..., -1:]))[..., 0]


def missed_rewards(batch: Rollout, score: Tensor, gamma: float) -> Tensor:
    """What p̂ leaves of JS's reward for each token: h(ŵ·U) − h(ŵ), with ŵ = p̂/π. `score` is less the level.

    The pulls, at half weight, supply the rest, with no noise from the draw. They descend KL(p̂‖π), whose gradient is
    twice JS's near ŵ = 1, so an error in p̂ cancels to first order.
    """
    values, drawn = batch.outlook.double().unbind(2)
    log_guide = batch.log_a + drawn - values
    traces = gamma * (log_guide - batch.log_q).clamp(-20, 0).exp()
    log_w, surprises = log_guide - batch.log_pi, log_surprises(values, drawn, traces, score, batch.lengths)
    return (softplus(log_w + surprises) - softplus(log_w)).masked_fill(~batch.mask, 0)
