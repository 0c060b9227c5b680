"""Describe each prefix by a short vector, for the critics' networks."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import pad

from ..devices import upload, workplace
from ..ebm.records import Completions, Scored
from ..ebm.target import Target
from ..maths.groups import index_of
from ..state import Stateful, keys
from .base import SKETCH
from .lexicon import Enquiry, explained

# The effective samples of p after which the reference's states count in full.
_SEASONED = 256
# With more shares of labels than this, one column for λ·φ stands for them all.
_MOST_SHARES = 16
# The most kinds of token in a lexicon.
_KINDS = 128


class Lexicon(Stateful):
    """What the scorers say of each token alone, rounded so that many tokens are alike.

    Attributes:
        rows: `(kinds, scorers)`. A column is 0 if nothing is known of it.
        kind: Each token's row.
        fixed: The scorers for which this is all that tokens are known by. A regression on their noisy outcomes would
            only blur it. A list of words is not fixed: the regression starts from it.
    """

    saved = keys("rows", "kind", "fixed")

    def __init__(self, vocabulary: int, scorers: int) -> None:
        self.rows, self.kind = torch.zeros(1, scorers), torch.zeros(vocabulary, dtype=torch.long)
        self.fixed = torch.zeros(scorers, dtype=torch.bool)

    @property
    def leads(self) -> bool:
        """Whether it knows every scorer, and some by more than a list."""
        return bool(self.fixed.any() and self.rows.any(0).all())

    def adopt(self, scores: Tensor, fixed: Tensor) -> None:
        self.fixed = fixed
        for levels in (16, 8, 4, 2, 1):
            self.rows, self.kind = ((scores * levels).round() / levels).unique(dim=0, return_inverse=True)
            if len(self.rows) <= _KINDS:
                break


class TokenRegression(Stateful):
    """An online ridge regression of each scorer's value on the tokens that a completion holds.

    It finds out that "she" predicts `female` in a few samples, for any scorer and without calling it again. It stays
    on the host: a GPU adds in no fixed order, so processes would drift apart.

    Attributes:
        weights: `(vocabulary, scorers)`: about 1 for a token that decides a binary scorer.
        counts: How many recent samples held each token.
    """

    saved = keys("weights", "counts", "centre", "scale", "lexicon")

    def __init__(self, vocabulary: int, scorers: int) -> None:
        self.weights = torch.zeros(vocabulary, scorers)
        self.counts = torch.zeros(vocabulary)
        self.centre = torch.zeros(scorers)
        self.scale = torch.zeros(scorers)
        self.lexicon = Lexicon(vocabulary, scorers)

    def update(self, batch: Completions, values: Tensor) -> None:
        if not self.scale.any():
            binary = ((values == 0) | (values == 1)).all(0)
            self.centre = values.mean(0)
            self.scale = torch.where(binary, 1.0, (4 * values.std(0, correction=0)).clamp(min=1e-6))
        known, seen, held = _tokens_held(batch)
        self.counts = self.counts.clamp(max=64).index_add(0, known, seen)
        gain, weights = 1 / (self.counts[known] + 3), self.weights[known]
        # The tokens of one sample share its error, so that together they never overshoot.
        crowding = _product(held, gain * seen * (seen > 1)).clamp(min=1)
        for _ in range(3):
            errors = (values - self.centre) / self.scale - _product(held, weights)
            errors = (errors - errors.mean(0)).masked_fill(self.lexicon.fixed, 0)
            weights += _product(held.T, errors / crowding[:, None]) * gain[:, None]
        self.weights[known] = weights


def _tokens_held(batch: Completions) -> tuple[Tensor, Tensor, csr_array]:
    """The batch's distinct tokens, how many samples hold each, and which do, `(samples, tokens)`."""
    ids = np.sort(batch.ids.masked_fill(~batch.mask, -1).int().numpy())
    first = np.diff(ids, prepend=-1) > 0
    tokens = ids[first]
    seen = np.bincount(tokens)
    known, starts = np.flatnonzero(seen), np.pad(first.sum(1).cumsum(), (1, 0))
    held = csr_array((np.ones(len(tokens), np.float32), ((seen > 0).cumsum() - 1)[tokens], starts))
    return torch.from_numpy(known), torch.from_numpy(seen[known]).float(), held


def _product(sparse: csr_array, dense: Tensor) -> Tensor:
    return torch.from_numpy(sparse @ dense.numpy())


