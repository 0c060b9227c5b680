"""Run one model with other weights: an earlier copy of those being trained, or its adapters merged."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from .modules import modules_of, with_forwards
from .products import linear

DENSE = (nn.Linear, Conv1D)


class Snapshot:
    """A copy of the trainable weights alone.

    Swapped in, it turns the policy back into what it was, whatever is trained: any adapter, biases or all weights.
    """

    def __init__(self, model: nn.Module) -> None:
        # Sharding replaces parameters, so they are found again through their modules. Tied ones share a copy.
        self.owners: list[tuple[nn.Module, str, int]] = []
        self.tensors: list[Tensor] = []
        index: dict[int, int] = {}
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    if index.setdefault(id(parameter), len(index)) == len(self.tensors):
                        self.tensors.append(parameter.detach().clone())
                    self.owners.append((module, name, index[id(parameter)]))
        self._idle = [
            layer for layer in _plain_lora(model) if not any(b.weight.any() for _, b, _ in adapter_factors(layer))
        ]

    def load(self, tensors: list[Tensor]) -> None:
        self.tensors, self._idle = list(tensors), []

    @contextmanager
    def applied(self, bypass: bool = True) -> Iterator[None]:
        """With `bypass`, LoRA layers that added nothing at the time are skipped."""
        swapped = []
        try:
            for module, name, index in self.owners:
                parameter = getattr(module, name)
                swapped.append((parameter, parameter.data))
                self.tensors[index] = self.tensors[index].to(parameter.device)
                parameter.data = self.tensors[index].to(parameter.dtype)
            with with_forwards({layer: layer.base_layer for layer in self._idle if bypass}):
                yield
        finally:
            for parameter, data in reversed(swapped):
                parameter.data = data


class MergedAdapters:
    """Dense copies of LoRA layers for decoding: one multiplication instead of three, and no drift in the base.

    Only float32 copies take in their adapters. In half precision, a small update would round away.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._kept: dict[nn.Module, Tensor] = {}
        self._dense: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def layers(self, dtype: torch.dtype | None) -> list[Any]:
        """Those worth copying, under autocast to `dtype`, with their adapters as they stand."""
        return [layer for layer in self.summed() if is_four_bit(layer.base_layer) or _is_float32(layer, dtype)]

    def summed(self) -> list[Any]:
        """The LoRA layers on a base that `matrix` can read."""
        return [
            layer
            for layer in _plain_lora(self.model)
            if (type(layer) is LoraLinear and type(layer.base_layer) in DENSE)
            # On a CPU, 4-bit layers would be dequantized at every token. A GPU's memory is worth more than that time.
            or (is_four_bit(layer.base_layer) and layer.base_layer.weight.is_cpu)
        ]

    @property
    def size(self) -> int:
        return sum(layer.in_features * layer.out_features for layer in self.layers(None))

    def unpacked(self, dtype: torch.dtype | None) -> AbstractContextManager:
        """A CPU's 4-bit layers use dense copies, which are kept. Otherwise, every pass would unpack them."""
        bases = (layer.base_layer for layer in self.layers(dtype) if is_four_bit(layer.base_layer))
        return with_forwards(
            {
                base: partial(_unpacked, weight=self.matrix(base).to(dtype or base.compute_dtype), bias=base.bias)
                for base in bases
            }
        )

    def matrix(self, base: Any) -> Tensor:
        """A dense or 4-bit layer's, `(outputs, inputs)`."""
        if not is_four_bit(base):
            return _matrix(base)
        if base not in self._dense or self._dense[base][0] is not base.weight:  # Merging replaces the weight.
            self._dense[base] = base.weight, _matrix(base)
        return self._dense[base][1]

    @contextmanager
    def applied(self, dtype: torch.dtype | None, keep: bool) -> Iterator[None]:
        """With `keep`, the copies stay at one address between calls, as a CUDA graph needs."""
        forwards = {}
        for layer in self.layers(dtype):
            base = layer.base_layer
            if "forward" in vars(layer) and getattr(layer.forward, "func", None) is not _lora:
                continue  # Bypassed by a snapshot, or hooked by Accelerate.
            if not _is_float32(layer, dtype):
                continue
            weight = self.matrix(base)
            kept = self._kept.get(layer) if keep else None
            reusable = kept is not None and kept.device == weight.device
            merged = self._kept[layer].copy_(weight) if reusable else weight.to(torch.float32, copy=True)
            with torch.autocast(weight.device.type, enabled=False):
                for a, b, scaling in adapter_factors(layer):
                    merged.addmm_(b.weight.float(), a.weight.float(), alpha=scaling)
            if keep:
                self._kept[layer] = merged
            forwards[layer] = partial(linear, weight=merged, bias=base.bias)
        with with_forwards(forwards):
            yield


