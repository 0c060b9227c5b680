"""The states that predict given completions, one chunk at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..devices import gpu_module
from ..maths.groups import index_of
from .network import Network, Shortcuts
from .packing import Row, chunked, pack
from .prompts import Ids


@dataclass(frozen=True)
class Chunk:
    """One forward pass. Token k is number `position[k]` of sample `sample[k]`, predicted at flat index `node[k]`."""

    rows: list[Row]
    tree: bool
    sample: Tensor
    position: Tensor
    node: Tensor

    @property
    def at(self) -> tuple[Tensor, Tensor]:
        """Picks its tokens from a `(samples, tokens)` tensor."""
        return self.sample, self.position


def plan_chunks(
    network: Network, shortcuts: Shortcuts, prompts: list[Ids], completions: list[Ids], max_tokens: int
) -> list[Chunk]:
    width = 0
    if network.is_encoder_decoder:
        sources, inputs = prompts, [(network.decoder_start, *ids[:-1]) for ids in completions]
    else:
        sources, inputs = [()] * len(prompts), [a + b[:-1] for a, b in zip(prompts, completions, strict=True)]
        longest = max(map(len, inputs))
        if shortcuts.share and longest <= network.reach:
            # On a GPU, a row that exceeds `max_tokens` may not fit.
            widest = longest if gpu_module(network.device) else 2 * longest - 1
            # Attention grows with the square of a row's width, so rows are just wide enough to share a prompt well.
            width = min(max(128, longest + max(map(len, prompts))), max(max_tokens, widest), network.reach)
    chunks = []
    for rows in chunked(pack(sources, inputs, list(map(len, completions)), width), max_tokens):
        stride = max(len(row.tokens) for row in rows)
        paths = [(sample, path, index * stride) for index, row in enumerate(rows) for sample, path in row.paths.items()]
        node, order = torch.tensor([offset + node for _, path, offset in paths for node in path]).sort(stable=True)
        sample = torch.tensor([sample for sample, path, _ in paths for _ in path])
        position = torch.tensor([position for _, path, _ in paths for position in range(len(path))])
        chunks.append(Chunk(rows, width > 0, sample[order], position[order], node))
    return chunks


def chunk_states(
    network: Network, shortcuts: Shortcuts, chunk: Chunk, through: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """The chunk's distinct states, and each token's row among those."""
    outputs, _ = network(shortcuts.head, through, **_inputs(network, shortcuts, chunk))
    used, node = chunk.node.unique_consecutive(return_inverse=True)
    return outputs.flatten(0, 1)[used.to(outputs.device)], node


def _inputs(network: Network, shortcuts: Shortcuts, chunk: Chunk) -> dict[str, Tensor | BaseModelOutput]:
    ids, mask = network.padded([tuple(row.tokens) for row in chunk.rows])
    if network.is_encoder_decoder:
        if not shortcuts.share:
            source, source_mask = network.padded([row.source for row in chunk.rows])
            return {"input_ids": source, "attention_mask": source_mask, "decoder_input_ids": ids}
        index, distinct = index_of(row.source for row in chunk.rows)
        source, source_mask = network.padded(distinct)
        encoded = network.base.get_encoder()(input_ids=source, attention_mask=source_mask).last_hidden_state
        shared = BaseModelOutput(last_hidden_state=encoded[index])
        return {"encoder_outputs": shared, "attention_mask": source_mask[index], "decoder_input_ids": ids}
    if not chunk.tree:
        # No token sees padding on its right, so this is exact for every causal architecture.
        return {"input_ids": ids, "attention_mask": torch.ones_like(mask)}
    depths, _ = network.padded([tuple(row.depths) for row in chunk.rows])
    ends, _ = network.padded([tuple(row.ends) for row in chunk.rows])
    index = torch.arange(ids.shape[1], device=ids.device)
    visible = (index <= index[:, None]) & (index[:, None] < ends[:, None, :]) | (index == index[:, None])
    return {"input_ids": ids, "position_ids": depths, "attention_mask": network.additive(visible[:, None])}
