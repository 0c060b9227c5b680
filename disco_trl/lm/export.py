"""Merge an adapter into a plain model. Merging into quantized weights would round most of it away."""

import copy
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils.integrations import dequantize_bnb_weight
from transformers.pytorch_utils import Conv1D


def merged_model(model: Any, dtype: torch.dtype) -> Any:
    """A new, unquantized model on the CPU that computes what `model` does with its active adapter."""
    if len(model.active_adapters) != 1:
        raise ValueError(f"Merging needs exactly one active adapter, not {model.active_adapters}.")
    base, name = model.get_base_model(), model.active_adapters[0]
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    dense = type(base)._from_config(config, dtype=dtype)
    dense.generation_config = copy.deepcopy(base.generation_config)
    for path, tensor in dense.state_dict().items():
        parent, _, attribute = path.rpartition(".")
        source = base.get_submodule(parent)
        source = getattr(source, "original_module", source)
        source = source.get_base_layer() if hasattr(source, "get_base_layer") else source
        value = getattr(source, attribute)
        # Not PEFT's `dequantize_module_weight`: on a CPU it breaks the 8-bit layer that it reads.
        if type(value).__name__ in ("Params4bit", "Int8Params"):
            value = dequantize_bnb_weight(value, getattr(source, "state", None))
        # bitsandbytes turns GPT-2's Conv1D into a Linear, whose weight is the transpose.
        transposed = isinstance(dense.get_submodule(parent), Conv1D) and not isinstance(source, Conv1D)
        tensor.copy_(value.detach().t() if transposed else value.detach())
    adapter = copy.deepcopy(model.peft_config[name])
    if hasattr(adapter, "init_lora_weights"):
        adapter.init_lora_weights = True  # PiSSA and its kin have already changed the base weights.
    adapted = get_peft_model(dense, adapter)
    set_peft_model_state_dict(adapted, get_peft_model_state_dict(model, adapter_name=name))
    return adapted.merge_and_unload()
