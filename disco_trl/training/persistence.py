"""The trainer's saving, resuming and publishing."""

import copy
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import load_peft_weights, set_peft_model_state_dict

from .._trl import BaseTrainer
from ..ebm.saving import write_text
from ..ebm.target import Target
from ..lm.export import merged_model
from ..lm.model import LanguageModel
from ..measuring.evaluation import Evaluation
from . import checkpoints
from .card import model_card
from .data import PromptStream
from .disk import naming_a_full_disk, require_room, staged
from .supervisor import Supervisor

_REWRITTEN = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")


class PersistentTrainer(BaseTrainer):
    """Puts the target beside every saved policy, and the whole training state in every checkpoint."""

    policy: LanguageModel
    target: Target
    supervisor: Supervisor
    prompts: PromptStream
    divergence: Any
    evaluation: Evaluation | None = None
    evaluated_at: int | None = None

    def remember_settings(self, model: Any) -> None:
        config = model.config.get_text_config()
        self._settings = {name: getattr(config, name) for name in _REWRITTEN if hasattr(config, name)}
        self._generation = copy.deepcopy(model.generation_config)

    def restore_settings(self) -> None:
        """`Trainer` rewrites the model's special tokens and turns its cache off. We set only the temperature."""
        base = self.policy.network.base
        for name, value in self._settings.items():
            setattr(base.config.get_text_config(), name, value)
        base.generation_config = copy.deepcopy(self._generation)
        if self.args.temperature != 1:
            base.generation_config.update(do_sample=True, temperature=self.args.temperature)

    def save_merged(self, output_dir: str | Path, dtype: torch.dtype | None = None) -> None:
        """Save a plain model with the adapter merged in. A quantized base is dequantized first, to keep the update."""
        if not hasattr(self.policy.network.model, "peft_config"):
            raise ValueError("The model has no adapter to merge. save_model already writes a plain model.")
        self.restore_settings()

        def write() -> None:
            if self.args.should_save:
                network = self.policy.network
                with staged(output_dir) as draft:
                    for part in (
                        merged_model(network.model, dtype or network.base.dtype),
                        self.processing_class,
                        self.target,
                    ):
                        part.save_pretrained(draft)

        self.policy.world.run_models(write)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`, after an evaluation for the card if the last is out of date."""
        if self.evaluated_at != self.state.global_step:
            self.evaluate()
        return super().push_to_hub(*args, **kwargs)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write `README.md`, with the last evaluation if the model has not changed since."""
        if self.is_world_process_zero():
            folder = Path(self.args.output_dir)
            current = self.evaluation if self.evaluated_at == self.state.global_step else None
            card = model_card(
                self.target,
                self.policy.network.model,
                current,
                self.divergence,
                None if self.train_dataset is None else self.prompts.take(0, 1)[0].content,
                name=model_name or folder.absolute().name,
                location=self.hub_model_id or str(folder),
                dataset_name=dataset_name,
                tags=[*self._tag_names, *([tags] if isinstance(tags, str) else tags or [])],
                figures=[
                    name for name in ("moments", "curves") if current and (folder / f"figures/{name}.png").exists()
                ],
            )
            write_text(folder / "README.md", card)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self.restore_settings()
        if not self.args.should_save:
            return super()._save(output_dir, state_dict)
        with staged(output_dir or self.args.output_dir) as draft:
            super()._save(draft, state_dict)
            if self.args.temperature != 1:
                self.policy.network.base.generation_config.save_pretrained(draft)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The target comes second, so that a failed save leaves the earlier policy with its own."""
        super().save_model(output_dir, _internal_call=True)
        if self.args.should_save:
            self.target.save_pretrained(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _check_room(self) -> None:
        """A checkpoint holds the trained weights, Adam's two moments and the last good weights."""
        args = self.args
        trained = sum(p.numel() * p.element_size() for p in self.model.parameters() if p.requires_grad)
        needed = 0 if args.save_strategy == "no" else trained * (1 if args.save_only_model else 4)
        self.policy.world.gather(lambda: require_room(args.output_dir, needed) if args.should_save else None)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args = self.args
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        # Under FSDP, each process's last good weights are its own shard.
        mine = (args.should_save or self.is_fsdp_enabled) and not args.save_only_model
        with naming_a_full_disk(args.output_dir) if args.should_save else nullcontext():
            if args.should_save and args.push_to_hub:
                self.target.save_pretrained(args.output_dir)
            self.policy.world.gather(lambda: checkpoints.disown(folder) if args.should_save else None)
            self.policy.world.gather(
                lambda: checkpoints.save(folder, self.supervisor, args.process_index) if mine else None
            )
            super()._save_checkpoint(model, trial)

    def _load_best_model(self) -> None:
        self.evaluated_at = None  # The last evaluation was of other weights.
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return super()._load_best_model()
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """`Trainer` activates only the first of several adapters, and before transformers 5.27 can skip `default`."""
        network = self.policy.network.model
        if self.is_fsdp_enabled or not hasattr(network, "peft_config"):
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        for name in network.peft_config:
            folder = Path(resume_from_checkpoint, "" if name == "default" else name)
            set_peft_model_state_dict(network, load_peft_weights(str(folder), device="cpu"), name)

    def _send_telemetry(self) -> None:
        """Nothing about a run is reported to anyone."""
