"""`disco-trl train`."""

import sys
import time
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import get_peft_config, get_quantization_config

from ..ebm.tables import Table
from ..kinds import Record
from ..report import folder_of, write_report
from ..scorers.calling import printable
from ..training import folders
from ..training.trainer import DistributionalTrainer
from . import declared
from .options import Options
from .shared import emit


def train(options: Options) -> int:
    job, config = options.job, options.config
    if job.base_url:
        raise ValueError("A model behind a server cannot be trained. Remove base_url, or use audit or sample.")
    folder, resume = Path(config.output_dir), config.resume_from_checkpoint
    resume = {"last": True, "true": True, "false": None}.get(str(resume).lower(), resume)
    goes_on = resume is True or (resume and Path(resume).resolve().parent == folder.resolve())
    if not (goes_on or job.overwrite or job.dry_run) and folders.run_files(folder):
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
        proposal=declared.proposal(options),
    )
    if job.dry_run:
        emit(options, _plan(trainer) | trainer.memory_plan())
        return 0
    trainer.output.overwrite = job.overwrite
    trainer.add_callback(_ShowPlan(trainer))
    try:
        trainer.train(resume)
    except BaseException:
        if trainer.rescued and config.should_save:
            print(f"Saved {trainer.rescued}. To go on, add --resume_from_checkpoint last", file=sys.stderr)
        raise
    trainer.save_model(_internal_call=True)
    record = write_report(trainer, job.tolerance, job.max_eval_samples)
    trainer.create_model_card()
    if config.push_to_hub:
        trainer.push_to_hub()
    where = {"policy": str(folder), "report": str(folder_of(folder) / "report.html")}
    emit(options, {key: record[key] for key in ("verdict", "outcome")} | {"results": Table(record["results"]), **where})
    return 0


def _plan(trainer: DistributionalTrainer) -> Record:
    fit, start = trainer.fit(), time.perf_counter()
    trainer.rehearse()
    steps = trainer.args.max_steps
    steps = steps if steps > 0 else int(trainer.args.num_train_epochs * trainer.schedule.steps_per_epoch)
    # Each pass of the gradient costs about half of sampling and scoring.
    seconds = (
        (time.perf_counter() - start) * (1 + trainer.args.num_iterations / 2) * (steps - trainer.state.global_step)
    )
    return {"fit": fit.table(), "kl_p_a": fit.kl, "steps": steps, "estimated_minutes": round(seconds / 60, 1)}


class _ShowPlan(TrainerCallback):
    def __init__(self, trainer: DistributionalTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        plan = _plan(self.trainer)
        if args.should_save:
            print(printable(f"{plan['fit']}\nAbout {plan['estimated_minutes']} minutes for {plan['steps']} steps."))
