"""What differs between a GPU and the host."""

from types import ModuleType

import torch


def gpu_module(device: torch.device) -> ModuleType | None:
    """`torch.cuda`, or its like for another backend with CUDA's graphs, streams and allocator. Otherwise None."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "CUDAGraph") else None
