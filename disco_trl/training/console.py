"""Print a short line of each log. Trackers, callbacks and `log_history` still get all of it."""

import re
from collections.abc import Mapping

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from ..ebm.declaration import describe
from ..ebm.target import Target

_MOST_MOMENTS = 8
# Each of our logs holds one of these.
_OURS = ("kl_pi_a", "kl_p_pi")
_AFTER_MOMENTS = ("constraint_rate", "reward", "kl_p_pi", "kl_pi_a", "length", "learning_rate", "epoch")


def short(logs: Mapping[str, float], target: Target) -> dict[str, float | str]:
    """The loss, the moments beside their goals, and a few other figures. Other kinds of log are left whole."""
    prefix = next((name.removesuffix(end) for name in logs for end in _OURS if name.endswith(end)), None)
    if prefix is None:
        return dict(logs)
    line: dict[str, float | str] = {"loss": logs["loss"]} if "loss" in logs else {}
    distances = (f"{prefix}share_distance/{name}" for name in target.declaration.features)
    line |= {key: logs[key] for key in distances if key in logs}
    for name, goal in list(target.declaration.moments.items())[:_MOST_MOMENTS]:
        if (key := f"{prefix}moment/{name}") in logs:
            groups = [logs[own] for group in target.report.groups if (own := f"{key}/{group}") in logs]
            value = f"{min(groups):.3g} to {max(groups):.3g} by group" if len(groups) > 1 else f"{logs[key]:.3g}"
            line[key] = f"{value} (goal {describe(*goal)})"
    if prefix:  # An evaluation.
        line |= {key: value for key, value in logs.items() if re.fullmatch(r".*pass@\d+", key)}
    line |= {key: value for key, value in logs.items() if re.fullmatch(f"{prefix}rewards/.*/mean", key)}
    return line | {key: logs[key] for name in _AFTER_MOMENTS for key in (prefix + name, name) if key in logs}


class _Short:
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict, **others: object
    ) -> None:
        super().on_log(args, state, control, logs=short(logs, self.target), **others)  # type: ignore[misc]


class ShortPrinter(_Short, PrinterCallback):
    pass


class ShortProgress(_Short, ProgressCallback):
    pass


def shorten_console(trainer: Trainer, target: Target) -> None:
    """The replacements are subclasses, so `remove_callback(PrinterCallback)` still finds them."""
    kinds = {PrinterCallback: ShortPrinter, ProgressCallback: ShortProgress}
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [kinds[type(each)](target) if type(each) in kinds else each for each in callbacks]