def _is_float32(layer: Any, autocast: torch.dtype | None) -> bool:
    base = layer.base_layer
    dtypes = {base.compute_dtype, base.weight.quant_state.dtype} if is_four_bit(base) else {base.weight.dtype}
    return autocast is None and dtypes == {torch.float32}


def _unpacked(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(inputs.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)).to(inputs.dtype)


def fusable(model: nn.Module) -> dict[nn.Module, Callable]:
    """The layers that make several passes over their widest tensor where one would do, each with a better `forward`."""
    forwards: dict[nn.Module, Callable] = {
        module: partial(nn.functional.gelu, approximate="tanh")
        for module in modules_of(model)
        if type(module) is NewGELUActivation
    }
    for layer in _plain_lora(model):
        if type(layer).__name__ in ("Linear", "Linear4bit"):
            forwards[layer] = partial(_lora, layer, adapter_factors(layer))
    return {module: forward for module, forward in forwards.items() if "forward" not in vars(module)}


def fused(model: nn.Module) -> AbstractContextManager:
    return with_forwards(fusable(model))


def fused_factors(layer: nn.Module) -> list[tuple[nn.Linear, nn.Linear, float]]:
    """A, B and the scaling of each adapter, if this is a LoRA layer and `fused` is in force."""
    forward = vars(layer).get("forward")
    return forward.args[1] if isinstance(forward, partial) and forward.func is _lora else []


def _lora(layer: Any, factors: list[tuple[nn.Linear, nn.Linear, float]], inputs: Tensor) -> Tensor:
    mixed = any(a.weight.dtype != inputs.dtype for a, *_ in factors)
    if inputs.dim() < 2 or (mixed and not torch.is_autocast_enabled(inputs.device.type)):
        return type(layer).forward(layer, inputs)
    outputs = layer.base_layer(inputs)
    rows, sums = inputs.flatten(0, -2), outputs.flatten(0, -2)
    for a, b, scaling in factors:
        sums = torch.addmm(sums, a(rows) * scaling, b.weight.T)
    return sums.to(outputs.dtype).view(outputs.shape)


def spread_over_cores(model: nn.Module) -> AbstractContextManager:
    """Plain layers use `products.linear` for a while."""

    def forward(layer: Any, inputs: Tensor) -> Tensor:
        return linear(inputs, _matrix(layer), layer.bias)

    plain = (module for module in modules_of(model) if type(module) in DENSE and "forward" not in vars(module))
    return with_forwards({layer: partial(forward, layer) for layer in plain})


def is_four_bit(layer: Any) -> bool:
    return hasattr(layer, "compute_dtype") and type(layer.weight).__name__ == "Params4bit"


def _matrix(layer: Any) -> Tensor:
    """`(outputs, inputs)`."""
    if is_four_bit(layer):
        return dequantize_bnb_weight(layer.weight)
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _plain_lora(model: nn.Module) -> list[Any]:
    """The layers that add exactly scaling·B·A·x to their base layer."""
    layers: list[Any] = [module for module in modules_of(model) if isinstance(module, LoraLayer)]
    return [
        layer
        for layer in layers
        if layer.lora_A
        and not (layer.lora_variant or layer.merged or layer.disable_adapters or any(layer.lora_bias.values()))
        and type(layer).__name__.startswith("Linear")
    ]


def adapter_factors(layer: Any) -> list[tuple[nn.Linear, nn.Linear, float]]:
    return [(layer.lora_A[n], layer.lora_B[n], layer.scaling[n]) for n in layer.active_adapters if n in layer.lora_A]


class OtherAdapter:
    """Activates another of the model's adapters for a while, and leaves every `requires_grad` flag as it was."""

    def __init__(self, model: Any, name: str) -> None:
        if name in model.active_adapters:
            raise ValueError(f"Adapter {name!r} is being trained, so it cannot be the reference too.")
        self.model, self.name, self.start = model, name, Snapshot(model)

    @contextmanager
    def applied(self) -> Iterator[None]:
        active, flags = self.model.active_adapters, [(p, p.requires_grad) for p in self.model.parameters()]
        try:
            self.model.base_model.set_adapter(self.name)
            # Trained biases belong to no adapter.
            with self.start.applied(bypass=False):
                yield
        finally:
            self.model.base_model.set_adapter(active if len(active) > 1 else active[0])
            for parameter, flag in flags:
                parameter.requires_grad_(flag)