class PrefixFeatures(Stateful):
    """A prefix's state, its prompt's state, λ, the regression weights of its tokens, and its position, in that order.

    Attributes:
        successes: The effective samples of p seen so far, which its critic counts.
    """

    saved = keys("regression", "successes")

    def __init__(self, target: Target) -> None:
        declared = target.declaration
        self.target = target
        self.pooled = len(declared.indicators) > _MOST_SHARES or bool(declared.moment_columns)
        self.moments = [] if self.pooled else list(declared.moments)
        self.names = list(dict.fromkeys([*self.moments, *declared.constraints]))
        scorers = len(self.names) + bool(declared.rewards) + self.pooled
        self.regression = TokenRegression(target.reference.network.vocabulary, scorers)
        self.width = 2 * SKETCH + len(self.moments) + 3 * scorers + 3
        self.successes = 0.0
        self.device = workplace()

    def __call__(self, batch: Completions, states: Tensor) -> Tensor:
        """Before each token, `(samples, tokens, width)`."""
        target, (samples, tokens) = self.target, batch.ids.shape
        # On few successes, states teach only that the policy's own prefixes are bad, which drives it away from a.
        states = upload(states, self.device) * min(1.0, self.successes / _SEASONED) ** 2 / 2
        index, groups = index_of(map(target.group_of, batch.prompts))
        lambdas = pad(target.lambdas_of(groups), (0, len(self.moments) - len(target.steered)))[index]
        lambdas = upload((lambdas / 4).tanh().float(), self.device)
        prompt = torch.cat([states[:, 0], lambdas], 1)[:, None].expand(-1, tokens, -1)
        weights = pad(upload(self.regression.weights, self.device)[upload(batch.ids, self.device)], (0, 0, 1, -1))
        so_far = torch.cat([weights.cummax(1).values, weights.cummin(1).values, weights.cumsum(1).tanh()], 2) * 4
        position, cap = torch.arange(tokens), target.reference.max_new_tokens
        clock = torch.stack([2 * position / cap - 1, 2 / (cap - position).clamp(min=1), position == 0], 1)
        return torch.cat([states, prompt, so_far, upload(clock, self.device).expand(samples, -1, -1)], 2)

    def update(self, batch: Scored) -> None:
        """Learn which tokens the scorers respond to."""
        self.regression.update(batch, self._outcomes(batch))

    def enquire(self, pool: Scored, budget: int) -> int:
        """Start from what the scorers say of single tokens, where that beats the regression. Returns the calls made."""
        regression, asked = self.regression, len(self.names)
        pool, trial = pool.spaced(16_384), TokenRegression(*regression.weights.shape)
        learned, held = pool[::2], pool[1::2]
        for rows in torch.arange(len(learned)).tensor_split(min(len(learned), 8)):
            trial.update(learned[rows], self._outcomes(learned[rows]))
        rivals = explained(trial.weights, held, self._outcomes(held))[:asked]
        suspects = trial.weights.abs().amax(1).topk(min(64, len(trial.weights))).indices
        enquiry = Enquiry(self.target, self.names, pool, rivals)
        scores = pad(enquiry.scores(budget, suspects), (0, regression.weights.shape[1] - asked))
        is_list = ((scores == 0) | (scores.abs() == 1)).all(0)
        regression.lexicon.adopt(scores, scores.any(0) & ~is_list)
        regression.weights = regression.lexicon.rows[regression.lexicon.kind]
        return enquiry.calls

    def _outcomes(self, batch: Scored) -> Tensor:
        target = self.target
        columns = [target.values(batch, self.names)]
        if target.declaration.rewards:
            columns.append(target.reward(batch)[:, None])
        if self.pooled:
            columns.append(target.tilts(batch)[:, None])
        return torch.cat(columns, 1).float()


def after_token(features: Tensor, weights: Tensor, stops: Tensor) -> Tensor:
    """Features with one more token's regression `weights` in them, and a last column for whether it is the end."""
    scorers = weights.shape[-1]
    widths = [features.shape[-1] - 3 * scorers - 3, scorers, scorers, scorers, 3]
    context, largest, smallest, summed, clock = features.split(widths, -1)
    own, squashed = 4 * weights, weights.tanh()
    summed = (summed + 4 * squashed) / (1 + summed * squashed / 4).clamp(min=1e-3)  # The addition formula of tanh.
    ends = 2 * stops.maximum((clock[..., 1:2] > 1.5).float())
    return torch.cat([context, largest.maximum(own), smallest.minimum(own), summed, clock, ends], -1)
