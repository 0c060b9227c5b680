"""The trainer's saved policies: to a folder, merged, or to the Hub."""

import copy
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from huggingface_hub import CommitInfo, file_exists
from transformers import GenerationConfig

from .._trl import BaseTrainer
from ..ebm.target import Target
from ..lm.adapters import SavedAdapter, active_adapters, save_active
from ..lm.export import generation_config, merged_model
from ..lm.identity import origin
from ..lm.kinds import Model
from ..lm.model import LanguageModel
from ..lm.places import absolute
from ..lm.reopening import MismatchError, aside_from_training, check_saved
from ..maths.divergences import Divergence
from ..measuring.evaluation import Evaluation
from . import folders
from .card import model_card
from .data import PromptStream
from .disk import drafting
from .output import Output
from .rescue import Rescue

_REWRITTEN = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")


@contextmanager
def setting(owner: object, **values: object) -> Iterator[None]:
    """These attributes, for a while."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class PublishingTrainer(BaseTrainer):
    """Puts the target, a generation config and a card beside every saved policy, and checks it."""

    policy: LanguageModel
    target: Target
    prompts: PromptStream
    divergence: Divergence
    evaluation: Evaluation | None = None
    evaluated_at: int | None = None
    hub_model_id: Any

    _rescue: Rescue | None = None
    _in_checkpoint = False
    _trained_at = 0.0
    _card_labels: tuple[str | None, list[str]] = (None, [])

    @cached_property
    def output(self) -> Output:
        return Output(self._sources)

    def _sources(self) -> set[str]:
        reference = self.target.reference.network.base
        return {*self._names, reference.config._name_or_path, origin(reference)[0]}

    def remember_settings(self, model: Model) -> None:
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
            with setting(self.policy.network.base, generation_config=settings):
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

    def init_hf_repo(self, token: str | None = None, **kwargs: object) -> None:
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

    def push_to_hub(self, *args: object, **kwargs: object) -> CommitInfo:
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
        figures = [folder / f"figures/{name}.png" for name in ("shares", "moments", "curves")]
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
            figures=[figure for figure in figures if current and figure in fresh],
            vocabulary=network.vocabulary if adapter and adapter.tables(network.base) else None,
        )
        folders.write_card(folder, card)

    def _send_telemetry(self) -> None:
        """Nothing about a run is reported to anyone."""
