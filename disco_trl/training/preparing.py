"""What the trainer does before it steps: fit λ, study the fit's samples, and warm-start."""

from collections.abc import Callable

from ..critics.lexicon import CALLS
from ..ebm.drawing import draw
from ..ebm.fit import FitReport
from ..ebm.fitting import FIT_SAMPLES, Fitter
from ..ebm.population import Population
from ..ebm.proposal import Sampler
from ..ebm.records import Drawn
from ..ebm.steered import grammars, ready
from ..learning.assembly import check_divergence
from ..learning.update import Updater
from ..learning.warm_start import WarmStart, starts_slowly
from ..lm.prompts import Prompt
from ..maths.divergences import Divergence
from .data import Prompts, Schedule
from .existing import Existing
from .persistence import PersistentTrainer
from .vllm import EngineSampler

# With goals by row: the rows that are fitted before training, and the fewest samples for any other.
_FIRST_ROWS, _ROW_SAMPLES = 8, 32


class PreparingTrainer(PersistentTrainer):
    """`DistributionalTrainer` makes the parts that are named here."""

    divergence: Divergence
    schedule: Schedule
    updater: Updater
    fit_samples_drawn: int
    _scored: int
    _pool: Drawn | None
    _existing: Existing | None
    _fit_sampler: Sampler
    _vllm: EngineSampler | None
    _engine_has_base: bool
    _listed: bool
    _steered: bool
    _resumed: bool

    def fit(self) -> FitReport:
        """Fit λ now, which `train`, `evaluate` and `sample` otherwise do when they first need it."""
        self._fit(self.train_dataset)
        return self.target.report

    def _fit_new(self, prompts: list[Prompt]) -> None:
        """Fit what a step's prompts still need."""
        target = self.target
        if target.by_row:
            if not self._listed:
                self._fit_rows(prompts)
        elif (target.steered or self.args.moment_columns) and not all(map(target.is_fitted, set(prompts))):
            self._fit(list(dict.fromkeys(prompts)))  # A stream has reached a new group.

    def _fit(self, prompts: Prompts | Population | None, adapt: Callable[[Drawn], Sampler] | None = None) -> None:
        """Fit the groups that have no λ yet. A rough λ is enough for those that training will refit."""
        args, target = self.args, self.target
        if target.by_row:  # Every row's goals are read now, and a few are fitted, to refuse what is out of reach.
            population = Population.of(target, prompts, args.seed)
            prompts = population if len(population.groups) <= _FIRST_ROWS else population.head(_FIRST_ROWS)
        if not target.report.groups or target.grouped:
            fitter = Fitter(target, args.fit_samples or FIT_SAMPLES, args.max_fit_samples, args.seed)
            served = self._engine_has_base and not self.state.global_step  # Until training moves it.
            pool = fitter.fit(prompts, self._policy_sampler() if served else self._fit_sampler, adapt)
            self._pool, self.fit_samples_drawn = self._pool or pool, self.fit_samples_drawn + fitter.drawn
            check_divergence(self.divergence, target)

    def _token_calls(self) -> int:
        args = self.args
        default = CALLS if args.max_steps < 0 else min(CALLS, args.max_steps * self.schedule.samples // 4)
        return default if args.token_calls is None else args.token_calls

    def _fit_rows(self, prompts: list[Prompt]) -> None:
        """Fit a step's new rows. The fewer rows there are, the more often each is met, and the more it gets."""
        args, rows = self.args, len({prompt.key for prompt in prompts if not self.target.is_fitted(prompt)})
        if rows:
            each = max(16 * (args.fit_samples or FIT_SAMPLES) // (self.schedule.prompts.size or 10**6), _ROW_SAMPLES)
            fitter = Fitter(self.target, each * rows, None, args.seed + self.state.global_step + 1)
            fitter.fit_in_passing(prompts, self._fit_sampler)
            self.fit_samples_drawn += fitter.drawn

    def _policy_sampler(self) -> Sampler:
        """The engine with the latest weights, or else our own decoder."""
        sampler = self._vllm or Sampler(self.policy)
        sampler.refresh()
        return sampler

    def _begin(self) -> None:
        """Fit and warm-start. This runs once Accelerate has prepared the model and the optimizer."""
        args, target, learner = self.args, self.target, self.learner
        self.restore_settings()
        self.updater.model = self.model_wrapped
        target.scorer_extras["trainer_state"] = self.state
        if self._resumed:
            return
        needs_z = self.divergence != "reverse_kl"
        warm_start = WarmStart(
            self.policy, target, learner.critic, self.updater, learner.weights, self.optimizer, args.max_grad_norm
        )

        def adapt(pool: Drawn) -> Sampler:
            warm_start(pool)
            return self._policy_sampler()

        if needs_z or target.declaration.has_goals:
            self._fit(self.train_dataset, adapt if args.warm_start and not self._steered else None)
        pool, self._pool = self._pool, None
        if needs_z:
            learner.rate.calibrate(target.report.kl)
        if self._steered and needs_z and args.warm_start:
            self._follow_proposal(warm_start)
        if pool is not None and not grammars(target):  # A masked pool shows none of the ways to fail.
            learner.study(pool)
            if needs_z and args.warm_start and not self._steered and starts_slowly(target, self.schedule.samples):
                warm_start(pool)
        if self._existing:
            warm_start.teach(*self._existing.weighted())
            self._scored, self._existing = self._scored + self._existing.calls, None

    def _follow_proposal(self, warm_start: WarmStart) -> None:
        target, seed = self.target, self.args.seed
        prompts = Population.of(target, self.train_dataset, seed)
        sampler, count = ready(self._fit_sampler, target, prompts, seed), warm_start.samples // 16

        def pool(step: int) -> Drawn:
            return draw(target, prompts.cycle(count, step * count)[:count] * 16, sampler, seed, "follow", step)

        self.fit_samples_drawn += warm_start.follow(pool)
