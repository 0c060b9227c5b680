"""The four commands. Each returns its exit status."""

import json
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from trl import get_peft_config, get_quantization_config

from ..report import folder_of, render_report, write_report
from ..scorers.calling import printable
from ..target import saving
from ..target.audit import audit as audit_models
from ..target.qrs import QRS
from ..target.tables import Table
from ..target.target import Target
from ..training.trainer import DistributionalTrainer
from . import declared
from .files import check_output, json_line, write_rows
from .options import Options

_SAMPLING = ("temperature", "max_completion_length", "eos_token_id", "max_prompt_length", "chat_template_kwargs")
_DECLARED = ("features", "moments", "constraints", "moments_by", "reward_weights", "beta", *_SAMPLING)


def audit(options: Options) -> int:
    job, config = options.job, options.config
    rewards, prompts = declared.resolve(options), declared.prompts(options, evaluation=True)
    if job.check and not (config.moments or config.constraints):
        raise ValueError("check needs a moment or a constraint to check.")
    trained = _is_trained(options)
    names = job.models or [options.model.model_name_or_path, *[config.output_dir] * trained]
    settings: dict[str, Any] = {name: getattr(config, name) for name in _DECLARED} | {"reward_funcs": rewards}
    settings["group_by"] = settings.pop("moments_by")
    if trained and not job.models:
        settings = {"target": _target(options, rewards, prompts)}
    table = Table()
    for name in names:
        models = {name: declared.model(options, name)}
        shared: dict[str, Any] = {"num_samples": config.eval_samples, "tolerance": job.tolerance, "seed": config.seed}
        table += audit_models(models, prompts=prompts, **shared, **settings)
    _emit(options, {"audit": table})
    return int(job.check and any(row.get("met") is False for row in table if row["model"] == names[-1]))


def train(options: Options) -> int:
    job, config = options.job, options.config
    folder, resume = Path(config.output_dir), config.resume_from_checkpoint
    earlier = [*folder.glob("checkpoint-*"), *folder.glob(saving.FILE_NAME)]
    if earlier and not (resume or job.overwrite or job.dry_run):
        raise ValueError(f"{folder} already holds a run. Pass --resume_from_checkpoint last, or --overwrite.")
    rewards = declared.resolve(options)
    trainer = DistributionalTrainer(
        config,
        model=options.model.model_name_or_path,
        train_dataset=declared.prompts(options),
        eval_dataset=declared.prompts(options, evaluation=True) if job.eval_dataset_name else None,
        peft_config=get_peft_config(options.model),
        reward_funcs=rewards or None,
        quantization_config=get_quantization_config(options.model),
    )
    if job.dry_run:
        _emit(options, _plan(trainer))
        return 0
    session = _Session(trainer, stale=[] if resume else [path for path in earlier if path.is_dir()])
    trainer.add_callback(session)
    try:
        trainer.train(True if str(resume).lower() in ("last", "true") else resume)
    finally:
        signal.signal(signal.SIGINT, session.handler)
    if session.interrupted:
        print("Interrupted. To go on, add --resume_from_checkpoint last", file=sys.stderr)
        return 130
    trainer.save_model(_internal_call=True)
    record = write_report(trainer, tolerance=job.tolerance)
    trainer.create_model_card()
    if config.push_to_hub:
        trainer.push_to_hub()
    where = {"policy": str(folder), "report": str(folder_of(folder) / "report.html")}
    _emit(options, {"verdict": record["verdict"], "results": Table(record["results"]), **where})
    return 0


def sample(options: Options) -> int:
    job, rewards, prompts = options.job, declared.resolve(options), declared.prompts(options, evaluation=True)
    file = None if job.output_file is None else Path(job.output_file)
    if file:
        check_output(file)
    proposal = declared.model(options, options.config.output_dir) if _is_trained(options) else None
    sampler, rows = QRS(_target(options, rewards, prompts), proposal), []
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
    _emit(options, summary, options.results if file else sys.stderr)
    return 0


def report(options: Options) -> int:
    record = render_report(options.config.output_dir)
    _emit(options, {"verdict": record["verdict"], "report": str(folder_of(options.config.output_dir) / "report.html")})
    return 0


def _is_trained(options: Options) -> bool:
    return Path(options.config.output_dir, saving.FILE_NAME).is_file()


def _target(options: Options, rewards: list, prompts: Any) -> Target:
    """The declared target, with the run's λ if there is a run, and fitted for any group that has none."""
    config = options.config
    target = Target(
        declared.model(options), reward_funcs=rewards, **{name: getattr(config, name) for name in _DECLARED}
    )
    if _is_trained(options):
        saving.restore_same(target, config.output_dir)
    target.cover(prompts, config.fit_samples, config.max_fit_samples, config.seed)
    return target


def _plan(trainer: DistributionalTrainer) -> dict[str, Any]:
    fit, start = trainer.fit(), time.perf_counter()
    trainer.target.world.run_models(lambda: len(trainer.engine.roll_out(trainer.schedule.at(0), "timing")))
    steps = trainer.args.max_steps
    steps = steps if steps > 0 else int(trainer.args.num_train_epochs * trainer.schedule.steps_per_epoch)
    # Each pass of the gradient costs about half of sampling and scoring.
    seconds = (
        (time.perf_counter() - start) * (1 + trainer.args.num_iterations / 2) * (steps - trainer.state.global_step)
    )
    return {"fit": fit.table(), "kl_p_a": fit.kl, "steps": steps, "estimated_minutes": round(seconds / 60, 1)}


def _emit(options: Options, results: dict[str, Any], stream: Any = None) -> None:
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


class _Session(TrainerCallback):
    """Shows the plan before the first step, and turns the first Ctrl-C into a checkpoint at the end of its step."""

    def __init__(self, trainer: DistributionalTrainer, stale: list[Path]) -> None:
        self.trainer, self.stale, self.interrupted = trainer, stale, False
        self.handler: Any = signal.getsignal(signal.SIGINT)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        plan = _plan(self.trainer)
        if args.should_save:
            print(printable(f"{plan['fit']}\nAbout {plan['estimated_minutes']} minutes for {plan['steps']} steps."))
            # Only now that the fit has succeeded. A later resume would otherwise find the old run's checkpoints.
            for folder in self.stale:
                shutil.rmtree(folder)
        signal.signal(signal.SIGINT, self._interrupt)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if any(self.trainer.target.world.gather(lambda: self.interrupted)):
            self.interrupted = control.should_save = control.should_training_stop = True

    def _interrupt(self, *_: Any) -> None:
        self.interrupted = True
        signal.signal(signal.SIGINT, self.handler)
        print("\nSaving a checkpoint after this step. Press Ctrl-C again to quit at once.", file=sys.stderr)
