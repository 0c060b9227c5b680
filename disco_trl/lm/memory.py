"""How many rows and tokens a model may take at once, from its shape and from the memory that is free."""

import gc
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from ..devices import gpu_module
from ..scorers.models import unplaced_bytes
from .network import Network
from .static import StaticStepper, static_shape

# A CPU's budget and limits are set by what its caches favour. On a GPU, more than these gains no speed.
_HOST_BUDGET, _HOST_ROWS, _HOST_TOKENS = 512 << 20, 256, 2048
_GPU_ROWS, _GPU_TOKENS = 2048, 32768
# The rest is for fragmentation, libraries' workspaces and scorers.
_USABLE = 0.85
# The rows of logits that a head makes at once.
_LOGIT_ROWS = 2048
# The bytes of one token's options, as the reference's pass draws them and as the backward pass weighs them.
_OPTIONS = {False: 64 << 10, True: 8 << 10}
_RETRIES = 6


@dataclass(frozen=True)
class Sizes:
    """The bytes that a model needs, by its shape. They err on the high side.

    Attributes:
        layers: With an encoder's.
        hidden: The width of the residual stream.
        cache: One token's keys and values, in all layers.
        layer: What one layer keeps of one token for the backward pass.
        attention: What it keeps in addition for each token that this one could attend to.
        logits: One token's, in all their forms.
    """

    layers: int
    hidden: int
    cache: int
    layer: int
    attention: int
    logits: int

    @classmethod
    def of(cls, network: Network, autocast: torch.dtype | None) -> Sizes:
        config, size = network.config, (autocast or network.base.dtype).itemsize

        def setting(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int)), 0)

        hidden, heads = config.hidden_size, setting("num_attention_heads") or 1
        layers = (setting("num_hidden_layers") or 12) * (2 if network.is_encoder_decoder else 1)
        head = setting("head_dim", "d_kv") or hidden // heads
        inner = setting("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "d_ff") or 4 * hidden
        inner *= setting("num_experts_per_tok") or 1
        layer = 16 * hidden + size * (3 * hidden + 5 * heads * head + 4 * inner)
        if hasattr(network.model, "peft_config"):
            layer += 4 * (6 * hidden + inner)  # Each adapter keeps its own float32 copy of its input.
        attention = size + (heads * (4 + 2 * size) if config._attn_implementation == "eager" else 0)
        cache = 2 * layers * (setting("num_key_value_heads") or heads) * head * size
        return cls(layers, hidden, cache, layer, attention, 12 * network.vocabulary)

    def token(self, width: int, backward: bool, checkpointed: bool = False) -> int:
        """One token of a pass over rows of this width, without its logits."""
        layer = self.layer + self.attention * width
        if not backward:
            return layer
        return 4 * self.hidden * self.layers + 2 * layer if checkpointed else (self.layers + 1) * layer

    def row(self, prompt: int, length: int, each: int) -> int:
        """One sample that is being decoded, with its share of the pass over its prompt."""
        rounded = static_shape(1, length)[1]
        # Caches have room to spare, and attention widens one layer's keys and values at a time.
        held = rounded * (self.cache * 5 // 4 + 8 * self.hidden)
        return held + prompt * (self.cache + self.token(prompt, False)) // each + self.logits


class Memory:
    """The plan for one model, which all its variants share.

    Attributes:
        budget: The bytes for one chunk's activations. The decoder's cache, which a graph keeps, has as many again.
        free: What the GPU had for them when the plan was made. None on a CPU.
        shrunk: Whether the plan has proved too large.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.shrunk = False
        self.plan(None)

    def plan(self, autocast: torch.dtype | None, trained_copies: int = 0, free: int | None = None) -> None:
        """Plan again.

        Args:
            autocast: The reduced precision that the model computes in.
            trained_copies: How many copies of the trainable weights are yet to be made, for gradients and Adam.
            free: Plan for a GPU with this many bytes free, and not for the model's own device.
        """
        network = self.network
        self.sizes, self.free = Sizes.of(network, autocast), self._free() if free is None else free
        if self.free is None:
            self.budget = _HOST_BUDGET
            return
        weights = list(network.model.parameters())
        reserved = trained_copies * sum(weight.nbytes for weight in weights if weight.requires_grad)
        if autocast is not None:  # The backward pass keeps their casts.
            reserved += sum(weight.nbytes // 2 for weight in weights if weight.dtype == torch.float32)
        reserved += 6 * network.vocabulary * self.sizes.hidden  # The output layer, centred.
        share = max(self.free - reserved - unplaced_bytes(), self.free // 8, 8) * _USABLE / 2
        # In steps of 9%, so that small changes in what is free leave the chunks as they were.
        budget = int(2 ** (math.floor(8 * math.log2(share)) / 8))
        self.budget = min(self.budget, budget) if self.shrunk else budget

    @property
    def spare(self) -> int:
        """The bytes that a shortcut may keep."""
        return self.budget if self.free is None else self.budget // 8

    def tokens(self, width: int, backward: bool, whole_logits: bool) -> int:
        """The most in one pass over rows of this width. With `whole_logits`, the model makes those of every token."""
        sizes = self.sizes
        if self.free is None:
            each = 40 * sizes.layers * sizes.hidden * self.network.base.dtype.itemsize + sizes.logits * whole_logits
            return min(max(256, self.budget // each), _HOST_TOKENS)
        each = sizes.token(width, backward, backward and self.checkpoints(width)) + _OPTIONS[backward]
        tokens = self.budget // (each + sizes.logits)
        if tokens > _LOGIT_ROWS and not whole_logits:
            tokens = (self.budget - _LOGIT_ROWS * sizes.logits) // each
        return min(max(1, tokens), _GPU_TOKENS)

    def checkpoints(self, width: int) -> bool:
        """Whether the backward pass over one row of this width fits only if it computes activations again."""
        if self.free is None or not getattr(self.network.base, "supports_gradient_checkpointing", False):
            return False
        return width * (self.sizes.token(width, True) + self.sizes.logits) > self.budget

    def rows(self, prompt: int, length: int, each: int) -> int:
        """The most samples to decode at once, about `each` to a prompt, if each caches `length` tokens."""
        sizes = self.sizes
        if self.free is None:  # A wide batch is worth more to the decoder than a CPU's caches are.
            return min(max(8, 3 * self.budget // (sizes.cache * length + 8 * self.network.vocabulary)), _HOST_ROWS)
        rows = self.budget // sizes.row(prompt, length, each)
        return min(max(1, rows if rows >= each else self.budget // sizes.row(prompt, length, max(1, rows))), _GPU_ROWS)

    def retrying[Result](self, work: Callable[[], Result], size: int) -> Result:
        """Do `work`, again with half the budget whenever the device runs out. Unchunked, it needs `size` bytes."""
        before = self.budget, self.shrunk
        try:
            for _ in range(0 if self.free is None else _RETRIES):
                with suppress(torch.OutOfMemoryError):  # Leaving this drops the error, and the tensors that it holds.
                    return work()
                self.budget, self.shrunk = max(1, min(self.budget, size) // 2), True
                StaticStepper.release_all()
                gc.collect()
                warnings.warn("The device ran out of memory, so the work goes on in smaller chunks.", stacklevel=3)
            return work()
        except torch.OutOfMemoryError as error:
            self.budget, self.shrunk = before
            error.add_note("Smaller chunks did not help. Use shorter texts, an adapter, or a quantized model.")
            raise

    def _free(self) -> int | None:
        """On the fullest of the model's GPUs, with what torch's allocator holds unused."""
        devices = {weight.device for weight in self.network.model.parameters()}
        found = [
            gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.memory_allocated(device)
            for device in devices
            if (gpu := gpu_module(device))
        ]
        return min(found, default=None)
