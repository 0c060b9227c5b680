"""A saved adapter, and how it goes back on its base."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from ..kinds import Record
from .kinds import Model

# PEFT puts `default` at the top of a folder and the others below it, and does not record which were in use.
_ACTIVE = "active_adapters.json"


def active_adapters(model: Model) -> list[str]:
    """Of a PEFT model, or of one that transformers gave an adapter."""
    if not getattr(model, "peft_config", None):
        return []
    return list(model.active_adapters() if callable(model.active_adapters) else model.active_adapters)


def save_active(model: Model, folder: Path) -> None:
    if isinstance(model, PeftModel) and active_adapters(model) != ["default"]:
        (folder / _ACTIVE).write_text(json.dumps(active_adapters(model)) + "\n")


@dataclass
class SavedAdapter:
    """`name` is a folder or a Hub repository, and `hub` its `revision`, `token` and the like."""

    name: str
    hub: Record

    @classmethod
    def find(cls, name: str, hub: Record) -> SavedAdapter | None:
        saved = cls(name, hub)
        return saved if find_adapter_config_file(name, **hub) or saved.file(_ACTIVE) else None

    def file(self, name: str) -> Path | None:
        found = cached_file(
            self.name,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub,
        )
        return Path(found) if found else None

    @cached_property
    def configs(self) -> Record:
        """Of the adapters that were in use."""
        file = self.file(_ACTIVE)
        names = json.loads(file.read_bytes()) if file else ["default"]
        return {name: PeftConfig.from_pretrained(self.name, **self._options(name)) for name in names}

    @property
    def base(self) -> str:
        return next(iter(self.configs.values())).base_model_name_or_path or ""

    @property
    def revision(self) -> str | None:
        return next(iter(self.configs.values())).revision

    def _options(self, adapter: str) -> Record:
        below = Path(self.hub.get("subfolder", ""), adapter).as_posix()
        return self.hub if adapter == "default" else {**self.hub, "subfolder": below}

    def tables(self, base: PreTrainedModel) -> dict[str, torch.Tensor]:
        """The input and output embeddings that were saved with the adapter, by their modules' names in `base`."""
        weights = load_peft_weights(self.name, device="cpu", **self._options(next(iter(self.configs))))
        layers = base.get_input_embeddings(), base.get_output_embeddings()
        return {
            path: weights[key]
            for path, module in base.named_modules(remove_duplicate=False)
            for inner in ("", ".base_layer", ".token_adapter.base_layer")
            if module in layers and (key := f"base_model.model.{path}{inner}.weight") in weights
        }

    @torch.no_grad()
    def resized(self, base: PreTrainedModel) -> Model:
        """`base`, given the adapter's embeddings if tokens were added or removed before it was trained."""
        tables = self.tables(base)
        if any(len(table) != _rows(base.get_submodule(path)) for path, table in tables.items()):
            base.resize_token_embeddings(len(next(iter(tables.values()))), mean_resizing=False)
            for path, table in tables.items():
                base.get_submodule(path).weight.copy_(table)
        return base

    def attach(self, base: PreTrainedModel) -> Model:
        """Ready to train. It is saved again with the name that `base` has now."""
        for config in self.configs.values():
            config.base_model_name_or_path = base.config._name_or_path or None
        first, *others = self.configs
        options = {"is_trainable": True, "torch_device": "cpu"}
        model = PeftModel.from_pretrained(
            base, self.name, first, config=self.configs[first], **options, **self._options(first)
        )
        for name in others:
            self.configs[name].inference_mode = False
            model.add_adapter(name, self.configs[name])
            model.load_adapter(self.name, name, **options, **self._options(name))
        if others:
            model.base_model.set_adapter([first, *others])
        return model


def _rows(layer: torch.nn.Embedding | torch.nn.Linear) -> int:
    """Not from the weight, which may be quantized or sharded."""
    return getattr(layer, "num_embeddings", None) or getattr(layer, "out_features", 0)
