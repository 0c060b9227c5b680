"""One way to call any transformers language model, and what we know of its shape."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..scorers.models import embedding_rows
from .prompts import Ids
from .weights import is_four_bit


@dataclass(frozen=True)
class Shortcuts:
    """What a model may skip. With all off, every number comes from its own forward pass on unshared rows.

    Attributes:
        head: Take the states before the output layer, and apply that layer ourselves in chunks.
        share: Score each distinct prefix once, through a tree-shaped mask or a shared encoder pass.
        cache: Decode with the model's cache.
        branch: Decode the samples of a long prompt against one copy of its cache.
        merge: Decode with LoRA merged into copies of its layers.
        spread: Share each of the decoder's products among a CPU's cores.
        static: Decode with a fixed cache, replayed as a CUDA graph on a GPU.
        autocast: The reduced precision to compute in.
    """

    head: bool = False
    share: bool = False
    cache: bool = False
    branch: bool = False
    merge: bool = False
    spread: bool = False
    static: bool = False
    autocast: torch.dtype | None = None


class Network:
    """A transformers model, bare or with adapters."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.base = (
            model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
        )
        if not (hasattr(self.base, "can_generate") and self.base.can_generate()):
            raise TypeError(f"{type(self.base).__name__} is not a causal or encoder-decoder language model.")
        self.config = (
            self.base.config.get_text_config() if not self.base.config.is_encoder_decoder else self.base.config
        )
        self.is_encoder_decoder = bool(self.base.config.is_encoder_decoder)
        self.accepts = set(inspect.signature(self.base.forward).parameters)
        # transformers 5.27 renames `past_key_values`, and state-space models have their own name for it.
        self.cache_name = next((n for n in ("cache", "cache_params") if n in self.accepts), "past_key_values")
        self.vocabulary = embedding_rows(self.base)
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)
        if self.context is not None and self.context <= 0:
            self.context = None

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def is_float32(self) -> bool:
        return self.base.dtype == torch.float32 and not getattr(self.base, "is_quantized", False)

    @property
    def computes_in_float32(self) -> bool:
        """4-bit layers round only their weights, which are the same in every pass."""
        four_bit = {module.compute_dtype for module in self.base.modules() if is_four_bit(module)}
        return self.is_float32 or (self.base.dtype == torch.float32 and four_bit == {torch.float32})

    @property
    def decoder_start(self) -> int:
        for source in (self.base.generation_config, self.config):
            if getattr(source, "decoder_start_token_id", None) is not None:
                return source.decoder_start_token_id
        raise ValueError("This encoder-decoder model has no decoder_start_token_id in its config.")

    @cached_property
    def reach(self) -> int:
        """The longest row in which every token sees all earlier ones; 0 if some layer ignores our masks."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if getattr(self.base, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
            return 0
        windows = [getattr(self.config, name, None) for name in ("sliding_window", "window_size")]
        # Positions may repeat along a row, so the context bounds it only where the model stores a causal mask.
        masks = [buffer.shape[-1] for buffer in self.base.buffers() if buffer.shape[-2:] == (self.context,) * 2]
        return min(limit for limit in (*windows, *masks, 10**9) if limit)

    def bytes_per_token(self, widths: int) -> int:
        """The memory that `widths` hidden vectors in every layer take."""
        layers = getattr(self.config, "num_hidden_layers", 12) * (2 if self.is_encoder_decoder else 1)
        return widths * layers * self.config.hidden_size * (4 if self.base.dtype == torch.float32 else 2)

    @property
    def cache_bytes(self) -> int:
        """The memory of one token's keys and values."""
        heads = getattr(self.config, "num_attention_heads", 1)
        return self.bytes_per_token(2) * (getattr(self.config, "num_key_value_heads", None) or heads) // heads

    @property
    def memory_budget(self) -> int:
        """The bytes that one chunk's activations or cache may take."""
        if self.device.type == "cuda":
            return min(torch.cuda.get_device_properties(self.device).total_memory // 8, 4 << 30)
        return 512 << 20

    def __call__(self, skip_head: bool, through: Any = None, **inputs: Any) -> tuple[Tensor, Any]:
        """The logits, or with `skip_head` the output layer's input, and the cache if `use_cache` was given.

        `through` is the model's distributed wrapper, which must see every pass that is differentiated.
        """
        if "position_ids" not in self.accepts:
            inputs.pop("position_ids", None)
        if "logits_to_keep" not in self.accepts:
            inputs.pop("logits_to_keep", None)
        if (cache := inputs.pop("cache", None)) is not None:
            inputs[self.cache_name] = cache
        inputs.setdefault("use_cache", False)
        if getattr(self.config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # The balancing loss is unused, and fails on a tree-shaped mask.
        taken: list[Tensor] = []

        def take(module: Any, arguments: tuple) -> tuple:
            taken.append(arguments[0])
            return (arguments[0][..., :0, :], *arguments[1:])

        hook = self.base.get_output_embeddings().register_forward_pre_hook(take) if skip_head else None
        try:
            output = (self.model if through is None else through)(**inputs)
        finally:
            if hook is not None:
                hook.remove()
        return taken[0] if skip_head else output.logits, output[self.cache_name] if inputs["use_cache"] else None

    def padded(self, rows: list[Ids], left: bool = False) -> tuple[Tensor, Tensor]:
        """Ids and mask on the device. Padding is id 0, which every embedding table has; masks come from lengths."""
        width = max(map(len, rows))
        ids = [(0,) * (width - len(row)) + row if left else row + (0,) * (width - len(row)) for row in rows]
        mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
        return torch.tensor(ids, device=self.device), (mask.flip(1) if left else mask).long().to(self.device)

    def additive(self, visible: Tensor) -> Tensor:
        """A boolean attention mask in the form that both eager and SDPA attention take."""
        device = self.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.base.dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
