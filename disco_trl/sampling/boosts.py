"""Crude twists that need no successes, with which a `Twist` finds its first."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..critics.guide import Guide
from ..critics.lexicon import directions
from ..ebm.records import Drawn
from ..ebm.steered import demands
from ..ebm.target import Target
from ..lm.pieces import Pieces
from ..lm.prompts import Ids, Prompt
from ..scorers import Keywords

# The most words that are spelled out, and the log factor that makes a begun one all but sure to be finished.
_WORDS, _FINISH = 256, 12.0


@dataclass(frozen=True)
class TokenBoost:
    """A twist that needs no successes: a prefix is worth its best token's own score, plus its worst's.

    Attributes:
        scores: `(kinds, scorers)`, larger where a token is more to the target's liking.
    """

    kinds: Tensor
    scores: Tensor
    strength: float = 1.0

    @classmethod
    def of(cls, guide: Guide, pool: Drawn) -> TokenBoost:
        features = guide.critic.features
        target, lexicon, names = features.target, features.regression.lexicon, features.names
        return cls(lexicon.kind, lexicon.rows[:, : len(names)] * directions(target, names, pool))

    def following(self, prompts: list[Prompt], ids: Tensor) -> Tensor:
        held = pad(self.scores[self.kinds[ids]], (0, 0, 0, 1))[:, :, None]
        return self.strength * (held.amax(1).maximum(self.scores) + held.amin(1).minimum(self.scores)).sum(2)


@dataclass(frozen=True)
class WordBoost:
    """For required words that take several tokens, none of which a scorer would notice alone.

    Attributes:
        continuations: The kinds of token that carry on each start of a word, the empty start included.
    """

    kinds: Tensor
    words: set[Ids]
    continuations: dict[Ids, list[int]]
    strength: float = 1.0

    @classmethod
    def of(cls, target: Target) -> WordBoost | None:
        listed = [word for scorer in demands(target) if isinstance(scorer, Keywords) for word in scorer.words]
        pieces = Pieces(target.reference.tokenizer)
        words = {pieces.continuation_ids(f" {form}") for word in listed[:_WORDS] for form in (word, word.capitalize())}
        tokens = sorted({token for word in words for token in word})
        kinds, continuations = torch.zeros(target.reference.network.vocabulary, dtype=torch.long), defaultdict(list)
        kinds[tokens] = torch.arange(1, len(tokens) + 1)
        for word in words:
            for end, token in enumerate(word):
                continuations[word[:end]].append(int(kinds[token]))
        return cls(kinds, words, dict(continuations)) if words else None

    def following(self, prompts: list[Prompt], ids: Tensor) -> Tensor:
        worths, longest = torch.zeros(len(ids), int(self.kinds.max()) + 1), max(map(len, self.words))
        for row, own in zip(map(tuple, ids.tolist()), worths, strict=True):
            spans = (row[start : start + size] for start in range(len(row)) for size in range(1, longest + 1))
            if self.words.isdisjoint(spans):
                for size in range(min(longest, len(row) + 1)):
                    if kinds := self.continuations.get(row[len(row) - size :]):
                        own[kinds] = self.strength + _FINISH * bool(size)
        return worths
