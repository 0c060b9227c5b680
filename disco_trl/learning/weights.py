"""Copy the weights that are being trained, and go back to a copy."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..devices import gpu_module
from ..lm.modules import parameters_of

# A copy of up to this share of a GPU's memory stays there. Fetching it would wait once for each tensor.
_SMALL = 1 / 64


class TrainedWeights:
    """This process's part of them. Sharding replaces parameters, so they are looked up at each use.

    Args:
        model: The policy's network.
        restorable: False under DeepSpeed, which steps master copies of its own and would overwrite ours.
    """

    def __init__(self, model: nn.Module, restorable: bool = True) -> None:
        self.model = model
        self.restorable = restorable

    def copy(self) -> list[Tensor]:
        """On the host, unless they are small. Empty if they could not be restored."""
        tensors = self._tensors() if self.restorable else []
        room = gpu.mem_get_info(tensors[0].device)[1] if tensors and (gpu := gpu_module(tensors[0].device)) else 0
        small = sum(tensor.nbytes for tensor in tensors) <= _SMALL * room
        return [tensor.clone() if small else tensor.to("cpu", copy=True) for tensor in tensors]

    def restore(self, earlier: list[Tensor], keep: float = 0.0) -> None:
        """Go back to a copy, or with `keep`, retain that share of the change since."""
        for tensor, value in zip(self._tensors(), earlier, strict=True):
            tensor.copy_(value.to(tensor.device).lerp(tensor, keep) if keep else value)

    def are_finite(self) -> bool:
        return bool(torch.nn.utils.get_total_norm(self._tensors()).isfinite())

    def _tensors(self) -> list[Tensor]:
        trained = (parameter.data for parameter in parameters_of(self.model) if parameter.requires_grad)
        return [data.to_local() if hasattr(data, "to_local") else data for data in trained]


def drop_momentum(optimizer: Optimizer) -> None:
    for state in optimizer.state.values():
        if "exp_avg" in state:
            state["exp_avg"].zero_()
