"""The controls around each update: the learning rate, the watch for divergence, and the refit of a rough λ."""

import math
import warnings
from typing import Any

from ..learning.controllers.stopping import Stopping
from ..learning.statistics import measure
from ..learning.weights import TrainedWeights, drop_momentum
from ..state import Stateful
from .config import GDCConfig
from .engine import Engine
from .refit import Refit
from .rollout import Rollout
from .step_size import StepSize, scale_rate
from .watch import Watch, all_finite

_INFORMATIVE, _LEAST, _LANDING = 8, 0.5, 0.35
_SHORTEST, _LONGEST, _GUIDED = 0.02, 0.15, 3.0


class Supervisor(Stateful):
    saved = ("engine", "step_size", "watch", "refit", "stopping")

    def __init__(self, engine: Engine, args: GDCConfig, find_rate: bool, can_restore: bool) -> None:
        self.engine, self.args, self.find_rate, self.can_restore = engine, args, find_rate, can_restore
        self.weights = TrainedWeights(engine.policy.network.model, can_restore)
        self.step_size = StepSize(engine.policy, self.weights, args.step_kl or _LONGEST, args.learning_rate or 0.0)
        self.watch, self.refit = Watch(), Refit(engine.target)
        converged = -math.inf if engine.objective.reverse else 0.0025
        self.stopping = Stopping(args.stop_tolerance, args.constraint_rate or 0.0, converged)
        self.should_stop, self._damping = False, 1.0

    def carry_rate(self, optimizer: Any, scheduler: Any) -> None:
        """A second call of `train` gets a new schedule from `Trainer`, which goes on from the rate found so far."""
        if self.find_rate and self.args.learning_rate:
            scale_rate(optimizer, scheduler, self.step_size.rate / self.args.learning_rate)

    def calibrate(self) -> None:
        """Once the target is fitted. The noise of long steps would drown a short journey."""
        if self.args.step_kl is None and not self.engine.objective.reverse:
            self.step_size.goal = min(max(self.engine.target.report.kl / 40, _SHORTEST), _LONGEST)

    def admit(self, batch: Rollout, step: int, steps: int, optimizer: Any, scheduler: Any) -> bool:
        """Whether to learn from this batch. If the policy that drew it has diverged, it is rolled back instead."""
        args, engine = self.args, self.engine
        stats = measure(batch, batch.log_pi, engine.target)
        keep = args.max_recoveries is not None and self.can_restore
        problem = self.watch.observe(
            stats, step, self._parameters if keep else [], 8 * engine.objective.sharpening.level
        )
        if problem and args.max_recoveries is not None:
            self._recover(f"At step {step} the policy was diverging: {problem}.", optimizer, scheduler)
            return False
        cooling = self.stopping.rate_factor
        self.stopping.update(stats, stats.distance if engine.objective.reverse else engine.objective.loss)
        self.should_stop = self.stopping.stop
        if self.refit.observe(batch, step, steps, self.should_stop):
            self.watch.best, self.watch.distance = math.inf, None
        self._damping = 1.0
        if self.find_rate:
            # Adam takes a full step even on one lucky sample, and the policy then learns that sample by heart.
            self._damping = min(max(engine.objective.informative / min(_INFORMATIVE, len(batch) / 4), _LEAST), 1.0)
            # The guide's pulls have no such noise, so its steps can be longer.
            guided = engine.objective.led
            self._damping += guided * (1 - self._damping)
            if engine.objective.match_moments and engine.target.steered:
                # Under a linear decay alone, the last few batches' noise would decide where the moments end.
                self._damping *= min((1 - step / steps) / _LANDING, 1.0)
        self._damping *= cooling
        scale_rate(optimizer, scheduler, self._damping)
        if self.find_rate:
            stretch = 1 + _GUIDED * engine.objective.led * (args.step_kl is None)
            self.step_size.before(batch, step, optimizer.param_groups[0]["lr"], stretch)
        return True

    def after_update(self, optimizer: Any, scheduler: Any) -> dict[str, float]:
        scale_rate(optimizer, scheduler, 1 / self._damping)
        self._damping = 1.0
        if self.watch.good and not all(self.engine.policy.world.gather(lambda: all_finite(self._parameters))):
            optimizer.state.clear()
            self._recover("The policy was diverging: an update made its weights non-finite.", optimizer, scheduler)
        factor, moved = self.step_size.after() or (1.0, None)
        scale_rate(optimizer, scheduler, factor)
        return {} if moved is None else {"step_kl": moved}

    @property
    def _parameters(self) -> list[Any]:
        return [parameter for parameter in self.engine.policy.network.model.parameters() if parameter.requires_grad]

    def _recover(self, problem: str, optimizer: Any, scheduler: Any) -> None:
        if not self.can_restore:
            raise RuntimeError(f"{problem} Resume from an earlier checkpoint with a lower learning_rate or step_kl.")
        self.watch.restore(self._parameters)
        self.should_stop = self.watch.recoveries > (self.args.max_recoveries or 0)
        drop_momentum(optimizer)
        self.stopping.reset()
        scale_rate(optimizer, scheduler, 1 / 2)
        self.step_size.rate /= 2
        self.step_size.goal /= 4
        objective = self.engine.objective
        objective.token_credit &= self.watch.recoveries < 2
        objective.power = None
        objective.correction.integrals, objective.correction.errors, objective.normaliser.memory = {}, {}, {}
        action = "Training stops there" if self.should_stop else "Training goes on at half the rate"
        warnings.warn(f"{problem} It is back at its last good weights. {action}.", stacklevel=2)
