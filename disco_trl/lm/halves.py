"""Half-precision copies of weights for a CUDA graph, which would otherwise cast them again at every token."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .modules import modules_of, with_forwards
from .network import Network
from .weights import DENSE, fused_factors, is_four_bit


class HalfCopies:
    """They stay at one address, and are filled afresh at each use, so they serve whatever weights are in the model."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._kept: dict[Tensor, Tensor] = {}

    def applied(self, room: int) -> AbstractContextManager:
        """For fused LoRA layers and, under autocast, for plain float32 layers if their copies fit in `room` bytes."""
        network, dtype = self.network, self.network.compute_dtype
        if dtype == torch.float32:
            return with_forwards({})
        kept, used = self._kept, []

        def copy(weight: Tensor) -> Tensor:
            if weight not in kept or (kept[weight].dtype, kept[weight].device) != (dtype, weight.device):
                kept[weight] = torch.empty_like(weight, dtype=dtype)
            used.append(weight)
            return kept[weight]

        forwards: dict[nn.Module, Callable] = {}
        autocast, modules = torch.is_autocast_enabled(network.device.type), modules_of(network.model)
        skipped = set(modules_of(network.base.get_output_embeddings() or nn.Module()))
        for layer in modules:
            if len(factors := fused_factors(layer)) == 1 and layer not in skipped:
                (a, b, scaling), base = factors[0], layer.get_submodule("base_layer")
                if autocast or is_four_bit(base) or base.weight.dtype == dtype:
                    forwards[layer] = partial(_lora, base, scaling, down=copy(a.weight), up=copy(b.weight))
                    skipped |= {a, b}
        plain: list[Any] = [
            layer
            for layer in modules
            if autocast and type(layer) in DENSE and layer not in skipped and "forward" not in vars(layer)
            if layer.weight.dtype == torch.float32
        ]
        for layer in plain if sum(layer.weight.nbytes for layer in plain) // 2 <= room else ():
            weight, bias = copy(layer.weight), None if layer.bias is None else copy(layer.bias)
            weight = weight.T if isinstance(layer, Conv1D) else weight
            forwards[layer] = partial(nn.functional.linear, weight=weight, bias=bias)
        if used:
            torch._foreach_copy_([kept[weight] for weight in used], used)
        return with_forwards(forwards)


def _lora(base: nn.Module, scaling: float, inputs: Tensor, down: Tensor, up: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1]).to(down.dtype)
    return base(rows).addmm_(rows @ down.T, up.T, alpha=scaling).unflatten(0, inputs.shape[:-1])
