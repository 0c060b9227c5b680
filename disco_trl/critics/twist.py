"""A model of every token that could come next. With the reference, it predicts p's next-token distribution."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..devices import upload
from ..state import Stateful, keys
from .base import SKETCH
from .features import PrefixFeatures, after_token
from .regressor import RANGE, RATE, Regressor, Replay, log_mean_residual

# How many tokens are told apart, and to how many levels their regression weights are rounded.
_WATCHED, _LEVELS = 160, 8
# Its prior, as a share of V's; and how much likelier a decisive token is to be remembered, in log-importance.
_PRIOR, _BOOST = 0.3, 6.0
# The most numbers in the inputs of one pass, on a CPU and on a GPU.
_ROOM, _GPU_ROOM = 1 << 21, 1 << 25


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
        """Q of one token after each prefix, on the host."""
        described, places = self._described()
        inputs = _inputs(features, upload(described[places[tokens]], features.device))
        return self.regressor(inputs).cpu().clamp(-RANGE, self.top)

    def of_many(self, features: Tensor, mask: Tensor, tokens: Tensor) -> Tensor:
        """Q of `tokens`, `(samples, positions, candidates)`, where `mask` holds. Alike tokens are computed once."""
        kinds, kind = self.kinds()
        at = tuple(upload(index, features.device) for index in mask.nonzero(as_tuple=True))
        table = features.new_zeros(*mask.shape, len(kinds))
        table[at] = self.of_kinds(features[at], kinds)
        return table.to(tokens.device).gather(2, upload(kind, tokens.device)[tokens])

    def kinds(self) -> tuple[Tensor, Tensor]:
        """The distinct descriptions of tokens, and which one each token has."""
        described, places = self._described()
        kinds, kind = described.unique(dim=0, return_inverse=True)
        return kinds, kind[places]

    def of_kinds(self, features: Tensor, kinds: Tensor) -> Tensor:
        """Q of each of `kinds` after each prefix, `(prefixes, kinds)`."""
        kinds, room = upload(kinds, features.device), _ROOM if features.is_cpu else _GPU_ROOM
        parts = features.split(max(1, room // (len(kinds) * features.shape[1])))
        found = [self.regressor(_inputs(part[:, None].expand(-1, len(kinds), -1), kinds)) for part in parts]
        return torch.cat(found).clamp_(-RANGE, self.top)

    def remember(self, columns: dict[str, Tensor], log_importance: Tensor) -> None:
        """`columns` has the `tokens`, their `returns`, and the log-`ratios` among those, all from the next token on."""
        self.replay.add(columns, log_importance + _BOOST * self._strength(columns["tokens"]).clamp(max=1))

    def fit(self, targets: Tensor, prior: float, remaining: float, steps: int) -> None:
        """The policy follows every tremor of the twist, so its rate falls with the share of the run that remains."""
        (described, places), replay = self._described(), self.replay
        self.top = max(float((targets - replay["ratios"]).max()), 0.0)
        columns = targets, replay["ratios"].clamp(max=20).expm1(), described[places[replay["tokens"]]]
        targets, excess, tokens = (upload(column, self.regressor.device) for column in columns)

        def inputs(rows: Tensor) -> Tensor:
            return _inputs(replay["inputs"][rows], tokens[rows])

        def residual(rows: Tensor, outputs: Tensor) -> Tensor:
            # The ratios average 1. Where the best score is as good as won, they are all of a return's noise.
            noise = (outputs - self.top).clamp(max=0).exp() * excess[rows]
            return log_mean_residual(targets[rows], outputs, prior * _PRIOR) - noise

        self.regressor.fit(residual, steps, inputs, RATE * remaining)

    def _strength(self, tokens: Tensor) -> Tensor:
        return self.regression.weights[tokens].abs().amax(-1)

    def _described(self) -> tuple[Tensor, Tensor]:
        """Rows for the lexicon's kinds and for the watched tokens, and each token's row.

        A row is the token's regression weights, rounded so that many are alike, and whether it stops.
        """
        watched, lexicon = self.watched(), self.regression.lexicon
        weights = self.regression.weights[watched]
        unit = pad(weights, (0, 0, 0, 1)).abs().amax(0).clamp(min=1e-6) / _LEVELS
        weights = torch.where(lexicon.fixed, weights, (weights / unit).round() * unit)
        rows = torch.cat([pad(lexicon.rows, (0, 1)), torch.cat([weights, self.stops[watched, None]], 1)])
        return rows, lexicon.kind.index_put((watched,), torch.arange(len(lexicon.rows), len(rows)))


def _inputs(features: Tensor, described: Tensor) -> Tensor:
    return after_token(features[..., SKETCH:], described[..., :-1], described[..., -1:])
