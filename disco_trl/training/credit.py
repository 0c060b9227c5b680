"""Train the critic, and turn its values into per-token advantages."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ..ebm.records import total
from ..ebm.target import Target
from ..maths.credit import log_returns
from ..maths.divergences import PseudoReward
from ..maths.groups import index_of
from ..maths.importance import effective_size
from ..state import Stateful, blend
from .critic import RANGE, Critic, Memory
from .guide import Guide, missed_rewards
from .rollout import Rollout

# The part of the score that moves during a run, (λ + ν)·φ − ν·μ, from groups' names, an index into them, and φ.
Tilt = Callable[[list[str], Tensor, Tensor], Tensor]

_GAMMA, _SHARE, _BOOST = 0.8, 0.9, 6.0
# The critic is used after this many updates and effective samples, and is fully trusted with states after this many.
_READY_UPDATES, _READY_SAMPLES, _SEASONED = 8, 4, 256
# The shares of the outcome's variance, explained, between which the critic and the guide go from no say to all.
_SIGHT, _GUIDE_SIGHT = (0.3, 0.6), (0.2, 0.45)
_KEPT, _STUDY_STEPS = 384, 150


class Credit(Stateful):
    """The critic predicts relative to a running `level`, so it starts at log Z and follows a moving target."""

    saved = ("critic", "guide", "memory", "level", "spread", "passed", "surprise", "variance")

    def __init__(self, target: Target, seed: int, tilt: Tilt, guided: bool) -> None:
        declared = target.declaration
        self.target, self.tilt, self.guided = target, tilt, guided
        self.names = list(dict.fromkeys([*declared.moments, *declared.constraints]))
        scorers = len(self.names) + bool(declared.rewards)
        self.critic = Critic(target.reference.network.vocabulary, scorers, len(declared.moments), seed)
        self.memory, self.guide = Memory(), Guide(self.critic, target.reference.stop_ids, seed)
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
        return self._deserved(self.surprise, *_SIGHT)

    @property
    def guide_share(self) -> float:
        """Likewise the guide's share of the update, by how much of the outcome it can tell from the tokens."""
        ready = self.ready and self.guide.memory.additions >= _READY_UPDATES
        return self._deserved(self.guide.surprise, *_GUIDE_SIGHT) if ready else 0.0

    def _deserved(self, surprise: float, blind: float, sighted: float) -> float:
        explained = 1 - surprise / self.variance if self.variance else 1.0
        return _SHARE * min(max((explained - blind) / (sighted - blind), 0.0), 1.0)

    def inputs(self, batch: Rollout) -> Tensor:
        target = self.target
        lambdas = pad(target.coefficients(batch), (0, len(target.declaration.moments) - len(target.steered)))
        # On few successes, states teach only that the policy's own prefixes are bad, which drives it off them.
        trust = min(1.0, self.passed / _SEASONED) ** 2
        return self.critic.inputs(batch, lambdas, target.reference.max_new_tokens, trust)

    def values(self, inputs: Tensor) -> Tensor:
        """v_t ≈ log E_a[b·e^score | x_<t]; `-inf` before anything has passed."""
        return self.critic(inputs).clamp(min=-RANGE) + (-math.inf if self.level is None else self.level)

    def advantages(self, batch: Rollout, values: Tensor, score: Tensor, h: PseudoReward, sequence: Tensor) -> Tensor:
        """h(G_t / e^v_t), centred at each position, and mixed with the sequence's advantage."""
        # With no success in the batch, the only pull would be back toward a, and it would undo the last success.
        if not self.ready or not score.isfinite().any():
            return sequence[:, None]
        returns = log_returns(batch.log_a - batch.log_pi, values, score, batch.lengths, _GAMMA)
        rewards = h((returns - values).clamp(max=math.log(100)).masked_fill(~batch.mask, 0))
        ratio = (total(batch.log_pi) - total(batch.log_q)).exp()[:, None] * batch.mask
        return self.share * _centred(rewards, ratio, h(values.new_zeros(1))) + (1 - self.share) * sequence[:, None]

    def guided_advantages(self, batch: Rollout, score: Tensor) -> Tensor:
        """What goes with the pulls. Any prefix will do for these, so only the token's own π/q weighs in."""
        ratio = (batch.log_pi - batch.log_q).exp() * batch.mask
        return _centred(missed_rewards(batch, score - (self.level or 0.0), _GAMMA), ratio, 0.0)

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
        self._fit(self.level, 1.0, _STUDY_STEPS)
        self.passed += float(effective_size(log_weights, pool.group).sum())

    def learn(self, batch: Rollout, inputs: Tensor, values: Tensor, score: Tensor, remaining: float) -> None:
        """Called after the batch's advantages are fixed, so no sample is judged by a critic that has seen it."""
        log_weights = total(batch.log_a) - total(batch.log_q) + score
        log_mean = float(log_weights.logsumexp(0)) - math.log(len(batch))
        self.passed += float(effective_size(log_weights, batch.group).sum())
        last = torch.arange(len(batch)), batch.lengths - 1
        told = self.guide(inputs[last], batch.ids[last]) if self.guide.memory.additions else None
        self._remember(batch, inputs, score)
        if self.level is not None:
            foreseen, outcome = softplus(values[last] - self.level), softplus(score - self.level)
            self.surprise = 0.9 * self.surprise + float((outcome - foreseen).var(correction=0))
            if told is not None:
                self.guide.surprise = 0.9 * self.guide.surprise + float((outcome - softplus(told)).var(correction=0))
            self.variance = 0.9 * self.variance + float(outcome.var(correction=0))
            weight = min(0.25, len(batch) / 512)
            self.level += math.log(1 - weight + weight * math.exp(min(log_mean - self.level, 4)))
            self._fit(self.level, remaining)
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
        self.memory.add(2 * _KEPT, None, {"inputs": inputs[mask], "returns": to_go[mask].float()}, most=4 * _KEPT)
        self.critic.learn(self.memory, (self.memory["returns"] - self.level) / self.spread, None)
        self._read(batch)
        return residuals

    def _remember(self, batch: Rollout, inputs: Tensor, score: Tensor) -> None:
        """Returns are kept without λ and ν, so that the critic follows a change in those at once."""
        target, sample, log_ratios = self.target, batch.mask.nonzero()[:, 0], batch.log_a - batch.log_q
        index, names = index_of(map(target.group_of, batch.prompts))
        places = {name: place for place, name in enumerate(target.report.groups)} if target.steered else {}
        columns = {
            "inputs": inputs[batch.mask],
            "features": target.values(batch, target.steered)[sample],
            "groups": torch.tensor([places.get(name, 0) for name in names])[index][sample],
        }
        importance, returns = (
            _to_go(log_ratios, end)[batch.mask] for end in (score, target.score(batch, tilted=False))
        )
        self.memory.add(_KEPT, importance, {**columns, "returns": returns})
        if self.guided:
            # Q's returns begin after the token. The few tokens that decide the outcome are the ones to keep.
            own, tokens = log_ratios[batch.mask], batch.ids[batch.mask]
            ratios = _to_go(log_ratios, torch.zeros(len(batch)))[batch.mask].float() - own
            importance = importance - own + _BOOST * self.guide.strength(tokens).clamp(max=1)
            self.guide.memory.add(
                _KEPT, importance, {**columns, "returns": returns - own, "ratios": ratios, "tokens": tokens}
            )
        self._read(batch)

    def _fit(self, level: float, remaining: float, steps: int | None = None) -> None:
        report = self.target.report
        # Where successes are rare, seeing none after a prefix says little, and a critic that believed it would herd
        # the policy into the first phrase that worked. So every prefix is presumed to be worth this share of Z.
        expected = 256 * math.exp(-report.kl) if report.groups else 0.0
        prior = max(1 / (1 + expected + self.passed / 128), math.exp(-RANGE))
        self.critic.learn(self.memory, (self._tilted(self.memory) - level).float(), prior, steps)
        if self.guided:
            self.guide.learn((self._tilted(self.guide.memory) - level).float(), prior, remaining, steps)

    def _tilted(self, memory: Memory) -> Tensor:
        if not self.target.steered:
            return memory["returns"]
        names, (places, index) = list(self.target.report.groups), memory["groups"].unique(return_inverse=True)
        return memory["returns"] + self.tilt([names[place] for place in places.tolist()], index, memory["features"])

    def _read(self, batch: Rollout) -> None:
        """Learn which tokens the scorers respond to."""
        values = self.target.values(batch, self.names)
        if self.target.declaration.rewards:
            values = torch.cat([values, self.target.reward(batch)[:, None]], 1)
        self.critic.evidence.learn(batch, values.float())


def _centred(rewards: Tensor, ratio: Tensor, usual: Tensor | float) -> Tensor:
    """Rewards less those of the other samples at that position, among which `usual` counts as one."""
    return ratio * (rewards - ((ratio * rewards).sum(0) - ratio * rewards + usual) / (ratio.sum(0) - ratio + 1))


def _to_go(log_ratios: Tensor, score: Tensor) -> Tensor:
    """The score plus the log-ratios from each token on."""
    return score[:, None] + log_ratios.double().flip(1).cumsum(1).flip(1)
