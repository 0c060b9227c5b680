"""What several commands need."""

import json
from pathlib import Path
from typing import TextIO

from ..ebm import saving
from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Record
from ..scorers.calling import printable
from . import declared
from .options import Options

_SAMPLING = ("temperature", "max_completion_length", "eos_token_id", "max_prompt_length", "chat_template_kwargs")
_GOALS = ("moments", "moment_columns", "constraints", "moments_by")
DECLARED = ("features", *_GOALS, "reward_weights", "beta", "skip_none_rewards", *_SAMPLING)


def is_trained(options: Options) -> bool:
    return Path(options.config.output_dir, saving.FILE_NAME).is_file()


def declared_target(options: Options, rewards: list) -> Target:
    """The declared target, with the run's λ if there is a run."""
    config = options.config
    target = Target(declared.model(options), reward_funcs=rewards, **{name: getattr(config, name) for name in DECLARED})
    if is_trained(options):
        saving.restore_same(target, config.output_dir)
    return target


def emit(options: Options, results: Record, stream: TextIO | None = None) -> None:
    if options.config.process_index:
        return
    if options.job.json:
        text = json.dumps(json.loads(json.dumps(results), parse_constant=lambda _: None))
    else:
        parts = (
            f"{value}\n"
            if isinstance(value, Table)
            else f"{name}: {f'{value:.4g}' if isinstance(value, float) else value}"
            for name, value in results.items()
        )
        text = printable("\n".join(parts))
    print(text, file=stream or options.results, flush=True)
