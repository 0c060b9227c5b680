"""Turn the critic's values into per-token advantages."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..maths.credit import log_returns
from ..maths.divergences import PseudoReward
from ..maths.groups import group_logsumexp
from ..maths.importance import effective_size
from ..target.rollout import Rollout, total
from ..target.target import Target
from .critic import Critic
from .state import Stateful, blend

_GAMMA, _CRITIC_GAMMA, _SHARE, _RANGE = 0.8, 0.98, 0.9, 8.0
# The critic is used once it has had this many updates, and this many samples that met the constraints.
_READY_UPDATES, _READY_SAMPLES = 8, 4
_SEASONED = 256
_PRIOR, _BLIND, _SIGHTED = 8, 0.3, 0.6
_KEPT, _STUDY_STEPS = 384, 150


class Credit(Stateful):
    """The critic predicts relative to a running `level`, so it starts at log Z and follows a moving target."""

    saved = ("critic", "level", "spread", "passed", "surprise", "variance")

    def __init__(self, target: Target, seed: int) -> None:
        declared = target.declaration
        self.target = target
        scorers = len(self._names()) + bool(declared.rewards)
        self.critic = Critic(target.reference.network.vocabulary, scorers, len(declared.moments), seed)
        self.level: float | None = None
        self.spread: float | None = None
        self.passed = self.surprise = self.variance = 0.0

    @property
    def ready(self) -> bool:
        return self.critic.updates >= _READY_UPDATES and self.passed >= _READY_SAMPLES

    @property
    def experience(self) -> float:
        """From 0 to 1, as effective samples of p accumulate."""
        return min(1.0, self.passed / _SEASONED)

    @property
    def prior(self) -> float:
        """The share of Z that every prefix is presumed to be worth.

        Where successes are rare, seeing none after a prefix says little. A critic that took it at face value would
        herd the policy into the first phrase that worked.
        """
        expected = 2048 * math.exp(-self.target.report.kl) if self.target.report.groups else 0.0
        return max(1 / (1 + expected / _PRIOR + self.passed / 128), math.exp(-_RANGE))

    @property
    def share(self) -> float:
        """Token credit's share of the advantage, by how much of the outcome the critic foresees before the last token.

        A critic that cannot see a failure coming, as with "compiles", blames the final token for it, and the policy
        learns to put off ending.
        """
        explained = 1 - self.surprise / self.variance if self.variance else 1.0
        return _SHARE * min(max((explained - _BLIND) / (_SIGHTED - _BLIND), 0.0), 1.0)

    def read(self, batch: Rollout) -> None:
        """Learn which tokens the scorers respond to. Samples from any distribution will do."""
        values = self.target.values(batch, self._names())
        if self.target.declaration.rewards:
            values = torch.cat([values, self.target.reward(batch)[:, None]], 1)
        self.critic.evidence.learn(batch, values.float())

    def study(self, pool: Rollout) -> None:
        """Learn from the pool that fitted λ, so that token credit can serve from the first step."""
        target = self.target
        score, log_weights = target.score(pool), target.log_weights(pool)
        level = float(log_weights.logsumexp(0)) - math.log(len(pool))
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
        # Each part's inputs come before its own reading, as they do in training.
        for rows in order.tensor_split(min(len(pool), max(16, len(pool) // 1024))):
            part = pool[rows]
            inputs, to_go = self.inputs(part, target.coefficients(part)), _to_go(part.log_a - part.log_q, score[rows])
            self.critic.remember(inputs[part.mask], to_go[part.mask], _KEPT, heavy=True)
            self.critic.updates += 1
            self.read(part)
        self.critic.learn(level, None, self.prior, _STUDY_STEPS)
        self.level, self.passed = level, self.passed + float(effective_size(log_weights, pool.group).sum())

    def decisive(self, batch: Rollout) -> Tensor:
        """For samples of p: the share of each token's probability that p has and a lacks, 1 − exp(v_t − v_{t+1})."""
        if not self.ready:
            return torch.ones(batch.ids.shape)
        values = self.values(self.inputs(batch, self.target.coefficients(batch)))
        last = torch.arange(values.shape[1]) >= batch.lengths[:, None] - 1
        following = torch.where(last, self.target.score(batch)[:, None], values.roll(-1, 1))
        return (1 - (values - following).exp()).clamp(min=0).float()

    def inputs(self, batch: Rollout, tilts: Tensor) -> Tensor:
        tilts = torch.nn.functional.pad(tilts, (0, len(self.target.declaration.moments) - tilts.shape[1]))
        # On few successes, states teach only that the policy's own prefixes are bad, which drives it off them.
        return self.critic.inputs(batch, tilts, self.target.reference.max_new_tokens, self.experience**2)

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

    def learn(self, batch: Rollout, inputs: Tensor, score: Tensor) -> None:
        """Called after the batch's advantages are fixed, so no sample is judged by a critic that has seen it."""
        log_weights = total(batch.log_a) - total(batch.log_q) + score
        log_mean = float(group_logsumexp(log_weights, torch.zeros_like(batch.lengths))) - math.log(len(batch))
        self.passed += float(effective_size(log_weights, batch.group).sum())
        if self.level is not None or math.isfinite(log_mean):
            earlier = log_mean if self.level is None else self.level
            weight = min(0.25, len(batch) / 512)
            self.level = earlier + math.log(1 - weight + weight * math.exp(min(log_mean - earlier, 4)))
            values = self.values(inputs)
            outcome, foreseen = (
                softplus(v - self.level) for v in (score, values.gather(1, batch.lengths[:, None] - 1)[:, 0])
            )
            self.surprise = 0.9 * self.surprise + float((outcome - foreseen).var(correction=0))
            self.variance = 0.9 * self.variance + float(outcome.var(correction=0))
            returns = log_returns(batch.log_a - batch.log_q, values, score, batch.lengths, _CRITIC_GAMMA)
            self.critic.remember(inputs[batch.mask], returns[batch.mask], _KEPT, heavy=True)
            self.critic.learn(self.level, None, self.prior)
        self.read(batch)

    def reverse_kl_advantages(self, batch: Rollout, inputs: Tensor, score: Tensor) -> Tensor:
        """log w less its expectation given the prefix. That is only a baseline, so a poor critic adds no bias."""
        to_go = _to_go(batch.log_a - batch.log_pi, score)
        mask = batch.mask
        level, spread = self.level or 0.0, self.spread or 1.0
        residuals = to_go - level - spread * self.critic(inputs)
        self.passed += len(batch)
        weight = max(min(0.25, len(batch) / 128), len(batch) / self.passed)
        self.level = blend(self.level, float(to_go[mask].mean()), weight)
        self.spread = max(blend(self.spread, float((to_go[mask] - self.level).square().mean().sqrt()), weight), 1e-3)
        # These targets follow the policy, so old ones would mislead.
        self.critic.memory = [values[-2 * _KEPT :] for values in self.critic.memory]
        self.critic.remember(inputs[mask], to_go[mask], 2 * _KEPT, heavy=False)
        self.critic.learn(self.level, self.spread)
        self.read(batch)
        return residuals

    def _names(self) -> list[str]:
        declared = self.target.declaration
        return list(dict.fromkeys([*declared.moments, *declared.constraints]))


def _to_go(log_ratios: Tensor, score: Tensor) -> Tensor:
    """The score plus the log-ratios from each token on."""
    return score[:, None] + log_ratios.double().flip(1).cumsum(1).flip(1)
