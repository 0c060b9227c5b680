"""`disco-trl sample`."""

import sys
from pathlib import Path

from ..ebm.tables import Table
from ..sampling.qrs import QRS
from . import declared
from .files import check_output, json_line, write_rows
from .options import Options
from .shared import declared_target, emit, is_trained


def sample(options: Options) -> int:
    job, rewards, prompts = options.job, declared.resolve(options), declared.prompts(options, evaluation=True)
    file = None if job.output_file is None else Path(job.output_file)
    if file:
        check_output(file)
    proposal = declared.model(options, options.config.output_dir) if is_trained(options) else None
    sampler, rows = QRS(declared_target(options, rewards, prompts), proposal), []
    try:
        for found in sampler.stream(
            job.num_completions, prompts, job.acceptance_rate, job.max_tvd, seed=options.config.seed
        ):
            features = {f"feature/{name}": value for name, value in found.features.items()}
            rows.append((found.index, {"prompt": found.prompt, "completion": found.completion, **features}))
            if not file:
                options.results.write(json_line(rows.pop()[1]))
    finally:
        if file and rows:  # What an interrupted run has accepted is still good.
            write_rows(file, [row for _, row in sorted(rows, key=lambda pair: pair[0])])
    summary = {name: value for name, value in sampler.diagnostics.items() if not isinstance(value, Table)}
    emit(options, summary, options.results if file else sys.stderr)
    return 0
