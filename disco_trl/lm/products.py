"""Multiply a few rows by a large matrix on every core of a CPU.

BLAS shares a product among threads by its rows, so while decoding, a second core adds little. As a batch of products
with slices of the matrix, each core streams its own slice.
"""

import math

import torch
from torch import Tensor, nn

_FEW_ROWS, _LARGE = 256, 1 << 17


def sliced(inputs: Tensor, weight: Tensor, parts: int, out: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T`, as `(parts, rows, outputs // parts)`."""
    return torch.bmm(inputs.expand(parts, -1, -1), weight.unflatten(0, (parts, -1)).mT, out=out)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    parts, rows = math.gcd(len(weight), torch.get_num_threads()), inputs.shape[:-1].numel()
    worthwhile = parts > 1 and 0 < rows <= _FEW_ROWS and weight.numel() >= _LARGE
    if not (worthwhile and weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")):
        return nn.functional.linear(inputs, weight, bias)
    outputs = sliced(inputs.reshape(rows, -1), weight, parts).transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)
