"""The trainer's checkpoints: when they are written, and how they are read back."""

import time
import warnings
from contextlib import ExitStack, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from transformers import TrainerState

from ..learning.step import Learner
from ..lm.adapters import active_adapters
from ..lm.kinds import Model
from ..lm.world import World, is_shared
from . import checkpoints, folders
from .disk import naming_a_full_disk, require_room
from .publishing import PublishingTrainer, setting
from .rescue import Rescue, Stopped


class PersistentTrainer(PublishingTrainer):
    """Puts the whole training state in every checkpoint, and leaves one if the run is cut short.

    Attributes:
        rescued: The checkpoint that holds the work of the last `train`, if an error or a signal ended it.
    """

    learner: Learner
    rescued: Path | None = None

    _resumed_step: int | None = None
    _timed_checkpoint: Path | None = None

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: object) -> Any:
        """`Trainer`'s loop, in a folder that holds this run alone. However it ends, its work is kept."""
        args, folder = self.args, Path(self.args.output_dir)
        resumed = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        self._resumed_step = (
            TrainerState.load_from_json(resumed / "trainer_state.json").global_step if resumed else None
        )
        self.rescued = self._timed_checkpoint = self.evaluated_at = None

        def start() -> None:
            with TemporaryDirectory() as draft:
                self.processing_class.save_pretrained(draft)
                self.output.start(folder, resumed, Path(draft), rotates=bool(args.save_total_limit))

        self._rescue = rescue = Rescue(self.policy.world, self._claim_output)
        self.add_callback(rescue)
        try:
            self._on_saving_process(start)
            with rescue.holding_signals():
                try:
                    result = super().train(resume_from_checkpoint, **kwargs)
                except BaseException as error:
                    rescue.saving = True
                    self._keep_work(rescue, error)
                    raise
            self._claim_output()  # A resumed run may have had no step left to take.
            return result
        finally:
            self.remove_callback(rescue)
            self.output.stop()
            self._rescue, self._trained_at = None, time.time()

    def set_initial_training_values(self, *args: object, **kwargs: object) -> tuple:
        """`Trainer` would take one more step from a last checkpoint that lies inside an epoch."""
        epochs, *values, steps = super().set_initial_training_values(*args, **kwargs)
        return 0 if (self._resumed_step or 0) >= steps else epochs, *values, steps

    def _claim_output(self) -> None:
        self._on_saving_process(lambda: self.output.claim(Path(self.args.output_dir)))

    def _keep_work(self, rescue: Rescue, error: BaseException) -> None:
        """Leave a checkpoint of the last whole step. A failure to do so does not hide `error`."""
        args, step = self.args, self.state.global_step
        folder = Path(args.output_dir, f"checkpoint-{step}")
        together = self.policy.world.size == 1 or is_shared(error) or (isinstance(error, Stopped) and error.shared)
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if not rescue.began or step == self._resumed_step or not (together or (args.should_save and not sharded)):
            return
        try:
            with ExitStack() as stack:
                if not together:  # The others may be waiting in a collective, so none can be started.
                    stack.enter_context(setting(self.policy, world=World()))
                    stack.enter_context(setting(self.state, best_global_step=None))
                    stack.enter_context(setting(self, store_flos=lambda: None))
                if not all(self.policy.world.gather(self._is_worth_keeping)):
                    return
                if rescue.saved_step != step or args.save_only_model:
                    stack.enter_context(setting(args, save_only_model=False, push_to_hub=False))
                    rescue.rewind(step, self.optimizer, self.lr_scheduler)
                    self._save_checkpoint(self.model_wrapped, None)
        except Exception as failure:
            warnings.warn(f"Step {step} could not be saved as a checkpoint: {failure}", stacklevel=2)
        else:
            self.rescued = folder
            error.add_note(f"{folder} holds the run so far. resume_from_checkpoint=True goes on from it.")

    def _is_worth_keeping(self) -> bool:
        """Broken weights must not displace a good checkpoint, nor a run without a step an earlier run."""
        if self.state.global_step == 0 and self.args.should_save and self.output.leaving(Path(self.args.output_dir)):
            return False
        trained = (weight for weight in self.model.parameters() if weight.requires_grad)
        return all(bool(getattr(weight, "_local_tensor", weight).isfinite().all()) for weight in trained)

    def _check_room(self) -> None:
        """A checkpoint holds the trained weights, Adam's two moments and the last good weights."""
        args = self.args
        trained = sum(p.numel() * p.element_size() for p in self.model.parameters() if p.requires_grad)
        needed = 0 if args.save_strategy == "no" else trained * (1 if args.save_only_model else 4)
        self._on_saving_process(lambda: require_room(args.output_dir, needed))

    def _save_checkpoint(self, model: Model, trial: object) -> None:
        args = self.args
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        # Under FSDP, each process's last good weights are its own shard.
        mine = (args.should_save or self.is_fsdp_enabled) and not args.save_only_model
        self._claim_output()
        with (
            naming_a_full_disk(args.output_dir) if args.should_save else nullcontext(),
            setting(self, _in_checkpoint=True),
        ):
            self._on_saving_process(lambda: checkpoints.disown(folder))
            self.policy.world.gather(
                lambda: checkpoints.save(folder, self.learner, args.process_index) if mine else None
            )
            super()._save_checkpoint(model, trial)
        # The user did not ask for the clock's checkpoints, so each gives way to the next.
        timed, best = self._timed_checkpoint, self.state.best_model_checkpoint
        if args.should_save and timed and timed != folder and timed.is_dir() and timed != Path(best or ""):
            folders.clear(folder.parent, folders.checkpoint_files(timed), delete=True)
        self._timed_checkpoint = folder if self._rescue and self._rescue.timed_step == self.state.global_step else None

    def _load_best_model(self) -> None:
        self.evaluated_at = None  # The last evaluation was of other weights.
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return super()._load_best_model()
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Model | None = None) -> None:
        """`Trainer` activates only the first of several adapters, and before transformers 5.27 can skip `default`."""
        network = self.policy.network.model
        if self.is_fsdp_enabled or not active_adapters(network):
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        # An adapter that transformers added is saved alone, at the top, under PEFT's names.
        wrapped = isinstance(network, PeftModel)
        for name in network.peft_config if wrapped else active_adapters(network):
            folder = Path(resume_from_checkpoint, name if wrapped and name != "default" else "")
            weights = load_peft_weights(str(folder), device="cpu")
            if not wrapped:
                weights = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
            set_peft_model_state_dict(network, weights, name)
