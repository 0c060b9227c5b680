"""The trainer's evaluation and sampling, with the fits that they need first."""

import warnings
from collections.abc import Callable
from typing import Any

from ..ebm.drawing import draw, draw_many
from ..ebm.proposal import Sampler
from ..ebm.records import Drawn
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..measuring.evaluation import PER_PROMPT, Evaluation, evaluate, spread_over
from ..sampling.qrs import QRS
from .config import GDCConfig


class Assessor:
    """`fit` is the trainer's: it fits those groups of some prompts that have no λ yet."""

    def __init__(
        self, target: Target, policy: LanguageModel, args: GDCConfig, train_dataset: Any, fit: Callable[[Any], None]
    ) -> None:
        self.target, self.policy, self.args, self.train_dataset, self.fit = target, policy, args, train_dataset, fit
        self._base_samples: tuple[list[str], Drawn] | None = None

    def evaluate(self, dataset: Any, step: int) -> Evaluation:
        """A `dataset` of None means the training prompts."""
        args, target = self.args, self.target
        distinct = args.eval_samples // PER_PROMPT if dataset is None else 10**9
        source = self.train_dataset if dataset is None else dataset
        prompts, sampled = spread_over(target, source, args.eval_samples, distinct)
        self._cover(prompts)
        keys = [prompt.key for prompt in prompts]
        if self._base_samples is None or self._base_samples[0] != keys:
            base = draw_many(target, prompts, Sampler(target.reference), args.seed, "base", measuring=True)
            self._base_samples = keys, base
        evaluation = evaluate(target, self.policy, self._base_samples[1], sampled, args.seed + step)
        if not evaluation.figures["trusted"]:
            warnings.warn(
                f"With {evaluation.figures['ess_per_prompt']:.1f} effective samples per prompt, KL(p‖π), TVD and "
                "log Z are too biased to trust. The moments and KL(π‖a) are sound. Raise eval_samples.",
                stacklevel=3,
            )
        return evaluation

    def sampler(self, prompts: Any) -> QRS:
        """For these prompts, with the policy as proposal."""
        self._cover(prompts)
        return QRS(self.target, Sampler(self.policy))

    def examples(self, dataset: Any, count: int, step: int) -> Drawn:
        """The policy's completions of a few prompts."""
        prompts, _ = spread_over(self.target, dataset, count, count)
        return draw(self.target, prompts[:count], Sampler(self.policy), self.args.seed, "shown", step)

    def _cover(self, prompts: Any) -> None:
        if self.target.declaration.moments:
            self.fit(prompts if self.target.report.groups else self.train_dataset)
            self.fit(prompts)
