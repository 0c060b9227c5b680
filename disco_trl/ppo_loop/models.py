"""Stand-ins for TRL's value-head models. There is no value head to train, so they save as plain models."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from ..kinds import Record
from ..lm.kinds import Model, ModelSource
from ..lm.loading import add_adapter, leaves_base, load_model

_UNUSED = ("summary_dropout_prob", "v_head_initializer_range", "v_head_init_strategy", "reward_adapter_name")
_RENAMED = {"torch_dtype": "dtype", "use_auth_token": "token"}
_QUANTIZING = ("load_in_8bit", "load_in_4bit", "bnb_4bit_", "llm_int8_")


def _translated(given: Record) -> tuple[Record, BitsAndBytesConfig | None]:
    """The keywords of transformers 4 as today's, and the quantization that they ask for."""
    bits = {name: value for name, value in given.items() if name.startswith(_QUANTIZING)}
    kwargs = {_RENAMED.get(name, name): value for name, value in given.items() if name not in (*_UNUSED, *bits)}
    if kwargs.pop("use_flash_attention_2", False):
        kwargs.setdefault("attn_implementation", "flash_attention_2")
    quantization = kwargs.pop("quantization_config", None)
    if quantization is None and (bits.get("load_in_8bit") or bits.get("load_in_4bit")):
        quantization = BitsAndBytesConfig(**{name: value for name, value in bits.items() if value is not None})
    return kwargs, quantization


class _WithValueHead(nn.Module):
    encoder_decoder: ClassVar[bool]

    def __init__(self, pretrained_model: PreTrainedModel, **kwargs: object) -> None:
        super().__init__()
        if bool(pretrained_model.config.is_encoder_decoder) != self.encoder_decoder:
            other = "CausalLM" if self.encoder_decoder else "Seq2SeqLM"
            raise ValueError(f"A {pretrained_model.config.model_type} model needs AutoModelFor{other}WithValueHead.")
        self.pretrained_model = pretrained_model
        self.v_head = nn.Linear(pretrained_model.config.get_text_config().hidden_size, 1).requires_grad_(False)
        self.config = pretrained_model.config
        self.is_encoder_decoder, self.is_peft_model = self.encoder_decoder, hasattr(pretrained_model, "peft_config")

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: ModelSource,
        peft_config: PeftConfig | None = None,
        is_trainable: bool = False,
        **kwargs: object,
    ) -> _WithValueHead:
        """From a name, a model or a PEFT model. A saved adapter is always loaded ready to train."""
        if kwargs.pop("reward_adapter", None) or kwargs.pop("reward_modeling_adapter_id", None):
            raise ValueError(
                "reward_adapter is not supported. Load the reward model separately, and score in your loop."
            )
        model = pretrained_model_name_or_path
        if isinstance(model, str | Path):
            model = load_model(model, *_translated(kwargs), frozen=leaves_base(peft_config))
        model = unwrapped(model)
        if peft_config is not None and not hasattr(model, "peft_config"):
            model = add_adapter(model, peft_config)
        elif is_trainable and hasattr(model, "set_requires_grad"):
            model.set_requires_grad(model.active_adapters)
        return cls(model)

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Logits, loss, and a value of zero at every position."""
        output = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        return output.logits.float(), output.loss, torch.zeros_like(output.logits[..., 0], dtype=torch.float32)

    def generate(self, *args: Tensor, **kwargs: Any) -> Any:
        if "top_k" in kwargs:
            kwargs["top_k"] = int(kwargs["top_k"] or 0)
        return self.pretrained_model.generate(**({"input_ids": args[0]} if args else {}), **kwargs)

    def save_pretrained(self, *args: object, **kwargs: object) -> Any:
        return self.pretrained_model.save_pretrained(*args, **kwargs)

    def push_to_hub(self, *args: object, **kwargs: object) -> Any:
        return self.pretrained_model.push_to_hub(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dtype", "generation_config") or name.startswith("gradient_checkpointing_"):
            return getattr(self.pretrained_model, name)
        return super().__getattr__(name)


class AutoModelForCausalLMWithValueHead(_WithValueHead):
    """Wraps a causal model."""

    encoder_decoder = False


class AutoModelForSeq2SeqLMWithValueHead(_WithValueHead):
    """Wraps an encoder-decoder model."""

    encoder_decoder = True


def unwrapped(model: Model) -> Model:
    return model.pretrained_model if isinstance(model, _WithValueHead) else model
