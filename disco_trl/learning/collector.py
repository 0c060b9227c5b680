"""From prompts to a step's samples. This is the only stage that calls the scorers, and it changes no state."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..critics.base import Critic, Rollout
from ..critics.survey import Survey, TwistValues, survey, twisted
from ..ebm.proposal import Sampler
from ..ebm.records import Completions, Scored, total
from ..ebm.target import Target
from ..lm.decoding import Decoded
from ..lm.model import LanguageModel
from ..lm.prompts import Prompt
from ..lm.weights import Snapshot
from ..state import Stateful, keys
from .records import Samples, Update

_Share = tuple[Rollout, TwistValues, Update]


class Collector(Stateful):
    """Each process draws and reads its share, and then all hold the whole batch.

    Every process runs the rest of the step on that batch, so critics and controllers stay equal without being sent.

    Args:
        policy: π.
        target: Its scorers and reference read the samples.
        critic: Its twist is evaluated here, where the reference's next-token probabilities are at hand.
        proposal: What draws until `hand_over`. None means the policy or, if `lagged`, the reference.
        lagged: Hand over to a frozen copy of the policy each time, as in GDC, and not to the policy itself.
    """

    saved = keys("handed_over", "lagged_weights")

    def __init__(
        self, policy: LanguageModel, target: Target, critic: Critic, proposal: Sampler | None, lagged: bool
    ) -> None:
        self.policy, self.target, self.critic = policy, target, critic
        self.proposal = proposal or Sampler(target.reference if lagged else policy)
        self.lagged = lagged
        self.handed_over = False
        self._copy: LanguageModel | None = None

    @property
    def sampler(self) -> Sampler:
        return Sampler(self._copy or self.policy) if self.handed_over else self.proposal

    @property
    def follows_policy(self) -> bool:
        """Whether the sampler is the policy, here or in a serving engine."""
        return self.sampler.lm is self.policy and self.sampler.rewrite is None

    def draw(self, prompts: list[Prompt], twist: bool, *seed: object) -> Samples:
        """One sample per entry of `prompts`. Its randomness comes from `seed` and its place in the batch alone."""
        policy, sampler = self.policy, self.sampler.for_batch(len(prompts), *seed)
        rows, on_policy = policy.world.share(len(prompts)), sampler.draws_from(policy)
        sampler.refresh()

        def work() -> _Share:
            drawn = sampler.sample(prompts[rows], policy.uniforms(len(prompts), *seed)[rows], slopes=on_policy)
            texts = Completions(prompts[rows], drawn.ids, drawn.lengths)
            log_pi = drawn.log_probs if on_policy else policy.score(*texts.sequences)
            watch = (
                (self.critic.watched(), policy.uniforms(len(prompts), *seed, "options")[rows, :, 0]) if twist else None
            )
            # Nothing waits for this pass until the scorers have run, so a GPU makes it meanwhile.
            seen = survey(self.target.reference, texts, watch)
            batch, values, own = self._read(self.target.with_scores(texts), seen, drawn.log_probs, log_pi)
            return batch, values, own if drawn.slopes is None else replace(own, slopes=drawn.slopes)

        samples = self._gather(work)
        if not self.follows_policy:
            return samples
        if on_policy and policy.agreement and not policy.exact:
            return replace(samples, sampling_gap=policy.agreement.latest)
        batch = samples.batch
        return replace(samples, sampling_gap=float((total(batch.log_q) - total(batch.log_pi)).abs().mean()))

    def adopt(self, scored: Scored, chosen: Tensor, drawn: Decoded | None = None) -> Samples:
        """This process's share of samples that the policy drew elsewhere. Only the `chosen` tokens count.

        `drawn` is what the decoder found for them under these same weights, if that is known.
        """

        def work() -> _Share:
            log_pi = self.policy.score(*scored.sequences) if drawn is None else drawn.log_probs
            batch, values, own = self._read(scored, survey(self.target.reference, scored), log_pi, log_pi)
            return (
                replace(batch, log_q=log_pi * chosen, log_pi=log_pi * chosen, log_a=batch.log_a * chosen),
                values,
                own if drawn is None or drawn.slopes is None else replace(own, slopes=drawn.slopes),
            )

        return self._gather(work)

    def hand_over(self) -> None:
        self.handed_over = True
        if self.lagged:
            with self.policy.world.whole():
                self._copy = self.policy.frozen()

    @property
    def lagged_weights(self) -> list[Tensor] | None:
        snapshot = self._copy.weights if self._copy else None
        return snapshot.tensors if isinstance(snapshot, Snapshot) else None

    @lagged_weights.setter
    def lagged_weights(self, tensors: list[Tensor] | None) -> None:
        self._copy = None
        if tensors is not None:
            with self.policy.world.whole():
                snapshot = Snapshot(self.policy.network.model)
            snapshot.load(tensors)
            self._copy = self.policy.variant(weights=snapshot)

    def _read(self, scored: Scored, seen: Survey, log_q: Tensor, log_pi: Tensor) -> _Share:
        soft_targets, values = twisted(self.critic, scored, seen)
        batch = Rollout(**scored.columns(), log_q=log_q, log_a=seen.log_a.cpu(), log_pi=log_pi, states=seen.states)
        own = Update.of(scored, log_pi, torch.zeros_like(log_pi))
        return batch, values, replace(own, options=seen.options, soft_targets=soft_targets)

    def _gather(self, work: Callable[[], _Share]) -> Samples:
        world, kept = self.policy.world, []

        def shared() -> tuple[Rollout, TwistValues]:
            batch, values, own = work()
            kept.append(own)  # It is large, and serves only this process's gradient.
            # A tensor that is sent would arrive on its sender's GPU.
            return replace(batch, states=batch.states.cpu()) if world.size > 1 else batch, values

        batches, values = zip(*world.run_models(shared), strict=True)
        first = sum(map(len, batches[: world.rank]))
        return Samples(Rollout.join(batches), TwistValues.join(values), kept[0], first, math.nan)
