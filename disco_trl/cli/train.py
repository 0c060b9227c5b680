"""`disco-trl train`."""

import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from trl import get_peft_config, get_quantization_config

from ..ebm import saving
from ..ebm.tables import Table
from ..report import folder_of, write_report
from ..scorers.calling import printable
from ..training.trainer import DistributionalTrainer
from . import declared
from .options import Options
from .shared import emit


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
        emit(options, _plan(trainer))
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
    emit(options, {"verdict": record["verdict"], "results": Table(record["results"]), **where})
    return 0


def _plan(trainer: DistributionalTrainer) -> dict[str, Any]:
    fit, start = trainer.fit(), time.perf_counter()
    trainer.policy.world.run_models(lambda: len(trainer.engine.roll_out(trainer.schedule.at(0), "timing")))
    steps = trainer.args.max_steps
    steps = steps if steps > 0 else int(trainer.args.num_train_epochs * trainer.schedule.steps_per_epoch)
    # Each pass of the gradient costs about half of sampling and scoring.
    seconds = (
        (time.perf_counter() - start) * (1 + trainer.args.num_iterations / 2) * (steps - trainer.state.global_step)
    )
    return {"fit": fit.table(), "kl_p_a": fit.kl, "steps": steps, "estimated_minutes": round(seconds / 60, 1)}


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
        if any(self.trainer.policy.world.gather(lambda: self.interrupted)):
            self.interrupted = control.should_save = control.should_training_stop = True

    def _interrupt(self, *_: Any) -> None:
        self.interrupted = True
        signal.signal(signal.SIGINT, self.handler)
        print("\nSaving a checkpoint after this step. Press Ctrl-C again to quit at once.", file=sys.stderr)
