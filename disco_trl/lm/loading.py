"""Load models and tokenizers, and remove what would make their scores random or batch-dependent."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import find_adapter_config_file

from .._trl import create_model_from_path
from ..scorers.models import process_device


def load_model(model: Any, init_kwargs: Mapping[str, Any] | None = None, quantization_config: Any = None) -> Any:
    """A model or saved adapter from a name or folder, in float32 unless `init_kwargs` has a `dtype`."""
    if not isinstance(model, str | Path):
        if quantization_config is not None or init_kwargs:
            raise ValueError("quantization_config and model_init_kwargs apply to a model name, not to a loaded model.")
        return model
    name, kwargs = str(model), dict(init_kwargs or {})
    if quantization_config is not None:
        if importlib.util.find_spec("bitsandbytes") is None:
            raise ImportError("Quantized models need the `quantization` extra: pip install bitsandbytes")
        as_data = isinstance(quantization_config, Mapping)
        kwargs["quantization_config"] = (
            AutoQuantizationConfig.from_dict(dict(quantization_config)) if as_data else quantization_config
        )
    hub = {key: kwargs[key] for key in ("revision", "token", "subfolder") if kwargs.get(key)}
    if find_adapter_config_file(name, **hub):
        adapter = PeftConfig.from_pretrained(name, **hub)
        base = load_model(adapter.base_model_name_or_path, {**kwargs, "revision": adapter.revision, "subfolder": ""})
        return PeftModel.from_pretrained(base, name, is_trainable=True, **hub)
    config = AutoConfig.from_pretrained(name, trust_remote_code=kwargs.get("trust_remote_code", False), **hub)
    quantized = kwargs.get("quantization_config") is not None
    kwargs.setdefault("device_map", {"": process_device()} if quantized else None)
    loaded = create_model_from_path(name, AutoModelForSeq2SeqLM if config.is_encoder_decoder else None, **kwargs)
    loaded.loaded_revision = kwargs.get("revision")  # transformers keeps no record of it.
    return loaded if kwargs["device_map"] or is_partitioned(loaded) else loaded.to(process_device())


def load_tokenizer(tokenizer: Any, model: Any) -> Any:
    if tokenizer is None:
        tokenizer = model.config._name_or_path
        if not tokenizer:
            raise ValueError("The model has no name to load a tokenizer from. Pass the tokenizer too.")
    if isinstance(tokenizer, str | Path):
        return AutoTokenizer.from_pretrained(tokenizer)
    return getattr(tokenizer, "tokenizer", tokenizer)


def add_adapter(model: Any, peft_config: Any) -> Any:
    if isinstance(model, PeftModel):
        raise ValueError(
            "The model already has an adapter. Drop peft_config to go on tuning it, or call merge_and_unload() first."
        )
    if model.config.is_encoder_decoder and peft_config.task_type == "CAUSAL_LM":
        peft_config.task_type = "SEQ_2_SEQ_LM"  # TRL's command-line default is wrong for these models.
    return get_peft_model(model, peft_config)


def is_movable(model: Any) -> bool:
    """Quantized models, and those with a device map, must stay where they were loaded."""
    return not (getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))


def is_partitioned(model: Any) -> bool:
    """Whether DeepSpeed ZeRO-3 has spread the weights over the processes."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def make_exact(model: Any) -> None:
    """Make a sequence's score depend on the weights and the sequence alone. No config is changed."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                f"{type(config).__name__} adds or gates tokens, so its log-probabilities cannot be scored exactly. "
                "Use an adapter that changes weights, such as plain LoRA."
            )
    for module in list(model.modules()):
        # Checkpointed layers must be in training mode, where T5 and BART apply dropout without a module.
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or name.endswith(("layerdrop", "jitter_noise"))):
                setattr(module, name, 0.0)
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack 4-bit weights into a layout that gives wrong gradients.
            module.support_avx512bf16_for_cpu = False
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise ValueError("This 4-bit model has run on the CPU, which repacked its weights. Load it afresh.")
        if hasattr(getattr(module, "state", None), "threshold"):
            # 8-bit outlier columns are chosen over the whole batch, which ties a score to its neighbours.
            module.state.threshold = 0.0
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, torch.nn.GELU("tanh"))  # The same function in one kernel.
    model.eval()
