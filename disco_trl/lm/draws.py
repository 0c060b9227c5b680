"""Draw tokens by inverse CDF in two levels, a block and then a token in it, which reads the vocabulary only once.

`masses` is `(parts, nodes, size)`: token k is entry `k % size` of part `k // size`. `node` gives each draw's row.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK, _SMALL_BLOCK = 256, 32


def draw_one(masses: Tensor, node: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each pair of `uniforms`, its mass, and each node's total mass."""
    size = masses.shape[2]
    whole = size - size % _BLOCK
    blocks = masses[..., :whole].unflatten(2, (whole // _BLOCK, _BLOCK)).sum(3)
    blocks = torch.cat([blocks, masses[..., whole:].sum(2, keepdim=True)], 2).transpose(0, 1)
    block = _draw(blocks.flatten(1)[node], uniforms[:, :1])
    part, start = block // blocks.shape[2], block % blocks.shape[2] * _BLOCK
    candidates = start + torch.arange(_BLOCK, device=node.device)
    inside = masses[part, node[:, None], candidates.clamp(max=size - 1)].masked_fill(candidates >= size, 0)
    chosen = _draw(inside, uniforms[:, 1:])
    return (part * size + start + chosen)[:, 0], inside.gather(1, chosen)[:, 0], blocks.sum((1, 2))


def draw_evenly(masses: Tensor, node: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each offset in [0, 1), `count` tokens at equal steps of mass; and each node's total mass.

    A token's expected share of the draws is its share of the mass, and its count is never off by a whole draw.
    """
    size = masses.shape[2]
    blocks = (pad(masses, (0, -size % _SMALL_BLOCK)) if size % _SMALL_BLOCK else masses).unflatten(
        2, (-1, _SMALL_BLOCK)
    )
    edges = blocks.sum(3).transpose(0, 1).flatten(1).cumsum(1)
    own = edges[node]
    points = (torch.arange(1, count + 1, device=node.device) - offsets[:, None]) / count * own[:, -1:]
    block = torch.searchsorted(own, points)
    part, place = block // blocks.shape[2], block % blocks.shape[2]
    inside = blocks[part, node[:, None], place].cumsum(2)
    chosen = (inside < inside[..., -1:] - (own.gather(1, block) - points)[..., None]).sum(2)
    return part * size + place * _SMALL_BLOCK + chosen, edges[:, -1]


def _draw(masses: Tensor, uniforms: Tensor) -> Tensor:
    """An index per row, in proportion to its mass. Uniforms lie in [0, 1), so a zero mass is never drawn."""
    totals = masses.to(uniforms.dtype).cumsum(1)
    return torch.searchsorted(totals, (1 - uniforms) * totals[:, -1:]).clamp(max=masses.shape[1] - 1)
