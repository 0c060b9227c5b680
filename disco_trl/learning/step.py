"""The training step, which every front calls."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import Tensor
from torch.optim import Optimizer

from ..critics.base import Critic, Rollout, Tilted
from ..ebm.records import Drawn, total
from ..ebm.target import Target
from ..lm.prompts import Prompt
from ..lm.world import World
from ..state import Stateful, keys
from .collector import Collector
from .controllers.brake import Brake
from .controllers.guard import Guard
from .controllers.handover import Handover
from .controllers.moments import MomentCorrection
from .controllers.rate import LearningRate, Pace
from .controllers.refit import Refit
from .controllers.sharpening import Sharpening
from .controllers.stopping import Stopping
from .estimators import Estimator
from .figures import describe
from .probe import StepProbe
from .records import Clock, Estimate, Samples, Signals, Update
from .solved import Solved
from .statistics import Statistics, measure, reward_spread
from .warm_start import starts_slowly
from .weights import TrainedWeights, drop_momentum

type Log = Callable[[Mapping[str, float]], None]


@dataclass(eq=False)
class Learner(Stateful):
    """All that carries over between steps, as parts that `assemble` makes. Only this class connects them."""

    target: Target
    world: World
    weights: TrainedWeights
    collector: Collector
    critic: Critic
    estimator: Estimator
    probe: StepProbe
    guard: Guard
    handover: Handover
    moments: MomentCorrection
    sharpening: Sharpening
    rate: LearningRate
    brake: Brake
    stopping: Stopping
    refit: Refit
    solved: Solved

    def __post_init__(self) -> None:
        controllers = keys("guard", "handover", "moments", "sharpening", "rate", "brake", "stopping", "refit")
        self.saved = keys("collector", "estimator", "probe", "solved") | controllers | {self.critic.name: "critic"}

    @contextmanager
    def step(self, samples: Samples, clock: Clock, optimizer: Optimizer, log: Log) -> Iterator[Update | None]:
        """Yields the update, for the front to take its optimizer steps on, or None if the policy was rolled back.

        The parts learn only afterwards. So no sample is judged by a critic that has seen it, and a step that fails can
        be taken again.
        """
        batch, critic = samples.batch, self.critic
        stats = measure(batch, self.target)
        tilted = Tilted(self.target, self._correction)
        values = critic.values(batch, batch.states)
        signals = Signals(batch, tilted.score(batch), values, samples.twist, critic.trust, self.sharpening.level)
        estimate = self.estimator.estimate(signals, stats)
        pace = self.rate.pace(optimizer, clock.step, self._rate_factors(estimate, stats, clock), estimate.twist_share)
        log(self._figures(samples, signals, stats, estimate, pace))

        if problem := self.guard.update(stats, clock.step, self.sharpening.level):
            self._roll_back(f"At step {clock.step} the policy was diverging: {problem}.", optimizer)
            yield None
            return
        if not self.collector.follows_policy and self.handover.update(stats.lead):
            self.collector.hand_over()
        if not stats.pass_rate and not estimate.twist_share:
            warnings.warn("No sample in a batch met the constraints, so that step learns nothing.", stacklevel=3)

        mark = self.probe.mark(batch) if pace.measured else None
        with self.rate.applied(optimizer, pace):
            yield self.estimator.weighted(samples, estimate)
        if self.guard.good and not all(self.world.gather(self.weights.are_finite)):
            optimizer.state.clear()
            self._roll_back("The policy was diverging: an update made its weights non-finite.", optimizer)
            return
        if mark and self.rate.update(move := self.probe.limit(mark, pace)):
            log({"step_kl": move.kept})

        self.estimator.update(signals, estimate)
        if self.estimator.needs_critic(batch):
            critic.update(batch, tilted, clock.remaining)
        self.brake.update(total(batch.log_pi) - total(batch.log_a), signals.ratio, estimate.weights)
        self.moments.update(stats, clock)
        solvable = replace(stats, pass_rate=self.solved.pass_rate(batch)) if stats.constrained else stats
        self.solved.update(batch)
        log(self.solved.figures() | ({"constraint_rate_solvable": solvable.pass_rate} if stats.constrained else {}))
        self.sharpening.update(solvable.pass_rate, clock)
        self.stopping.update(solvable, estimate.loss)
        if self.refit.update(batch, clock, self.stopping.stop):
            self.guard.rebase()

    def draw(self, prompts: list[Prompt], *seed: object) -> Samples:
        """The samples for `step`, for a front that does not bring its own."""
        twist_share = self.estimator.twist_share(self.critic.trust, self.sharpening.level)
        return self.collector.draw(prompts, twist_share > 0, *seed)

    @property
    def centring(self) -> float:
        """For `Updater.backward`."""
        return 0.0

    @property
    def should_stop(self) -> bool:
        return self.stopping.stop or self.guard.stop

    def restart(self, peak_rate: float) -> None:
        """Begin a run, perhaps after another, on a new schedule with this peak."""
        self.rate.reset(peak_rate)
        self.stopping.reset()
        self.guard.stop = False

    def study(self, pool: Drawn) -> None:
        """Learn from the pool that fitted λ, so that the critic can serve from the first step."""
        self.moments.observe_rewards(reward_spread(pool, self.target))
        self.critic.study(Rollout.of_pool(pool), Tilted(self.target))

    def _correction(self, groups: list[str]) -> Tensor:
        return self.moments.nu(groups, len(self.target.steered))

    def _rate_factors(self, estimate: Estimate, stats: Statistics, clock: Clock) -> dict[str, float]:
        landing = self.moments.enabled and bool(self.target.steered)
        automatic = self.rate.automatic_factors(estimate, stats.samples, clock.remaining if landing else 1.0)
        if self.brake.enabled:
            automatic["brake"] = self._braking(estimate, stats, clock)
        return automatic | ({} if self.stopping.tolerance is None else {"cooling": self.stopping.rate_factor})

    def _braking(self, estimate: Estimate, stats: Statistics, clock: Clock) -> float:
        """Steps that the twist leads have little noise. Moments must land, and a rare target gains nothing for long."""
        brake, target = self.brake, self.target
        if target.declaration.has_goals or starts_slowly(target, stats.samples):
            return brake.rate_factor
        unguided = brake.affordable(clock.steps, self.rate.goal)
        return max(brake.rate_factor * (unguided + estimate.twist_share * (1 - unguided)), brake.floor)

    def _roll_back(self, problem: str, optimizer: Optimizer) -> None:
        if not self.weights.restorable:
            raise RuntimeError(f"{problem} Resume from an earlier checkpoint with a lower learning_rate or step_kl.")
        self.guard.roll_back()
        drop_momentum(optimizer)
        self.rate.back_off()
        for part in (self.estimator, self.handover, self.moments, self.brake, self.stopping):
            part.reset()
        if self.guard.recoveries > 1:  # A lower rate did not help, so the critic is the suspect.
            self.estimator.token_credit = False
        action = "Training stops there" if self.guard.stop else "Training goes on at half the rate"
        warnings.warn(f"{problem} It is back at its last good weights. {action}.", stacklevel=2)

    def _figures(
        self, samples: Samples, signals: Signals, stats: Statistics, estimate: Estimate, pace: Pace
    ) -> dict[str, float]:
        figures = describe(samples.batch, stats, self.target) | {"loss": estimate.loss, "learning_rate": pace.rate}
        figures |= {f"learning_rate/{name}": factor for name, factor in pace.factors.items()}
        figures |= self.estimator.figures(signals, estimate)
        if not math.isnan(samples.sampling_gap):
            figures["sampling_gap"] = samples.sampling_gap
        if self.moments.enabled:
            nu = self._correction(stats.moments.groups).mean(0).tolist()
            figures |= {f"correction/{name}": value for name, value in zip(self.target.steered, nu, strict=True)}
        if self.sharpening.goal:
            figures["sharpening"] = self.sharpening.level
        return figures
