"""The states that predict given completions, one chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..devices import gpu_module, upload
from ..maths.groups import index_of
from .network import Network, Shortcuts
from .packing import chunked, pack
from .prompts import Ids

# Samples are packed in slabs of at most this many padded tokens, so that one long prompt cannot fill the host's memory.
_SLAB = 1 << 22


@dataclass(frozen=True)
class Chunk:
    """One forward pass. Token k is number `position[k]` of sample `sample[k]`, predicted at flat index `node[k]`.

    Attributes:
        rows: Their tokens, depths and ends, `(3, rows, width)`. See `packing`.
        sources: What the encoder reads for each row.
        tree: Whether a row may branch.
    """

    rows: Tensor
    sources: list[Ids]
    tree: bool
    sample: Tensor
    position: Tensor
    node: Tensor

    @property
    def at(self) -> tuple[Tensor, Tensor]:
        """Picks its tokens from a `(samples, tokens)` tensor."""
        return self.sample, self.position


def plan_chunks(
    network: Network, shortcuts: Shortcuts, prompts: list[Ids], ids: Tensor, lengths: Tensor, max_tokens: int
) -> list[Chunk]:
    index, distinct = index_of(prompts)
    prompt, tokens, counts = index.numpy(), ids.numpy(), lengths.numpy()
    leads: list[Ids]
    if network.is_encoder_decoder:
        sources, leads, source, lead = distinct, [(network.decoder_start,)], prompt, np.zeros_like(prompt)
    else:
        sources, leads, source, lead = [()], distinct, np.zeros_like(prompt), prompt
    sizes = np.array(list(map(len, leads)))[lead]
    longest, width = int((sizes + counts).max()) - 1, 0
    if shortcuts.share and not network.is_encoder_decoder and longest <= network.reach:
        # On a GPU, a row that exceeds `max_tokens` may not fit.
        widest = longest if gpu_module(network.device) else 2 * longest - 1
        # Attention grows with the square of a row's width, so rows are just wide enough to share a prompt well.
        width = min(max(128, longest + int(sizes.max())), max(max_tokens, widest), network.reach)

    def chunks_of(samples: np.ndarray) -> Iterator[Chunk]:
        rows = pack(source[samples], _joined(leads, lead[samples], tokens[samples], counts[samples]), width)
        read = [sources[number] for number in rows.sources.tolist()]
        groups = chunked((np.diff(rows.starts) + list(map(len, read))).tolist(), max_tokens)
        rank = np.concatenate(groups).argsort()[rows.row]  # Of each sample's row, counting through the chunks.
        members, bounds = rank.argsort(kind="stable"), np.cumsum([0, *map(len, groups)])
        owns = np.split(members, rank[members].searchsorted(bounds[1:-1]))
        for group, start, own in zip(groups, bounds[:-1], owns, strict=True):
            laid = rows.padded(np.array(group))
            which, position = np.nonzero(np.arange(tokens.shape[1]) < counts[samples[own], None])
            which = own[which]
            node = (rank[which] - start) * laid.shape[2] + rows.paths[which, sizes[samples[which]] - 1 + position]
            order = node.argsort(kind="stable")
            found = (torch.from_numpy(values[order]) for values in (samples[which], position, node))
            yield Chunk(torch.from_numpy(laid).long(), [read[row] for row in group], width > 0, *found)

    slabs = np.array_split(prompt.argsort(kind="stable"), min(len(prompts), len(prompts) * longest // _SLAB + 1))
    return [chunk for samples in slabs for chunk in chunks_of(samples)]


def _joined(leads: list[Ids], lead: np.ndarray, tokens: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each sample's lead and then its tokens but the last, padded with -1."""
    used, lead = np.unique(lead, return_inverse=True)
    sizes, rest = np.array([len(leads[number]) for number in used]), int(counts.max()) - 1
    table = np.full((len(used), sizes.max() + rest), -1, np.int32)
    for row, number in zip(table, used, strict=True):
        row[: len(leads[number])] = leads[number]
    joined, places = table[lead], np.arange(rest)
    np.put_along_axis(
        joined, sizes[lead, None] + places, np.where(places < counts[:, None] - 1, tokens[:, :rest], -1), 1
    )
    return joined


def chunk_states(
    network: Network, shortcuts: Shortcuts, chunk: Chunk, through: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """The chunk's distinct states, and each token's row among those."""
    outputs, _ = network(shortcuts.head, through, **_inputs(network, shortcuts, chunk))
    used, node = chunk.node.unique_consecutive(return_inverse=True)
    return outputs.flatten(0, 1)[upload(used, outputs.device)], node


def _inputs(network: Network, shortcuts: Shortcuts, chunk: Chunk) -> dict[str, Tensor | BaseModelOutput]:
    ids, depths, ends = upload(chunk.rows, network.device)
    if network.is_encoder_decoder:
        if not shortcuts.share:
            source, source_mask = network.padded(chunk.sources)
            return {"input_ids": source, "attention_mask": source_mask, "decoder_input_ids": ids}
        index, distinct = index_of(chunk.sources)
        source, source_mask = network.padded(distinct)
        encoded = network.base.get_encoder()(input_ids=source, attention_mask=source_mask).last_hidden_state
        shared = BaseModelOutput(last_hidden_state=encoded[upload(index, encoded.device)])
        return {
            "encoder_outputs": shared,
            "attention_mask": source_mask[upload(index, ids.device)],
            "decoder_input_ids": ids,
        }
    if not chunk.tree:
        # No token sees padding on its right, so this is exact for every causal architecture.
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    index = torch.arange(ids.shape[1], device=ids.device)
    visible = (index <= index[:, None]) & (index[:, None] < ends[:, None, :]) | (index == index[:, None])
    return {"input_ids": ids, "position_ids": depths, "attention_mask": network.additive(visible[:, None])}
