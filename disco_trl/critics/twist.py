"""A model of every token that could come next. With the reference, it predicts p's next-token distribution."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..state import Stateful, keys
from .base import SKETCH
from .features import PrefixFeatures, after_token
from .regressor import RANGE, RATE, Regressor, Replay, log_mean_residual

# How many tokens are told apart, and to how many levels their regression weights are rounded.
_WATCHED, _LEVELS = 160, 8
# Its prior, as a share of V's; and how much likelier a decisive token is to be remembered, in log-importance.
_PRIOR, _BOOST = 0.3, 6.0
# The most numbers in the inputs of one pass.
_ROOM = 1 << 21


class Twist(Stateful):
    """Q(prefix, token) ≈ log E_a[b·e^score | prefix, token], less the running level.

    It reads the prefix's features as they would be after the token. So every token after a keyword teaches what that
    keyword is worth, and a keyword is worth no more for being said twice. Models that were linear in the token's own
    regression weights overvalued repeats and noise. Of the states it reads only the prompt's: it would learn the noise
    of the others, and the policy would copy that.

    Attributes:
        top: The best score remembered, which no Q can exceed.
    """

    saved = keys("regressor", "top")

    def __init__(self, features: PrefixFeatures, stop_ids: tuple[int, ...], seed: int) -> None:
        self.regression = features.regression
        self.stops = torch.isin(torch.arange(len(self.regression.counts)), torch.tensor(stop_ids, dtype=torch.long))
        self.regressor = Regressor(features.width - SKETCH + 1, SKETCH, seed, Replay())
        self.top = 0.0

    @property
    def replay(self) -> Replay:
        return self.regressor.replay

    def watched(self) -> Tensor:
        """The stop tokens, and those with the largest regression weights."""
        known = ((self.regression.counts > 0) | self.stops).nonzero()[:, 0]
        strength = self._strength(known).masked_fill(self.stops[known], torch.inf)
        return known[strength.topk(min(_WATCHED, len(known))).indices]

    def of_one(self, features: Tensor, tokens: Tensor) -> Tensor:
        """Q of one token after each prefix."""
        described, places = self._described()
        return self.regressor(_inputs(features, described[places[tokens]])).clamp(-RANGE, self.top)

    def of_many(self, features: Tensor, mask: Tensor, tokens: Tensor) -> Tensor:
        """Q of `tokens`, `(samples, positions, candidates)`, where `mask` holds. Alike tokens are computed once."""
        described, places = self._described()
        kinds, kind = described.unique(dim=0, return_inverse=True)
        parts = features[mask].split(max(1, _ROOM // (len(kinds) * features.shape[2])))
        table = torch.zeros(*mask.shape, len(kinds))
        table[mask] = torch.cat([self.regressor(_inputs(p[:, None].expand(-1, len(kinds), -1), kinds)) for p in parts])
        return table.clamp_(-RANGE, self.top).gather(2, kind[places][tokens])

    def remember(self, columns: dict[str, Tensor], log_importance: Tensor) -> None:
        """`columns` has the `tokens`, their `returns`, and the log-`ratios` among those, all from the next token on."""
        self.replay.add(columns, log_importance + _BOOST * self._strength(columns["tokens"]).clamp(max=1))

    def fit(self, targets: Tensor, prior: float, remaining: float, steps: int) -> None:
        """The policy follows every tremor of the twist, so its rate falls with the share of the run that remains."""
        (described, places), replay = self._described(), self.replay
        self.top = max(float((targets - replay["ratios"]).max()), 0.0)

        def inputs(rows: Tensor) -> Tensor:
            return _inputs(replay["inputs"][rows], described[places[replay["tokens"][rows]]])

        def residual(rows: Tensor, outputs: Tensor) -> Tensor:
            # The ratios average 1. Where the best score is as good as won, they are all of a return's noise.
            noise = (outputs - self.top).clamp(max=0).exp() * replay["ratios"][rows].clamp(max=20).expm1()
            return log_mean_residual(targets[rows], outputs, prior * _PRIOR) - noise

        self.regressor.fit(residual, steps, inputs, RATE * remaining)

    def _strength(self, tokens: Tensor) -> Tensor:
        return self.regression.weights[tokens].abs().amax(-1)

    def _described(self) -> tuple[Tensor, Tensor]:
        """Rows for the watched tokens and one for all others, and each token's row.

        A row is the token's regression weights, rounded so that many are alike, and whether it stops.
        """
        watched = self.watched()
        weights = self.regression.weights[watched]
        unit = weights.abs().amax(0).clamp(min=1e-6) / _LEVELS
        rows = pad(torch.cat([(weights / unit).round() * unit, self.stops[watched, None]], 1), (0, 0, 0, 1))
        return rows, torch.full((len(self.stops),), len(watched)).index_put_((watched,), torch.arange(len(watched)))


def _inputs(features: Tensor, described: Tensor) -> Tensor:
    return after_token(features[..., SKETCH:], described[..., :-1], described[..., -1:])
