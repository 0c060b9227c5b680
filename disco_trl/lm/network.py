"""One way to call any transformers language model, and what we know of its shape."""

import inspect
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor

from ..devices import upload
from ..scorers.models import embedding_rows
from .kinds import Model
from .modules import modules_of
from .prompts import Ids
from .weights import is_four_bit


class ShortcutWarning(UserWarning):
    """A shortcut was given up. Results are right without it, but come more slowly."""


@dataclass(frozen=True)
class Shortcuts:
    """What a model may skip. With all off, every number comes from its own forward pass on unshared rows.

    Attributes:
        head: Take the states before the output layer, and apply that layer ourselves in chunks.
        share: Score each distinct prefix once, through a tree-shaped mask or a shared encoder pass.
        cache: Decode with the model's cache.
        branch: Decode the samples of a long prompt against one copy of its cache.
        merge: Decode with LoRA merged into float32 copies of its layers, and keep a CPU's 4-bit layers unpacked.
        fuse: Compute GELU, and add LoRA's part, in one kernel each.
        spread: Share each of the decoder's products among a CPU's cores.
        tape: On a CPU, look up the products that the decoder made, in the pass for the gradient.
        static: Decode with a fixed cache, replayed as a CUDA graph on a GPU.
        autocast: The reduced precision to compute in.
    """

    head: bool = False
    share: bool = False
    cache: bool = False
    branch: bool = False
    merge: bool = False
    fuse: bool = False
    spread: bool = False
    tape: bool = False
    static: bool = False
    autocast: torch.dtype | None = None

    def without(self, names: Iterable[str]) -> Shortcuts:
        """Also without those that build on them."""
        off: dict[str, Any] = dict.fromkeys(names, False)
        if "cache" in off:
            off.update(branch=False, tape=False, static=False)
        return replace(self, **off)


class Network:
    """A transformers model, bare or with adapters."""

    def __init__(self, model: Model) -> None:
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
        # State-space models, and those with code of their own, have other names for it.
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
    def compute_dtype(self) -> torch.dtype:
        """What products are computed in just now."""
        device = self.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.base.dtype

    @property
    def computes_in_float32(self) -> bool:
        return self.resolution(None) == torch.finfo(torch.float32).eps

    def resolution(self, autocast: torch.dtype | None) -> float:
        """The relative size of the last bit, in the coarsest arithmetic of a pass."""
        # 4-bit layers round only their weights, which are the same in every pass.
        four_bit = {module.compute_dtype for module in self.base.modules() if is_four_bit(module)}
        dtypes = {self.base.dtype, autocast or self.base.dtype, *four_bit}
        wrapped = autocast is None and "_original_forward" in vars(self.model)  # In Accelerate's own autocast.
        if wrapped or (getattr(self.base, "is_quantized", False) and not four_bit):
            dtypes.add(torch.bfloat16)
        if self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    def wiring(self) -> Hashable:
        """All that decides which code a pass runs: wrappers, hooks, and the state of each adapter."""
        found: list[Hashable] = [self.device, self.base.dtype, self.config._attn_implementation]
        for place, module in enumerate(modules_of(self.model)):
            if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks:
                found.append((place, *module._forward_hooks, *module._forward_pre_hooks))
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                scaling = getattr(module, "scaling", None)
                merged = getattr(module, "merged_adapters", ())
                scales = scaling.values() if isinstance(scaling, dict) else ()
                found.append((module.disable_adapters, tuple(module.active_adapters), tuple(merged), *scales))
        return tuple(found)

    def addresses(self) -> tuple[int, ...]:
        """Of the weights and buffers, and of any copies that stand in for them."""
        held: list[object] = []
        for module in modules_of(self.model):
            held += *module._parameters.values(), *module._buffers.values()
            if isinstance(forward := vars(module).get("forward"), partial):
                held += forward.keywords.values()
        return tuple(tensor.data_ptr() for tensor in held if isinstance(tensor, Tensor))

    @property
    def decoder_start(self) -> int:
        for source in (self.base.generation_config, self.config):
            if getattr(source, "decoder_start_token_id", None) is not None:
                return source.decoder_start_token_id
        raise ValueError("This encoder-decoder model has no decoder_start_token_id in its config.")

    @property
    def reach(self) -> int:
        """The longest row in which every token sees all earlier ones; 0 if some layer cannot follow our masks."""
        # These cannot be tried: FlashAttention indexes out of range by such a mask, which on CUDA ends the process,
        # and a model that counts positions along the row is wrong by little more than half precision rounds.
        follows = self.config._attn_implementation in ("eager", "sdpa") and "position_ids" in self.accepts
        return self._window if follows else 0

    @cached_property
    def _window(self) -> int:
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if getattr(self.base, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
            return 0
        windows = [getattr(self.config, name, None) for name in ("sliding_window", "window_size")]
        # Positions may repeat along a row, so the context bounds it only where the model stores a causal mask.
        masks = [buffer.shape[-1] for buffer in self.base.buffers() if buffer.shape[-2:] == (self.context,) * 2]
        return min(limit for limit in (*windows, *masks, 10**9) if limit)

    @property
    def checkpoints(self) -> bool:
        return any(vars(module).get("gradient_checkpointing") is True for module in modules_of(self.base))

    def enable_checkpointing(self) -> None:
        if not self.checkpoints:
            self.base.activation_checkpointing_enable({"use_reentrant": False})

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

        def take(module: torch.nn.Module, arguments: tuple) -> tuple:
            place = next(module.parameters(), arguments[0]).device  # A device map may put the layer elsewhere.
            taken.append(arguments[0] if place.type == "meta" else arguments[0].to(place))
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
        return upload(torch.tensor(ids), self.device), upload((mask.flip(1) if left else mask).long(), self.device)

    def additive(self, visible: Tensor) -> Tensor:
        """A boolean attention mask in the form that both eager and SDPA attention take."""
        dtype = self.compute_dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
