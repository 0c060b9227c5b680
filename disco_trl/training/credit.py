"""Train the critic, and turn its values into per-token advantages."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ..maths.credit import log_returns
from ..maths.divergences import PseudoReward
from ..maths.groups import index_of
from ..maths.importance import effective_size
from ..target.rollout import Rollout, total
from ..target.target import Target
from .critic import Critic, Memory
from .state import Stateful, blend

# The part of the score that moves during a run, (λ + ν)·φ − ν·μ, from groups' names, an index into them, and φ.
Tilt = Callable[[list[str], Tensor, Tensor], Tensor]

_GAMMA, _SHARE, _RANGE = 0.8, 0.9, 8.0
# The critic is used after this many updates and effective samples, and is fully trusted with states after this many.
_READY_UPDATES, _READY_SAMPLES, _SEASONED = 8, 4, 256
# The shares of the outcome's variance, explained, between which token credit goes from none to all.
_BLIND, _SIGHTED = 0.3, 0.6
_KEPT, _STUDY_STEPS = 384, 150


class Credit(Stateful):
    """The critic predicts relative to a running `level`, so it starts at log Z and follows a moving target."""

    saved = ("critic", "memory", "level", "spread", "passed", "surprise", "variance")

    def __init__(self, target: Target, seed: int, tilt: Tilt) -> None:
        declared = target.declaration
        self.target, self.tilt = target, tilt
        self.names = list(dict.fromkeys([*declared.moments, *declared.constraints]))
        scorers = len(self.names) + bool(declared.rewards)
        self.critic = Critic(target.reference.network.vocabulary, scorers, len(declared.moments), seed)
        self.memory = Memory()
        self.level: float | None = None
        self.spread: float | None = None
        self.passed = self.surprise = self.variance = 0.0

    @property
    def ready(self) -> bool:
        return self.memory.additions >= _READY_UPDATES and self.passed >= _READY_SAMPLES

    @property
    def share(self) -> float:
        """Token credit's share of the advantage, by how much of the outcome the critic foresees before the last token.

        A critic that cannot see a failure coming, as with "compiles", blames the final token for it, and the policy
        learns to put off ending.
        """
        explained = 1 - self.surprise / self.variance if self.variance else 1.0
        return _SHARE * min(max((explained - _BLIND) / (_SIGHTED - _BLIND), 0.0), 1.0)

    def inputs(self, batch: Rollout) -> Tensor:
        target = self.target
        lambdas = pad(target.coefficients(batch), (0, len(target.declaration.moments) - len(target.steered)))
        # On few successes, states teach only that the policy's own prefixes are bad, which drives it off them.
        trust = min(1.0, self.passed / _SEASONED) ** 2
        return self.critic.inputs(batch, lambdas, target.reference.max_new_tokens, trust)

    def values(self, inputs: Tensor) -> Tensor:
        """v_t ≈ log E_a[b·e^score | x_<t]; `-inf` before anything has passed."""
        return self.critic(inputs).clamp(min=-_RANGE) + (-math.inf if self.level is None else self.level)

    def advantages(self, batch: Rollout, values: Tensor, score: Tensor, h: PseudoReward, sequence: Tensor) -> Tensor:
        """h(G_t / e^v_t), centred at each position, and mixed with the sequence's advantage."""
        # With no success in the batch, the only pull would be back toward a, and it would undo the last success.
        if not self.ready or not score.isfinite().any():
            return sequence[:, None]
        returns = log_returns(batch.log_a - batch.log_pi, values, score, batch.lengths, _GAMMA)
        rewards = h((returns - values).clamp(max=math.log(100)).masked_fill(~batch.mask, 0))
        ratio = (total(batch.log_pi) - total(batch.log_q)).exp()[:, None] * batch.mask
        others = ratio.sum(0) - ratio
        baseline = ((ratio * rewards).sum(0) - ratio * rewards + h(values.new_zeros(1))) / (others + 1)
        return self.share * ratio * (rewards - baseline) + (1 - self.share) * sequence[:, None]

    def decisive(self, batch: Rollout) -> Tensor:
        """For samples of p: the share of each token's probability that p has and a lacks, 1 − exp(v_t − v_{t+1})."""
        if not self.ready:
            return torch.ones(batch.ids.shape)
        values = self.values(self.inputs(batch))
        last = torch.arange(values.shape[1]) >= batch.lengths[:, None] - 1
        following = torch.where(last, self.target.score(batch)[:, None], values.roll(-1, 1))
        return (1 - (values - following).exp()).clamp(min=0).float()

    def study(self, pool: Rollout) -> None:
        """Learn from the pool that fitted λ, so that token credit can serve from the first step."""
        log_weights, score = self.target.log_weights(pool), self.target.score(pool)
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
        # Each part's inputs come before its own reading, as they do in training.
        for rows in order.tensor_split(min(len(pool), max(16, len(pool) // 1024))):
            self._remember(pool[rows], self.inputs(pool[rows]), score[rows])
        self.level = float(log_weights.logsumexp(0)) - math.log(len(pool))
        self._fit(self.level, _STUDY_STEPS)
        self.passed += float(effective_size(log_weights, pool.group).sum())

    def learn(self, batch: Rollout, inputs: Tensor, values: Tensor, score: Tensor) -> None:
        """Called after the batch's advantages are fixed, so no sample is judged by a critic that has seen it."""
        log_weights = total(batch.log_a) - total(batch.log_q) + score
        log_mean = float(log_weights.logsumexp(0)) - math.log(len(batch))
        self.passed += float(effective_size(log_weights, batch.group).sum())
        self._remember(batch, inputs, score)
        if self.level is not None:
            foreseen = softplus(values.gather(1, batch.lengths[:, None] - 1)[:, 0] - self.level)
            outcome = softplus(score - self.level)
            self.surprise = 0.9 * self.surprise + float((outcome - foreseen).var(correction=0))
            self.variance = 0.9 * self.variance + float(outcome.var(correction=0))
            weight = min(0.25, len(batch) / 512)
            self.level += math.log(1 - weight + weight * math.exp(min(log_mean - self.level, 4)))
            self._fit(self.level)
        elif math.isfinite(log_mean):
            self.level = log_mean

    def reverse_kl_advantages(self, batch: Rollout, inputs: Tensor, score: Tensor) -> Tensor:
        """log w less its expectation given the prefix. That is only a baseline, so a poor critic adds no bias."""
        to_go, mask = _to_go(batch.log_a - batch.log_pi, score), batch.mask
        residuals = to_go - (self.level or 0.0) - (self.spread or 1.0) * self.critic(inputs)
        self.passed += len(batch)
        weight = max(min(0.25, len(batch) / 128), len(batch) / self.passed)
        self.level = blend(self.level, float(to_go[mask].mean()), weight)
        self.spread = max(blend(self.spread, float((to_go[mask] - self.level).square().mean().sqrt()), weight), 1e-3)
        # These targets follow the policy, so old ones would mislead.
        self.memory.add(2 * _KEPT, None, most=4 * _KEPT, inputs=inputs[mask], returns=to_go[mask].float())
        self.critic.learn(self.memory, (self.memory["returns"] - self.level) / self.spread, None)
        self._read(batch)
        return residuals

    def _remember(self, batch: Rollout, inputs: Tensor, score: Tensor) -> None:
        """Returns are kept without λ and ν, so that the critic follows a change in those at once."""
        target, sample, log_ratios = self.target, batch.mask.nonzero()[:, 0], batch.log_a - batch.log_q
        index, names = index_of(map(target.group_of, batch.prompts))
        places = {name: place for place, name in enumerate(target.report.groups)} if target.steered else {}
        self.memory.add(
            _KEPT,
            _to_go(log_ratios, score)[batch.mask],
            inputs=inputs[batch.mask],
            returns=_to_go(log_ratios, target.score(batch, tilted=False))[batch.mask],
            features=target.values(batch, target.steered)[sample],
            groups=torch.tensor([places.get(name, 0) for name in names])[index][sample],
        )
        self._read(batch)

    def _fit(self, level: float, steps: int | None = None) -> None:
        memory, report = self.memory, self.target.report
        returns = memory["returns"]
        if self.target.steered:
            names, (places, index) = list(report.groups), memory["groups"].unique(return_inverse=True)
            returns = returns + self.tilt([names[place] for place in places.tolist()], index, memory["features"])
        # Where successes are rare, seeing none after a prefix says little, and a critic that believed it would herd
        # the policy into the first phrase that worked. So every prefix is presumed to be worth this share of Z.
        expected = 256 * math.exp(-report.kl) if report.groups else 0.0
        prior = max(1 / (1 + expected + self.passed / 128), math.exp(-_RANGE))
        self.critic.learn(memory, (returns - level).float(), prior, steps)

    def _read(self, batch: Rollout) -> None:
        """Learn which tokens the scorers respond to."""
        values = self.target.values(batch, self.names)
        if self.target.declaration.rewards:
            values = torch.cat([values, self.target.reward(batch)[:, None]], 1)
        self.critic.evidence.learn(batch, values.float())


def _to_go(log_ratios: Tensor, score: Tensor) -> Tensor:
    """The score plus the log-ratios from each token on."""
    return score[:, None] + log_ratios.double().flip(1).cumsum(1).flip(1)
