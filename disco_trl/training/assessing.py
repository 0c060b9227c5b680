"""The trainer's evaluation and sampling, with the fits that they need first."""

import warnings
from collections.abc import Callable

from ..ebm.drawing import draw
from ..ebm.population import Population
from ..ebm.proposal import Sampler
from ..ebm.records import Drawn
from ..ebm.target import Target
from ..kinds import Prompts
from ..lm.prompts import as_rows
from ..measuring.census import Census
from ..measuring.evaluation import Evaluation
from ..sampling.base import TargetSampler
from ..sampling.choosing import choose
from .config import GDCConfig


class Assessor:
    """`fit` is the trainer's: it fits those groups of some prompts that have no λ yet.

    `policy` gives what draws from the policy as it is now.
    """

    def __init__(
        self,
        target: Target,
        policy: Callable[[], Sampler],
        args: GDCConfig,
        train_dataset: Prompts,
        fit: Callable[[Prompts | Population], None],
    ) -> None:
        self.target, self.policy, self.args, self.train_dataset, self.fit = target, policy, args, train_dataset, fit
        # The last evaluation's dataset, and the base model's samples of it.
        self._base: tuple[Prompts, Census] | None = None

    def evaluate(self, dataset: Prompts, step: int) -> Evaluation:
        """A `dataset` of None means the training prompts."""
        args, target = self.args, self.target
        dataset = self.train_dataset if dataset is None else dataset
        if self._base is None or self._base[0] is not dataset or self._base[1].size != args.eval_samples:
            population = self._covered(dataset)
            if target.by_row and dataset is self.train_dataset:  # Each row is a goal, and needs samples of its own.
                population = population.head(max(args.eval_samples // 16, 32))
            self._base = dataset, self._census(population, Sampler(target.reference), args.seed, "base")
        base = self._base[1]
        own = self._census(base.population, self.policy(), args.seed + step, "policy")
        evaluation = Evaluation.against(target, own, base)
        if not evaluation.figures["trusted"]:
            # Among many prompts, more samples go to more prompts, and each still has the same few.
            remedy = "Raise eval_samples" + ", and evaluate on fewer prompts" * own.panel.sampled
            warnings.warn(
                "KL(p‖π), TVD and log Z may be too biased to trust, since the samples may have missed what the target "
                f"favours most. The moments and KL(π‖a) are sound. {remedy}.",
                stacklevel=3,
            )
        return evaluation

    def sampler(self, n: int, prompts: Prompts, method: str) -> TargetSampler:
        """For these prompts, with the policy as proposal."""
        if self.target.declaration.has_goals:
            rows = as_rows(prompts)
            self._covered(self.train_dataset if iter(rows) is rows else prompts)  # A generator serves only once.
        return choose(self.target, self.policy(), n, prompts, method, self.args.max_fit_samples, self.args.seed)

    def examples(self, dataset: Prompts, count: int, step: int) -> Drawn:
        """The policy's completions of a few prompts."""
        prompts = Population.of(self.target, dataset).cycle(count)[:count]
        return draw(self.target, prompts, self.policy(), self.args.seed, "shown", step)

    def _census(self, population: Population, model: Sampler, *seed: object) -> Census:
        return Census.take(population, model, self.args.eval_samples, *seed, attempts=self.args.max_pass_k)

    def _covered(self, prompts: Prompts) -> Population:
        population = Population.of(self.target, prompts, self.args.seed)
        if self.target.declaration.has_goals and not self.target.by_row:
            if not self.target.populations:
                self.fit(self.train_dataset)
                self.target.cover(self.train_dataset)  # A resumed run has λ, but not yet the prompts to refine it on.
            self.fit(population)
        return population
