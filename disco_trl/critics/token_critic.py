"""The default critic, which knows a prefix mostly by the tokens in it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..devices import take, upload
from ..ebm.records import Completions, total
from ..ebm.target import Target
from ..maths.groups import index_of
from ..maths.importance import effective_size
from ..state import keys
from .base import SKETCH, Critic, Rollout, Tilted, Trust
from .features import PrefixFeatures
from .regressor import RANGE, Regressor, Replay, log_mean_residual, to_go
from .twist import Twist

# It is used after this many batches, and this many effective samples of p.
READY_BATCHES, _READY_SAMPLES = 8, 4
# The explained variances between which V and the twist go from no say to the most that they get.
_VALUES_RAMP, _TWIST_RAMP, _MOST_SAY = (0.3, 0.6), (0.2, 0.45), 0.9
# A lexicon has none of the regression's noise: one that explained 0.22 closed a third of the distance to p.
_LEXICON_RAMP = (0.05, 0.15)
# The steps of Adam after each batch, and on a pool.
STEPS, _STUDY_STEPS = 8, 150
# While it has no say, it is fitted less often: after so many batches on every second, then on every third, and so on.
_PATIENCE = 48
# A smaller budget is not spent.
_LEAST_CALLS = 64


class TokenCritic(Critic):
    """V ≈ log E_a[b·e^score | prefix] and, if `twisted`, Q. They start at log Z, and follow a moving target.

    Both learn from whole returns. With bootstrapping, V fed on its own errors and the run collapsed.

    Attributes:
        variance: A running sum of the outcomes' variance.
        values_residual: Likewise of what V, before the last token, left unexplained.
        twist_residual: Likewise for Q of the last token.
        token_calls: How many single tokens each scorer may be asked about, before the first pool is studied.
    """

    name = "critic"
    saved = keys("features", "level", "variance", "values_residual", "twist_residual", values="v", twist="q")

    def __init__(self, target: Target, seed: int = 0, twisted: bool = True, token_calls: int = 0) -> None:
        self.target = target
        self.token_calls = token_calls
        self.twisted = twisted
        self.features = PrefixFeatures(target)
        self.v = Regressor(self.features.width, 2 * SKETCH, seed, Replay())
        self.q = Twist(self.features, target.reference.stop_ids, seed)
        self.variance = self.values_residual = self.twist_residual = 0.0

    @property
    def trust(self) -> Trust:
        """By how much of the outcome each explains.

        A critic that cannot see a failure coming, as with "compiles", blames the final token for it. With a fixed say,
        the policy would learn to put off ending. Q reads one more token than V, so if it explains less, it is blind to
        something, such as the order of words, and would give the credit to the wrong ones.
        """
        ready = self.v.replay.additions >= READY_BATCHES and self.features.successes >= _READY_SAMPLES
        twist_ready = ready and self.twisted and self.q.replay.additions >= READY_BATCHES
        ramp = _LEXICON_RAMP if self.features.regression.lexicon.leads else _TWIST_RAMP
        twist = self._say(self.twist_residual, *ramp) if twist_ready else 0.0
        if twist and self.values_residual < self.twist_residual:
            twist *= ((self.variance - self.twist_residual) / (self.variance - self.values_residual)) ** 2
        return Trust(ready, self._say(self.values_residual, *_VALUES_RAMP), twist)

    def values(self, batch: Completions, states: Tensor) -> Tensor:
        """`-inf` before anything has passed."""
        return self._relative(self.features(batch, states)) + (-math.inf if self.level is None else self.level)

    def watched(self) -> Tensor:
        return self.q.watched()

    def twist(self, batch: Completions, states: Tensor, tokens: Tensor) -> Tensor:
        return self.q.of_many(self.features(batch, states), batch.mask, tokens)

    def study(self, pool: Rollout, tilted: Tilted) -> None:
        if self.token_calls >= _LEAST_CALLS and self.features.names and not self.v.replay.additions and len(pool) > 64:
            self.calls = self.features.enquire(pool, self.token_calls)
        score = tilted.score(pool)
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
        # Each part's features come before the regression has read it, as they do in training.
        parts = order.tensor_split(min(len(pool), max(16, len(pool) // 1024)))
        kept: list[Tensor] = []
        for rows in parts:
            part = pool[rows]
            features = self.features(part, part.states)
            kept = [*kept[-7:], _at_last_token(part, features)]
            self._remember(part, features, score[rows])
        log_weights = total(pool.log_a) - total(pool.log_q) + score
        if not log_weights.isfinite().any():
            return
        self.level = float(log_weights.logsumexp(0)) - math.log(len(pool))
        self._fit(tilted, self.level, 1.0, _STUDY_STEPS)
        self.features.successes += float(effective_size(log_weights, pool.group).sum())
        # The networks are too small to learn a pool by heart, and the features were made before each part was read.
        rows = torch.cat(parts[-len(kept) :])
        self._examine(pool[rows], torch.cat(kept), score[rows] - self.level)

    def update(self, batch: Rollout, tilted: Tilted, remaining: float) -> None:
        features, score = self.features(batch, batch.states), tilted.score(batch)
        log_weights = total(batch.log_a) - total(batch.log_q) + score
        log_mean = float(log_weights.logsumexp(0)) - math.log(len(batch))
        self.features.successes += float(effective_size(log_weights, batch.group).sum())
        if self.level is not None:
            self._examine(batch, _at_last_token(batch, features), score - self.level)
        self._remember(batch, features, score)
        if self.level is not None:
            weight = min(0.25, len(batch) / 512)
            self.level += math.log(1 - weight + weight * math.exp(min(log_mean - self.level, 4)))
            trust, batches = self.trust, self.v.replay.additions
            if trust.values or trust.twist or not trust.ready or batches % (1 + batches // _PATIENCE) == 0:
                self._fit(tilted, self.level, remaining, STEPS)
        elif math.isfinite(log_mean):
            self.level = log_mean

    def _relative(self, features: Tensor) -> Tensor:
        return self.v(features).cpu().double().clamp(min=-RANGE)

    def _say(self, residual: float, none: float, most: float) -> float:
        explained = 1 - residual / self.variance if self.variance else 1.0
        return _MOST_SAY * min(max((explained - none) / (most - none), 0.0), 1.0)

    def _examine(self, batch: Rollout, features: Tensor, score: Tensor) -> None:
        """Test the predictions at each last token, on samples that have not been learned yet."""
        last, outcome = _at_last_token(batch, batch.ids), softplus(score)

        def residual(predicted: Tensor) -> float:
            return float((outcome - softplus(predicted)).var(correction=0))

        self.variance = 0.9 * self.variance + float(outcome.var(correction=0))
        self.values_residual = 0.9 * self.values_residual + residual(self._relative(features))
        if self.q.replay.additions:
            self.twist_residual = 0.9 * self.twist_residual + residual(self.q.of_one(features, last))

    def _remember(self, batch: Rollout, features: Tensor, score: Tensor) -> None:
        """Returns are kept without λ and ν, so that the critic follows a change in those at once."""
        target, mask, log_ratios = self.target, batch.mask, batch.log_a - batch.log_q
        sample = mask.nonzero()[:, 0]
        index, names = index_of(map(target.group_of, batch.prompts))
        places = {name: place for place, name in enumerate(target.report.groups)} if target.steered else {}
        columns = {
            "inputs": take(features, mask),
            "features": target.values(batch, target.steered)[sample],
            "groups": torch.tensor([places.get(name, 0) for name in names])[index][sample],
        }
        importance = to_go(log_ratios, score)[mask]
        returns = to_go(log_ratios, target.score(batch, tilted=False))[mask]
        self.v.replay.add({**columns, "returns": returns}, importance)
        if self.twisted:
            own = log_ratios[mask]
            ratios = to_go(log_ratios, torch.zeros(len(batch)))[mask].float() - own
            after = {"returns": returns - own, "ratios": ratios, "tokens": batch.ids[mask]}
            self.q.remember(columns | after, importance - own)
        self.features.update(batch)

    def _fit(self, tilted: Tilted, level: float, remaining: float, steps: int) -> None:
        report = self.target.report
        # Where successes are rare, seeing none after a prefix says little, and a critic that believed it would herd
        # the policy into the first phrase that worked. So every prefix is presumed to be worth this share of Z.
        expected = 256 * math.exp(-report.kl) if report.groups else 0.0
        prior = max(1 / (1 + expected + self.features.successes / 128), math.exp(-RANGE))
        targets = upload((self._returns(self.v.replay, tilted) - level).float(), self.v.device)
        self.v.fit(lambda rows, outputs: log_mean_residual(targets[rows], outputs, prior), steps)
        if self.twisted:
            self.q.fit((self._returns(self.q.replay, tilted) - level).float(), prior, remaining, steps)

    def _returns(self, replay: Replay, tilted: Tilted) -> Tensor:
        if not self.target.steered:
            return replay["returns"]
        names, (places, index) = list(self.target.report.groups), replay["groups"].unique(return_inverse=True)
        return replay["returns"] + tilted.tilt([names[place] for place in places.tolist()], index, replay["features"])


def _at_last_token(batch: Completions, per_token: Tensor) -> Tensor:
    return take(per_token, torch.arange(len(batch)), batch.lengths - 1)
