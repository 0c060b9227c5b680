"""`disco-trl sample`."""

import sys
from functools import partial
from hashlib import blake2b
from pathlib import Path

from ..ebm import saving
from ..ebm.fit import FitReport
from ..ebm.fitting import FIT_SAMPLES, Fitter
from ..ebm.population import count_of
from ..ebm.proposal import Sampler
from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Prompts, Record
from ..lm.identity import check_identity, identify
from ..sampling.qrs import QRS
from ..sampling.samples import Sample
from . import declared
from .options import Options
from .output import SampleFile, json_line
from .shared import declared_target, emit, is_trained


def sample(options: Options) -> int:
    job, config, row_of = options.job, options.config, partial(_row, prompt_column=options.job.prompt_column)
    file = SampleFile(Path(job.output_file), row_of, job.overwrite, options.files()) if job.output_file else None
    rewards, prompts, trained = (
        declared.resolve(options),
        declared.prompts(options, evaluation=True),
        is_trained(options),
    )
    target = declared_target(options, rewards)
    digest = _digest(options, target, prompts)
    if file and file.header:
        if file.header["job"] != digest:
            raise ValueError(
                f"{file.name} holds part of another job's samples. Restore that job's settings and prompts to go on, "
                "choose another output_file, or pass --overwrite."
            )
        check_identity(target.reference, file.header["base_model"])
        target.report = FitReport.from_plain(file.header)
        print(f"Going on from the {len(file.earlier):,} rows in {file.name}.", file=sys.stderr)
    # The sampler refines a rough λ as far as this request needs, unless it is given a rate.
    first = config.fit_samples or (None if job.acceptance_rate else FIT_SAMPLES)
    fitter = Fitter(target, first, config.max_fit_samples, config.seed)
    if target.declaration.moments:
        for source in [declared.prompts(options), prompts] if trained and job.eval_dataset_name else [prompts]:
            fitter.fit(source, Sampler(target.reference))
    sampler = QRS(target, declared.model(options, config.output_dir) if trained else None, config.max_fit_samples)
    samples = sampler.stream(
        job.num_completions,
        prompts,
        job.acceptance_rate,
        job.max_tvd,
        max_samples=job.max_samples,
        earlier=file.earlier if file else (),
        seed=config.seed,
    )
    if file:
        file.write(
            samples, lambda: {"job": digest, "base_model": identify(target.reference), **target.report.to_plain()}
        )
    else:
        for found in samples:
            print(json_line(row_of(found)), end="", file=options.results, flush=True)
    summary = {name: value for name, value in sampler.diagnostics.items() if not isinstance(value, Table)}
    emit(options, {**summary, "drawn": summary["drawn"] + fitter.drawn}, options.results if file else sys.stderr)
    return 0


def _row(sample: Sample, prompt_column: str) -> Record:
    """An input column that has the name of one of ours gets `input/` in front."""
    ours = {"completion": sample.completion, **{f"feature/{name}": value for name, value in sample.features.items()}}
    theirs = {prompt_column: sample.prompt, **sample.columns}
    return {"prompt": sample.prompt, **{"input/" * (name in ours) + name: v for name, v in theirs.items()}, **ours}


def _digest(options: Options, target: Target, prompts: Prompts) -> str:
    """Of all that decides which rows belong in the file."""
    job = options.job
    rows = list(prompts) if prompts and count_of(prompts) else [job.dataset_name, job.eval_dataset_name]
    asked = [job.num_completions, job.acceptance_rate, job.max_tvd]
    return blake2b(json_line({**saving.declared(target), "rows": rows, "asked": asked}).encode()).hexdigest()
