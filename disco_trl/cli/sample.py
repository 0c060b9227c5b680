"""`disco-trl sample`."""

import sys
from dataclasses import replace
from functools import cache, partial
from hashlib import blake2b
from pathlib import Path

from datasets import Dataset

from ..ebm import saving
from ..ebm.fit import FitReport
from ..ebm.fitting import FIT_SAMPLES, Fitter
from ..ebm.population import count_of
from ..ebm.proposal import Sampler
from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Prompts, Record
from ..lm.identity import check_identity, identify
from ..sampling.choosing import choose
from ..sampling.publishing import DatasetRepository
from ..sampling.samples import Sample, Samples, in_order, row_of
from . import declared
from .options import Options
from .output import SampleFile, json_line
from .shared import declared_target, emit, is_trained


def sample(options: Options) -> int:
    job, config, row = options.job, options.config, partial(_row, prompt_column=options.job.prompt_column)
    file = SampleFile(Path(job.output_file), row, job.overwrite, options.files()) if job.output_file else None
    rewards, prompts, trained = (
        declared.resolve(options),
        declared.prompts(options, evaluation=True),
        is_trained(options),
    )
    target = declared_target(options, rewards)
    digest = _digest(options, target, prompts)
    if file and file.header:
        _go_on(file, file.header, digest, target, prompts)
    repository = _repository(options)
    # The sampler refines a rough λ as far as this request needs, unless it is given a rate.
    first = config.fit_samples or (None if job.acceptance_rate else FIT_SAMPLES)
    fitter = Fitter(target, first, config.max_fit_samples, config.seed)
    proposal = declared.proposal(options) or (declared.model(options, config.output_dir) if trained else None)
    method = "qrs" if job.acceptance_rate and job.method == "auto" else job.method
    chosen = cache(
        lambda: choose(target, proposal, job.num_completions, prompts, method, config.max_fit_samples, config.seed)
    )
    if target.declaration.moments and (trained or not job.quota):  # A quota fits only what it needs.
        # A fit under rare constraints needs the proposal that is found for them. Any other fit informs the choice.
        steered = job.instructions or (target.declaration.constraints and not trained)
        for source in [declared.prompts(options), prompts] if trained and job.eval_dataset_name else [prompts]:
            fitter.fit(source, chosen().sampler if steered else Sampler(target.reference))
    sampler = chosen()
    samples = sampler.stream(
        job.num_completions,
        prompts,
        job.acceptance_rate,
        job.max_tvd,
        quota=job.quota,
        unique=job.unique,
        max_samples=job.max_samples,
        earlier=file.earlier if file else (),
        drafts=file is not None,
        seed=config.seed,
    )
    if file:
        rows = file.write(
            samples, lambda: {"job": digest, "base_model": identify(target.reference), **target.report.to_plain()}
        )
    else:
        rows = []
        for found in in_order(samples) if job.quota else samples:
            print(json_line(row(found)), end="", file=options.results, flush=True)
            rows += [found] * bool(repository)
    summary = {name: value for name, value in sampler.diagnostics.items() if not isinstance(value, Table)}
    short = bool(summary["stopped"] and (job.quota or job.unique))
    if repository and not short:
        # Before the file is closed, so that after a failure the same command pushes the same rows.
        summary["pushed"] = repository.push(Samples.of(rows, sampler.diagnostics), target)
    if file:
        file.close(rows)
    emit(options, {**summary, "drawn": summary["drawn"] + fitter.drawn}, options.results if file else sys.stderr)
    return int(short)


def _go_on(file: SampleFile, header: Record, digest: str, target: Target, prompts: Prompts) -> None:
    if header["job"] != digest:
        raise ValueError(
            f"{file.name} holds part of another job's samples. Restore that job's settings and prompts to go on, "
            "choose another output_file, or pass --overwrite."
        )
    check_identity(target.reference, header["base_model"])
    target.report = FitReport.from_plain(header)
    if isinstance(prompts, Dataset):  # The journal holds dates and the like as text.
        rows = prompts.to_list()
        file.earlier = [replace(s, columns={name: rows[s.index][name] for name in s.columns}) for s in file.earlier]
    print(f"Going on from the {len(file.earlier):,} rows in {file.name}.", file=sys.stderr)


def _repository(options: Options) -> DatasetRepository | None:
    job, config = options.job, options.config
    if not job.hub_dataset_id:
        return None
    repository = DatasetRepository(job.hub_dataset_id, config.hub_token, config.hub_private_repo, job.overwrite)
    if repository.name.casefold() in {
        str(name).casefold() for name in (job.dataset_name, job.eval_dataset_name, job.corpus)
    }:
        raise ValueError(f"{repository.name} is one of this job's inputs. Choose another hub_dataset_id.")
    return repository


def _row(sample: Sample, prompt_column: str) -> Record:
    features = {f"feature/{name}": value for name, value in sample.features.items()}
    return row_of(sample.prompt, {prompt_column: sample.prompt, **sample.columns}, sample.completion, features)


def _digest(options: Options, target: Target, prompts: Prompts) -> str:
    """Of all that decides which rows belong in the file."""
    job = options.job
    rows = list(prompts) if prompts and count_of(prompts) else [job.dataset_name, job.eval_dataset_name]
    asked = [job.num_completions, job.acceptance_rate, job.max_tvd, job.quota, job.unique]
    return blake2b(json_line({**saving.declared(target), "rows": rows, "asked": asked}).encode()).hexdigest()
