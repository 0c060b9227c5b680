"""From a scored batch to its advantages. Every process does this on all the samples, and reaches the same state."""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from ..ebm.records import total
from ..ebm.target import Target
from ..learning.statistics import jensen_shannon
from ..maths.divergences import Divergence, advantages, pseudo_reward
from ..maths.groups import index_of
from ..state import Stateful, blend
from .credit import Credit
from .normaliser import WINDOW, Normaliser
from .rollout import Rollout
from .steering import MomentCorrection, Sharpening

REVERSE_KL_REFUSAL = (
    "Reverse KL is infinite under a pointwise constraint ({names}): the policy always gives some probability to what "
    "the target forbids. Use divergence='js', or a small α such as 0.15, which is nearly as mode-seeking."
)


class Objective(Stateful):
    """An f-divergence to the target, with the feedback and the critic that help to minimise it."""

    saved = ("normaliser", "credit", "correction", "sharpening", "baseline", "power", "token_credit")

    def __init__(
        self,
        target: Target,
        divergence: Divergence,
        token_credit: bool = True,
        match_moments: bool = True,
        constraint_rate: float | None = None,
        seed: int = 0,
    ) -> None:
        self.target, self.h, self.reverse = target, pseudo_reward(divergence), divergence == "reverse_kl"
        self.token_credit, self.match_moments = token_credit, match_moments
        self.correction, self.sharpening = MomentCorrection(target), Sharpening(constraint_rate or 0.0)
        self.normaliser = Normaliser()
        self.credit = Credit(target, seed, self.correction.tilt, guided=token_credit and divergence == "js")
        self.baseline: float | None = None
        self.power: float | None = None
        # How many of the last batch's samples, in effect, showed the way toward p.
        self.informative = math.inf
        # For the last batch: the guide's share of its update, and its estimate of JS(p, π).
        self.led = self.loss = 0.0
        self.check()

    @property
    def guided(self) -> float:
        """The share of the next update that the guide will lead."""
        return self.credit.guide_share * (1 - self.sharpening.share) if self.token_credit else 0.0

    def check(self) -> None:
        if self.reverse and self.target.required:
            raise ValueError(REVERSE_KL_REFUSAL.format(names=", ".join(map(repr, self.target.required))))

    def __call__(self, batch: Rollout, step: int, steps: int) -> tuple[Rollout, float, dict[str, float]]:
        """The batch with per-token advantages of about unit size, the weight to give its pulls, and figures to log."""
        target = self.target
        index, groups = index_of(map(target.group_of, batch.prompts))
        tilt = self.correction.tilt(groups, index, target.values(batch, target.steered))
        score, nu = target.score(batch, tilted=False) + tilt, self.correction.nu(groups)
        ratio = (total(batch.log_pi) - total(batch.log_q)).exp()
        inputs = self.credit.inputs(batch)
        self.led = guided = 0.0 if batch.outlook is None else self.guided
        if not score.isfinite().any() and not guided:
            warnings.warn("No sample in a batch met the constraints, so that step learns nothing.", stacklevel=2)

        if self.reverse:
            tokens = self._reverse_kl(batch, inputs, score, ratio)
        else:
            tokens = self._divergence(batch, inputs, score, ratio, 1 - step / steps)
        tokens = torch.where(batch.mask, tokens, 0.0)
        if not tokens.isfinite().all():
            raise FloatingPointError("The divergence gave non-finite advantages. h must be finite at log w = -inf.")
        # A slowly moving scale, since dividing each batch by its own would favour those with no heavy sample.
        power = float(tokens[batch.mask].square().mean())
        self.power = blend(self.power, power, 0.1) if power else self.power

        figures = {"token_credit": self.credit.share} if self.token_credit and not self.reverse else {}
        if self.credit.guided:
            figures["guide"] = guided
        if self.match_moments and target.steered:
            self.correction.update(batch, ratio, step, steps)
            figures.update({f"correction/{n}": v for n, v in zip(target.steered, nu.mean(0).tolist(), strict=True)})
        if self.sharpening.goal:
            self.sharpening.update(float((ratio * score.isfinite()).sum() / ratio.sum()), step, steps)
            figures["sharpening"] = self.sharpening.level
        scale = math.sqrt(self.power or 1.0)
        return replace(batch, advantages=(tokens / scale).float()), guided / 2 / scale, figures

    def _divergence(self, batch: Rollout, inputs: Tensor, score: Tensor, ratio: Tensor, remaining: float) -> Tensor:
        group, keys = index_of(prompt.key for prompt in batch.prompts)
        log_target, values = total(batch.log_a) + score, self.credit.values(inputs)
        first = torch.zeros(len(keys), dtype=torch.long).scatter_(0, group, torch.arange(len(batch)))
        guess = values[first, 0] if self.credit.ready else torch.full((len(keys),), -math.inf)
        log_z = self.normaliser(keys, log_target - total(batch.log_q), group, guess)
        log_w = torch.where(score.isfinite(), log_target - total(batch.log_pi) - log_z[group], -math.inf)

        self.loss = jensen_shannon(log_w, ratio)
        sequence = advantages(self.h(log_w), ratio, group, self.baseline or 0.0)
        tokens = (
            self.credit.advantages(batch, values, score, self.h, sequence) if self.token_credit else sequence[:, None]
        )
        if batch.outlook is not None:
            tokens = tokens + self.credit.guide_share * (self.credit.guided_advantages(batch, score) - tokens)
        if self.sharpening.share:
            alpha = self.sharpening.alpha
            sharp = advantages(pseudo_reward(alpha)(log_w), ratio, group, 1 / alpha)
            tokens = tokens.lerp(sharp[:, None], self.sharpening.share)
        rewards = ratio * (self.h(log_w) - self.h(log_w.new_full((1,), -math.inf))).nan_to_num(posinf=1)
        self.informative = float(rewards.sum() ** 2 / rewards.square().sum()) if rewards.any() else 0.0
        self.baseline = blend(self.baseline, float((ratio * self.h(log_w)).mean()), 0.1)
        # A window full of the prompt's own samples has no use for a guess.
        if self.token_credit or group.bincount().min() < WINDOW:
            self.credit.learn(batch, inputs, values, score, remaining)
        return tokens

    def _reverse_kl(self, batch: Rollout, inputs: Tensor, score: Tensor, ratio: Tensor) -> Tensor:
        """Z only shifts h = log w, which the baseline absorbs."""
        log_w = total(batch.log_a) + score - total(batch.log_pi)
        running = float(log_w.mean()) if self.baseline is None else self.baseline
        self.baseline = blend(self.baseline, float(log_w.mean()), 0.1)
        sequence = advantages(log_w, ratio, batch.group, running)[:, None]
        if not self.token_credit:
            return sequence
        ready = self.credit.ready
        residuals = self.credit.reverse_kl_advantages(batch, inputs, score)
        if not ready:
            return sequence
        # What the critic missed of a prompt shows in the prompt's other samples.
        centred = advantages(residuals[:, 0], ratio, batch.group)
        return centred[:, None] + ratio[:, None] * (residuals - residuals[:, :1])
