"""The trainer's saving, resuming and publishing."""

import copy
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch
from huggingface_hub import file_exists
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from transformers import GenerationConfig, TrainerState

from .._trl import BaseTrainer
from ..ebm.target import Target
from ..lm.adapters import SavedAdapter, active_adapters, save_active
from ..lm.export import generation_config, merged_model
from ..lm.identity import origin
from ..lm.model import LanguageModel
from ..lm.places import absolute
from ..lm.reopening import MismatchError, aside_from_training, check_saved
from ..lm.world import World, is_shared
from ..measuring.evaluation import Evaluation
from . import checkpoints, folders
from .card import model_card
from .data import PromptStream
from .disk import drafting, naming_a_full_disk, require_room
from .output import Output
from .rescue import Rescue, Stopped
from .supervisor import Supervisor

_REWRITTEN = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")


@contextmanager
def _setting(owner: object, **values: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class PersistentTrainer(BaseTrainer):
    """Puts the target beside every saved policy, and the whole training state in every checkpoint.

    Attributes:
        rescued: The checkpoint that holds the work of the last `train`, if an error or a signal ended it.
    """

    policy: LanguageModel
    target: Target
    supervisor: Supervisor
    prompts: PromptStream
    divergence: Any
    evaluation: Evaluation | None = None
    evaluated_at: int | None = None
    rescued: Path | None = None
    hub_model_id: Any

    _rescue: Rescue | None = None
    _resumed_step: int | None = None
    _timed_checkpoint: Path | None = None
    _in_checkpoint = False
    _trained_at = 0.0
    _card_labels: tuple[str | None, list[str]] = (None, [])

    @cached_property
    def output(self) -> Output:
        return Output(self._sources)

    def _sources(self) -> set[str]:
        reference = self.target.reference.network.base
        return {*self._names, reference.config._name_or_path, origin(reference)[0]}

    def remember_settings(self, model: Any) -> None:
        config = model.config.get_text_config()
        self._settings = {name: getattr(config, name) for name in _REWRITTEN if hasattr(config, name)}
        self._generation = copy.deepcopy(model.generation_config)
        self._names = {absolute(model.config._name_or_path), origin(model)[0]}
        # PEFT records the base as it was spelled, and without its revision.
        for adapter in getattr(model, "peft_config", {}).values():
            if name := model.config._name_or_path or adapter.base_model_name_or_path:
                adapter.base_model_name_or_path = absolute(name)
            adapter.revision = getattr(model, "loaded_revision", adapter.revision)

    def restore_settings(self) -> None:
        """`Trainer` rewrites the model's special tokens and turns its cache off. We set only the temperature."""
        base = self.policy.network.base
        for name, value in self._settings.items():
            setattr(base.config.get_text_config(), name, value)
        base.generation_config = copy.deepcopy(self._generation)
        if self.args.temperature != 1:
            base.generation_config.update(do_sample=True, temperature=self.args.temperature)

    def _on_saving_process(self, work: Callable[[], object]) -> None:
        """The others wait for it, and fail if it does."""
        self.policy.world.gather(lambda: work() if self.args.should_save else None)

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> Any:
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

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple:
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
                    stack.enter_context(_setting(self.policy, world=World()))
                    stack.enter_context(_setting(self.state, best_global_step=None))
                    stack.enter_context(_setting(self, store_flos=lambda: None))
                if not all(self.policy.world.gather(self._is_worth_keeping)):
                    return
                if rescue.saved_step != step or args.save_only_model:
                    stack.enter_context(_setting(args, save_only_model=False, push_to_hub=False))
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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the policy, its generation config, target and card, and check that they load as the live policy."""
        folder = Path(output_dir or self.args.output_dir)

        def write(draft: Path) -> None:
            BaseTrainer.save_model(self, str(draft), _internal_call=True)
            if self.args.should_save:
                save_active(self.policy.network.model, draft)

        self._write_policy(folder, write)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_merged(self, output_dir: str | Path, dtype: torch.dtype | None = None) -> None:
        """Save a plain model with the adapter merged in. A quantized base is dequantized first, to keep the update."""
        network = self.policy.network
        if not active_adapters(network.model):
            raise ValueError("The model has no adapter to merge. save_model already writes a plain model.")

        def merge(draft: Path) -> None:
            if self.args.should_save:
                with aside_from_training():
                    merged_model(network.model, dtype or network.base.dtype).save_pretrained(draft)
                self.processing_class.save_pretrained(draft)

        self._write_policy(Path(output_dir), lambda draft: self.policy.world.run_models(lambda: merge(draft)), True)

    def _write_policy(self, folder: Path, write: Callable[[Path], object], merged: bool = False) -> None:
        """Every process calls `write`. What it wrote replaces the folder's policy only once it is whole and checked."""
        self.restore_settings()
        world, saves = self.policy.world, self.args.should_save
        settings = generation_config(self.policy, self._generation)
        with ExitStack() as stack:
            self._on_saving_process(lambda: folders.require_no_source(folder, self._sources(), ()))
            opened: list[Path] = []
            self._on_saving_process(lambda: opened.append(stack.enter_context(drafting(folder))))
            # DeepSpeed may have every process write its shard.
            names = [name for name in world.gather(lambda: opened and opened[0].name) if name]
            draft = opened[0] if saves else folder / (names or [folders.DRAFT])[0]
            with _setting(self.policy.network.base, generation_config=settings):
                write(draft)
            world.run_models(lambda: self._finish(draft, folder, settings, merged) if saves else None)

    def _finish(self, draft: Path, folder: Path, settings: GenerationConfig, merged: bool) -> None:
        (draft / "README.md").unlink(missing_ok=True)  # PEFT's blank card.
        settings.save_pretrained(draft)
        self.target.save_pretrained(draft)
        if self._in_checkpoint:
            folders.clear(folder, folders.ours(folder), delete=True)
        else:
            self.output.check(folder, draft)
        hurried = self._rescue is not None and self._rescue.saving
        if any(draft.rglob("*.safetensors")) and not hurried:
            self._check_draft(draft, folder, merged)
        if not self._in_checkpoint:
            self.output.claim(folder)
        folders.install(draft, folder)
        self._write_card(folder, merged=merged)

    def _check_draft(self, draft: Path, folder: Path, merged: bool) -> None:
        try:
            check_saved(self.policy.network, draft, merged)
        except MismatchError as error:
            advice = ""
            if active_adapters(self.policy.network.model) and not merged:
                advice = (
                    " An adapter needs its base as it is stored. If that was changed after loading, use save_merged, "
                    "or save the changed base and train from there."
                )
            problem = f"What was saved for {folder} does not load as the trained policy: {error}.{advice}"
            if self._in_checkpoint:  # It goes back into the model that it came from, so the run is not in danger.
                return warnings.warn(f"{problem} This run can still resume from it.", stacklevel=2)
            kept = Path(mkdtemp(prefix="_mismatched-", dir=folder))
            for path in draft.iterdir():
                path.rename(kept / path.name)
            raise MismatchError(f"{problem} The files are in {kept}.") from error

    def init_hf_repo(self, token: str | None = None, **kwargs: Any) -> None:
        """Refuse a repository that the run reads, or whose adapter would be loaded in place of full weights."""
        super().init_hf_repo(token, **kwargs)
        if not self.is_world_process_zero():
            return
        name, args, self.hub_model_id = self.hub_model_id, self.args, None
        if name.casefold() in {source.casefold() for source in self._names}:
            raise FileExistsError(f"Pushing to {name} would replace the base model. Choose another hub_model_id.")
        where = {"revision": args.hub_revision, "token": token or args.hub_token}
        if not active_adapters(self.model) and file_exists(name, "adapter_config.json", **where):
            raise FileExistsError(
                f"{name} holds an adapter, which would be loaded in place of this model. Choose another hub_model_id."
            )
        self.hub_model_id = name

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`, after an evaluation for the card if the last is out of date."""
        if self.evaluated_at != self.state.global_step:
            self.evaluate()
            self.evaluation = self.evaluation and self.evaluation.decided(self.evaluation.tolerance)
        return super().push_to_hub(*args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """`Trainer` copies the checkpoint's policy to `output_dir` and uploads that, so the copies are listed first."""
        busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if self.is_world_process_zero() and self.args.hub_strategy != "end" and (self.args.hub_always_push or not busy):
            folder, checkpoint = Path(self.args.output_dir), Path(checkpoint_folder)
            policy = [file for file in folders.ours(checkpoint) if file.name not in folders.CARDS]
            with drafting(folder) as draft:
                for file in policy:
                    (copied := draft / file.relative_to(checkpoint)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copied)
                self.output.check(folder, draft)
                folders.install(draft, folder)
            self._write_card(folder)
            super()._push_from_checkpoint(checkpoint_folder)
            folders.record(folder, [folder / "training_args.bin"])

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write `README.md`, with the last evaluation if the model has not changed since."""
        if self.is_world_process_zero():
            self.output.claim(folder := Path(self.args.output_dir))
            self._card_labels = dataset_name, [tags] if isinstance(tags, str) else tags or []
            self._write_card(folder, model_name)

    def _write_card(self, folder: Path, name: str | None = None, merged: bool = False) -> None:
        dataset_name, tags = self._card_labels
        network, place = self.policy.network, folder.resolve()
        current = self.evaluation if self.evaluated_at == self.state.global_step else None
        fresh = {file for file in folders.ours(folder) if file.stat().st_mtime >= self._trained_at and not self._rescue}
        adapter = None if merged else SavedAdapter.find(str(folder), {})
        card = model_card(
            self.target,
            None if merged else network.model,
            current,
            self.divergence,
            None if self.train_dataset is None else self.prompts.take(0, 1)[0].content,
            name=name or place.name,
            location=(place == Path(self.args.output_dir).resolve() and self.hub_model_id) or place.name,
            dataset_name=dataset_name,
            tags=[*self._tag_names, *tags],
            figures=[name for name in ("moments", "curves") if current and folder / f"figures/{name}.png" in fresh],
            vocabulary=network.vocabulary if adapter and adapter.tables(network.base) else None,
        )
        folders.write_card(folder, card)

    def _check_room(self) -> None:
        """A checkpoint holds the trained weights, Adam's two moments and the last good weights."""
        args = self.args
        trained = sum(p.numel() * p.element_size() for p in self.model.parameters() if p.requires_grad)
        needed = 0 if args.save_strategy == "no" else trained * (1 if args.save_only_model else 4)
        self._on_saving_process(lambda: require_room(args.output_dir, needed))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args = self.args
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        # Under FSDP, each process's last good weights are its own shard.
        mine = (args.should_save or self.is_fsdp_enabled) and not args.save_only_model
        self._claim_output()
        with (
            naming_a_full_disk(args.output_dir) if args.should_save else nullcontext(),
            _setting(self, _in_checkpoint=True),
        ):
            self._on_saving_process(lambda: checkpoints.disown(folder))
            self.policy.world.gather(
                lambda: checkpoints.save(folder, self.supervisor, args.process_index) if mine else None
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

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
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

    def _send_telemetry(self) -> None:
        """Nothing about a run is reported to anyone."""
