"""The trainer's saving, resuming and publishing."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft import load_peft_weights, set_peft_model_state_dict

from .._trl import BaseTrainer
from ..lm.export import merged_model
from ..lm.model import LanguageModel
from ..target.evaluation import Evaluation
from ..target.saving import write_text
from ..target.target import Target
from . import checkpoints
from .card import model_card
from .data import PromptStream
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
                merged_model(self.policy.network.model, dtype or self.policy.network.base.dtype).save_pretrained(
                    output_dir
                )
                self.processing_class.save_pretrained(output_dir)
                self.target.save_pretrained(output_dir)

        self.target.world.run_models(write)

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
        super()._save(output_dir, state_dict)
        if self.args.should_save and self.args.temperature != 1:
            self.policy.network.base.generation_config.save_pretrained(output_dir or self.args.output_dir)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            self.target.save_pretrained(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save and self.args.push_to_hub:
            self.target.save_pretrained(self.args.output_dir)
        # Under FSDP, each process's last good weights are its own shard.
        mine = self.args.should_save or self.is_fsdp_enabled
        self.target.world.gather(
            lambda: checkpoints.save(folder, self.supervisor, self.args.process_index) if mine else None
        )
        super()._save_checkpoint(model, trial)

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
