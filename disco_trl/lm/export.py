"""What a policy is outside this package: its generation config, and a plain model with its adapter merged in."""

import copy
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft.utils.integrations import dequantize_bnb_weight
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .adapters import SavedAdapter, active_adapters, save_active
from .kinds import Model
from .model import LanguageModel
from .network import Network

# Settings that change no probability.
_KEPT = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache", "cache_implementation", "cache_config")
# `generate` fills what a config leaves unset from the loaded model's, which for an adapter is its base's.
_NEUTRAL = {
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), 0.0),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale"), 1.0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), ()),
}


def generation_config(lm: LanguageModel, own: GenerationConfig) -> GenerationConfig:
    """Settings under which `generate` draws what `lm` does. It also stops at the model's `own` end tokens."""
    ends = getattr(lm.network.config, "eos_token_id", None) if own.eos_token_id is None else own.eos_token_id
    listed = [ends] if isinstance(ends, int) else list(ends or ())
    added = [token for token in lm.stop_ids if token not in listed]
    return GenerationConfig(
        **{name: getattr(own, name, None) for name in _KEPT},
        **{name: value for name, value in _NEUTRAL.items() if getattr(own, name, None) is not None},
        do_sample=True,
        num_beams=1,
        temperature=float(lm.temperature),
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        max_new_tokens=lm.max_new_tokens,
        eos_token_id=listed + added if added else ends,
    )


def on_plain_copy(saved: SavedAdapter, model: Model, dtype: torch.dtype) -> Model:
    """The adapter on a new, unquantized copy of `model`'s base, on the CPU."""
    base = Network(model).base
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = type(base)._from_config(copy.deepcopy(config), attn_implementation="eager")
    state, copies = {}, {}
    for path in skeleton.state_dict():
        parent, _, attribute = path.rpartition(".")
        source = base.get_submodule(parent)
        source = getattr(source, "original_module", source)
        source = source.get_base_layer() if hasattr(source, "get_base_layer") else source
        value = getattr(source, attribute)
        if (key := id(value)) not in copies:
            # Not PEFT's `dequantize_module_weight`: on a CPU it breaks the 8-bit layer that it reads.
            if type(value).__name__ in ("Params4bit", "Int8Params"):
                value = dequantize_bnb_weight(value, getattr(source, "state", None))
            # bitsandbytes turns GPT-2's Conv1D into a Linear, whose weight is the transpose.
            transposed = isinstance(skeleton.get_submodule(parent), Conv1D) and not isinstance(source, Conv1D)
            value = (value.detach().t() if transposed else value.detach()).contiguous()
            copies[key] = value.to("cpu", dtype if value.is_floating_point() else None, copy=True)
        state[path] = copies[key]
    dense = type(base).from_pretrained(None, config=config, state_dict=state, dtype=dtype, **cpu_attention(base))
    dense.generation_config = copy.deepcopy(base.generation_config)
    for adapter in saved.configs.values():
        if isinstance(getattr(adapter, "init_lora_weights", None), str):
            adapter.init_lora_weights = True  # PiSSA and its kin have already changed the base weights.
        if getattr(adapter, "layer_replication", None):
            adapter.layer_replication = None  # The base already has the copies.
    return saved.attach(dense)


def cpu_attention(base: PreTrainedModel) -> dict[str, str]:
    """Flash attention needs a GPU. The eager kind computes the same, with any soft cap."""
    return {"attn_implementation": "sdpa" if base.config._attn_implementation == "sdpa" else "eager"}


def merged_model(model: Model, dtype: torch.dtype) -> Model:
    """A new, unquantized model on the CPU that computes what `model` does with its active adapters.

    Merging into quantized weights would round most of the update away.
    """
    with TemporaryDirectory() as folder:
        selected = {"selected_adapters": active_adapters(model)} if hasattr(model, "get_base_model") else {}
        # Not `state_dict`, which has FSDP shard the weights again.
        tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
        state = {name.replace("._checkpoint_wrapped_module", ""): tensor.detach() for name, tensor in tensors}
        model.save_pretrained(folder, state_dict=state, **selected)
        save_active(model, Path(folder))
        adapted = on_plain_copy(SavedAdapter(folder, {}), model, dtype)
    # An update to one use of a tied table must not reach the others.
    seen: set[int] = set()
    for layer in adapted.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                setattr(layer, name, torch.nn.Parameter(weight.detach().clone()))
            seen.add(weight.data_ptr())
    was_tied = getattr(adapted.config, "tie_word_embeddings", False)
    try:
        merged = adapted.merge_and_unload(adapter_names=adapted.active_adapters)
    except NotImplementedError as error:
        raise ValueError(f"PEFT cannot merge this kind of adapter ({error}). Use save_model.") from error
    if was_tied:
        _tie_if_equal(merged)
    return merged


def _tie_if_equal(model: Model) -> None:
    model.config.tie_word_embeddings = True  # PEFT turns it off on seeing two copies, equal or not.
    tied, get = model.all_tied_weights_keys, model.get_parameter
    if all(torch.equal(get(follower), get(leader)) for follower, leader in tied.items()):
        for follower, leader in tied.items():
            parent, _, name = follower.rpartition(".")
            setattr(model.get_submodule(parent), name, get(leader))
    # T5 reads this flag as one that scales its outputs. transformers does not tie tables that differ in the file.
    elif not hasattr(model.config, "scale_decoder_outputs"):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
