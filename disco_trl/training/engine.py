"""One training step, from prompts to advantages, and everything that carries over between steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ebm.proposal import Sampler
from ..ebm.records import Completions, total
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..lm.prompts import Prompt
from ..lm.weights import Snapshot
from ..maths.importance import Weighted, normalised
from ..measuring.evaluation import goals, sample_statistics
from ..state import Stateful, blend
from .objective import Objective
from .rollout import Rollout


class Engine(Stateful):
    """Draws samples, scores them under the policy and the reference, and weighs them on all processes' batches.

    Another proposal serves until the policy is nearer to p than it is. The policy then takes over or, if `lagged`,
    a frozen copy of it does, as in GDC.
    """

    saved = ("objective", "lead", "handed_over", "lagged_weights")

    def __init__(
        self,
        policy: LanguageModel,
        target: Target,
        objective: Objective,
        proposal: Sampler | None = None,
        lagged: bool = False,
    ) -> None:
        self.policy, self.target, self.objective, self.lagged = policy, target, objective, lagged
        self.proposal = proposal or Sampler(target.reference if lagged else policy)
        self.handed_over = False
        self.lead: float | None = None
        self._copy: LanguageModel | None = None

    @property
    def sampler(self) -> Sampler:
        return Sampler(self._copy or self.policy) if self.handed_over else self.proposal

    def roll_out(self, prompts: list[Prompt], *seed: Any) -> Rollout:
        """This process's share of one sample per entry of `prompts`, ready to weigh."""
        sampler, rows = self.sampler, self.policy.world.share(len(prompts))
        on_policy = sampler.draws_from(self.policy)
        uniforms = self.policy.uniforms(len(prompts), *seed)[rows]
        drawn = sampler.sample(prompts[rows], uniforms, slopes=on_policy and self.policy.exact)
        scored = self.target.with_scores(Completions(prompts[rows], drawn.ids, drawn.lengths))
        batch = Rollout(**scored.columns(), log_q=drawn.log_probs, slopes=drawn.slopes)  # type: ignore[arg-type]
        offsets = self.policy.uniforms(len(prompts), *seed, "options")[rows, :, 0] if self.objective.guided else None
        return self.rescore(batch, on_policy, offsets)

    def rescore(self, batch: Rollout, on_policy: bool, offsets: Tensor | None = None) -> Rollout:
        """Add log a and log π, from like passes, so that their difference is 0 before the first update.

        Given `offsets`, a uniform number for each token, also consult the guide.
        """
        credit = self.objective.credit
        watch = None if offsets is None else (credit.guide.watched(), offsets)
        found = self.target.reference.survey(*batch.sequences, sketch=True, watch=watch)
        decoded = on_policy and self.policy.exact and batch.log_q is not None
        log_pi = batch.log_q if decoded else self.policy.score(*batch.sequences)
        batch = replace(batch, log_a=found["log_probs"], states=found["states"], log_pi=log_pi)
        if watch is None:
            return batch
        return credit.guide.consult(batch, credit.inputs(batch), found["options"], found["chances"])

    def weigh(self, make: Callable[[], Rollout], step: int, steps: int) -> tuple[Rollout, Rollout, dict[str, float]]:
        """All processes' samples, this process's with their advantages, and figures to log."""
        world, made = self.policy.world, []

        def work() -> Rollout:
            made.append(make())
            # These are large, and serve only this process's own update.
            return replace(made[0], options=None, pulls=None, slopes=None)  # type: ignore[arg-type]

        parts = world.run_models(work)
        batch, figures = Rollout.join(parts), {}
        if self.sampler.draws_from(self.policy):
            if batch.log_q is not None:
                figures["sampling_gap"] = float((total(batch.log_q) - total(batch.log_pi)).abs().mean())
            batch = replace(batch, log_q=batch.log_pi)
        elif self.sampler.lm is self.policy and self.sampler.rewrite is None:
            figures["sampling_gap"] = float((total(batch.log_q) - total(batch.log_pi)).abs().mean())
        else:
            self._compare_proposal(batch)
        batch, pull, logged = self.objective(batch, step, steps)
        start = sum(map(len, parts[: world.rank]))
        advantages = batch.advantages[start : start + len(made[0]), : made[0].ids.shape[1]]
        pulls = made[0].pulls if made[0].pulls is None else made[0].pulls * pull
        mine = replace(made[0], advantages=advantages, pulls=pulls)
        return batch, mine, {**self._describe(batch), **figures, **logged}

    def _compare_proposal(self, batch: Rollout) -> None:
        """KL(p‖q) − KL(p‖π) = E_p[log π − log q], which needs no Z."""
        weights = normalised(self.target.log_weights(batch), batch.group)
        if weights.any():
            lead = float(weights @ (total(batch.log_pi) - total(batch.log_q)) / weights.sum())
            self.lead = blend(self.lead, lead, 0.5)
            if self.lead > 1e-3:
                self.handed_over, self.lead = True, None
                if self.lagged:
                    with self.policy.world.whole():
                        self._copy = self.policy.frozen()

    @property
    def lagged_weights(self) -> list[torch.Tensor] | None:
        return self._copy and self._copy.weights.tensors  # type: ignore[return-value,union-attr]

    @lagged_weights.setter
    def lagged_weights(self, tensors: list[torch.Tensor] | None) -> None:
        self._copy = None
        if tensors is not None:
            with self.policy.world.whole():
                snapshot = Snapshot(self.policy.network.model)
            snapshot.load(tensors)
            self._copy = self.policy.variant(weights=snapshot)

    def _describe(self, batch: Rollout) -> dict[str, float]:
        """Estimates for the policy. Under another proposal, its samples are first resampled by π/q."""
        target, log_pi, log_q = self.target, total(batch.log_pi), total(batch.log_q)
        own = batch
        if not torch.equal(log_pi, log_q):
            edges = (log_pi - log_q).softmax(0).cumsum(0)
            own = batch[torch.searchsorted(edges, (torch.arange(len(batch)) + 0.5) / len(batch))]
        few_groups = len(target.report.groups) <= 16
        statistics = sample_statistics(target, own, few_groups)
        figures = {str(quantity): float(values.mean()) for quantity, (values, _) in statistics.items()}
        figures["entropy"] = -float(total(own.log_pi).mean())
        figures["eos_tokens"] = (
            float((own.ids == self.policy.tokenizer.eos_token_id)[own.mask].sum())
            if self.policy.tokenizer.eos_token_id is not None
            else 0.0
        )
        figures["kl_pi_a"] = float((total(own.log_pi) - total(own.log_a)).mean())
        log_weights = target.log_weights(batch)
        under_p = Weighted(log_weights, batch.group)
        figures["ess"] = float(under_p.ess.sum())
        if under_p.ess.any() and len(batch) > len(under_p.ess):
            figures["kl_p_pi"] = under_p.kl(log_weights + log_q - log_pi).value
            figures["tvd"] = under_p.tvd((log_pi - log_q).exp()).value
            figures["log_z"] = under_p.log_z().value
        return {**figures, **goals(target), "trusted": float(under_p.trusted)}
