"""Keep a run's work: checkpoints by elapsed time, and a clean stop on Ctrl-C or SIGTERM."""

import copy
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..lm.world import World

SAVE_SECONDS = 15 * 60
# Schedulers commonly kill a job 30 seconds after SIGTERM, so a longer step is given up.
GRACE_SECONDS = 10.0


class Stopped(BaseException):
    """A signal asked for the run to end. It is no `Exception`, so that no scorer's handler takes it."""

    def __init__(self, shared: bool) -> None:
        self.shared = shared


class Rescue(TrainerCallback):
    """Follows one call of `train`, as its last callback. `on_first_step` runs once the run has shown that it works."""

    def __init__(self, world: World, on_first_step: Callable[[], object]) -> None:
        self.world = world
        self.on_first_step: Callable[[], object] | None = on_first_step
        self.began = self.saving = False
        self.signal: int | None = None
        self.saved_step: int | None = None
        # The step whose checkpoint only the clock asked for.
        self.timed_step: int | None = None
        self._saved_at = time.monotonic()
        self._rates: tuple[int, list[dict], dict] | None = None
        self._timer: threading.Timer | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.began = True
        self._remember(state.global_step, kwargs["optimizer"], kwargs["lr_scheduler"])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.on_first_step is not None:
            self.on_first_step()
            self.on_first_step = None
        self._remember(state.global_step, kwargs["optimizer"], kwargs["lr_scheduler"])
        flags = self.world.gather(lambda: (self.signal, time.monotonic() - self._saved_at >= SAVE_SECONDS))
        if number := next((number for number, _ in flags if number), None):
            self.signal, self.saving = number, True
            raise Stopped(shared=True)
        if flags[0][1] and args.save_strategy != "no" and not control.should_save:
            control.should_save, self.timed_step = True, state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._saved_at, self.saved_step = time.monotonic(), state.global_step

    def _remember(self, step: int, optimizer: Optimizer, scheduler: LRScheduler) -> None:
        rates = [{key: group[key] for key in ("lr", "initial_lr") if key in group} for group in optimizer.param_groups]
        self._rates = step, rates, copy.deepcopy(scheduler.state_dict() if scheduler else {})

    def rewind(self, step: int, optimizer: Optimizer, scheduler: LRScheduler) -> None:
        """Undo what a step that did not finish left in the optimizer: gradients, and a rate scaled for that step."""
        optimizer.zero_grad()
        if self._rates is not None and self._rates[0] == step:
            for group, rates in zip(optimizer.param_groups, self._rates[1], strict=True):
                group.update(rates)
            if scheduler:
                scheduler.load_state_dict(self._rates[2])

    @contextmanager
    def holding_signals(self) -> Iterator[None]:
        """A signal waits for the end of the step and its checkpoint, and then has the effect that it would have had."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.getsignal(number) for number in numbers}
        held: dict[int, Any] = {n: handler for n, handler in earlier.items() if handler not in (None, signal.SIG_IGN)}
        try:
            for number in held:
                signal.signal(number, self._receive)
            yield
        except Stopped:
            pass
        finally:
            self.saving = True
            if self._timer is not None:
                self._timer.cancel()
            for number, handler in held.items():
                signal.signal(number, handler)
        if self.signal is not None:
            if callable(handler := held.get(self.signal)):
                handler(self.signal, None)
            raise SystemExit(128 + self.signal)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        first, self.signal = self.signal is None, number
        if self.saving:
            if number == signal.SIGINT and not first:
                raise KeyboardInterrupt
        elif not self.began or (not first and (number == signal.SIGINT or self.world.size == 1)):
            self.saving = True
            raise Stopped(shared=False)
        elif first:
            print("\nSaving a checkpoint after this step. Press Ctrl-C to give the step up.", file=sys.stderr)
            if number == signal.SIGTERM and self.world.size == 1 and hasattr(signal, "pthread_kill"):
                self._timer = threading.Timer(GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
                self._timer.daemon = True
                self._timer.start()
