"""Ways to get the next token's states, behind the one interface that the decoding loop uses.

`start` and `advance` return the states of the distinct prefixes, and each sample's row among them. `advance` returns
None once every sample has finished.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from ..devices import upload
from ..maths.groups import index_of
from .heads import Head
from .network import Network
from .prompts import Ids

type Step = tuple[Tensor, Tensor]
type Draw = tuple[Tensor, Tensor, Tensor | None]


class Stepper:
    """The plain path: run each unfinished prefix from its start, at every token."""

    def __init__(self, network: Network, skip_head: bool) -> None:
        self.network, self.skip_head = network, skip_head

    def start(self, prompts: list[Ids], new_tokens: int) -> Step:
        node, distinct = index_of(prompts)
        return self._prefill(distinct), upload(node, self.network.device)

    def advance(self, node: Tensor, tokens: Tensor, alive: Tensor) -> Step | None:
        """Samples that still agree share a row, and finished ones are dropped."""
        size = int(tokens.max()) + 1
        branches, rows = (node * size + tokens)[alive].unique(return_inverse=True)
        if not len(branches):
            return None
        return self._extend(branches // size, branches % size), torch.zeros_like(node).masked_scatter_(alive, rows)

    def sample(self, head: Head, states: Tensor, node: Tensor, uniforms: Tensor, slopes: bool) -> Draw:
        """`head.sample` for the latest step."""
        place = states.device  # That of the output layer, which a device map may put last.
        return head.sample(states, node.to(place), uniforms.to(place), slopes)

    def finish(self) -> None:
        vars(self).pop("cache", None)

    def _prefill(self, prompts: list[Ids]) -> Tensor:
        network = self.network
        self.rows = [(ids, (network.decoder_start,)) if network.is_encoder_decoder else ((), ids) for ids in prompts]
        return self._rerun()

    def _extend(self, parents: Tensor, tokens: Tensor) -> Tensor:
        pairs = zip(parents.tolist(), tokens.tolist(), strict=True)
        self.rows = [(self.rows[parent][0], (*self.rows[parent][1], token)) for parent, token in pairs]
        return self._rerun()

    def _rerun(self) -> Tensor:
        ids, mask = self.network.padded([row for _, row in self.rows])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(mask)}
        if self.network.is_encoder_decoder:
            source, source_mask = self.network.padded([source for source, _ in self.rows])
            inputs = {"input_ids": source, "attention_mask": source_mask, "decoder_input_ids": ids}
        states, _ = self.network(self.skip_head, **inputs)
        return states[torch.arange(len(ids), device=states.device), mask.sum(1).to(states.device) - 1]


class CachedStepper(Stepper):
    """One prefill per prompt, then one token per distinct prefix.

    Attributes:
        fed: The shape of the latest step's input, and each distinct prefix's flat index in it.
    """

    fed: tuple[torch.Size, Tensor]

    def _prefill(self, prompts: list[Ids]) -> Tensor:
        network = self.network
        ids, self.mask = network.padded(prompts, left=not network.is_encoder_decoder)
        self.cache: Any = None
        # Each distinct prefix's row of the cache.
        self.row = torch.arange(len(ids), device=ids.device)
        if network.is_encoder_decoder:
            self.encoded = network.base.get_encoder()(input_ids=ids, attention_mask=self.mask).last_hidden_state
            ids = ids.new_full((len(ids), 1), network.decoder_start)
        states = self._run(ids)
        layers = getattr(getattr(self.cache, "self_attention_cache", self.cache), "layers", [])
        layers[:] = [
            _RoomyLayer(each) if type(each) is DynamicLayer and each.is_initialized else each for each in layers
        ]
        return states

    def _extend(self, parents: Tensor, tokens: Tensor) -> Tensor:
        self.row = self.row[parents]
        # Dropping a row copies all the others, so finished rows idle until an eighth have gathered.
        if 8 * len(parents) <= 7 * len(self.mask) or not self.row.diff().all():
            self._keep(self.row)
        if not self.network.is_encoder_decoder:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        self.fed = torch.Size((len(self.mask), 1)), self.row
        states = self._run(tokens.new_zeros(len(self.mask)).index_put_((self.row,), tokens)[:, None])
        return states[self.row.to(states.device)]

    def _keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask, self.row = self.mask[rows], torch.arange(len(rows), device=rows.device)
        if self.network.is_encoder_decoder:
            self.encoded = self.encoded[rows]

    def _run(self, ids: Tensor) -> Tensor:
        if self.network.is_encoder_decoder:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(last_hidden_state=self.encoded)}
        else:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"input_ids": ids, "position_ids": positions, "logits_to_keep": 1}
        # A model with no attention reads the mask as that of its input, where only a prompt has padding.
        recurrent = self.cache is not None and not hasattr(self.network.config, "num_attention_heads")
        states, self.cache = self.network(
            self.skip_head, attention_mask=None if recurrent else self.mask, cache=self.cache, use_cache=True, **inputs
        )
        return states[:, -1]


class BranchStepper(CachedStepper):
    """Up to `width` samples of a long prompt grow side by side in one row of the cache, which holds the prompt once.

    Each step appends the row's new tokens, and a mask shows each of them only its own ancestors.
    """

    def __init__(self, network: Network, skip_head: bool, width: int) -> None:
        super().__init__(network, skip_head)
        self.width = width

    def start(self, prompts: list[Ids], new_tokens: int) -> Step:
        """Equal prompts must be adjacent."""
        states, prompt = super().start(prompts, new_tokens)
        first = _rank(prompt) % self.width == 0
        self._keep(prompt[first])
        self.visible = self.mask.bool()
        return states[prompt[first].to(states.device)], first.cumsum(0) - 1

    def _extend(self, parents: Tensor, tokens: Tensor) -> Tensor:
        used, row = self.row[parents].unique_consecutive(return_inverse=True)
        if len(used) < len(self.mask):
            self._keep(used)
        self.row, slot = row, _rank(row)
        own = torch.eye(int(slot.max()) + 1, dtype=torch.bool, device=slot.device)
        before = self.visible[parents]
        self.visible = torch.cat([before, own[slot]], 1)
        # An empty slot sees itself, so that its softmax is defined.
        visible = torch.nn.functional.pad(own, (before.shape[1], 0)).repeat(len(used), 1, 1)
        ids, positions = tokens.new_zeros(2, len(used), len(own))
        visible[row, slot], ids[row, slot], positions[row, slot] = self.visible, tokens, before.sum(1)
        self.fed = ids.shape, row * len(own) + slot
        inputs = {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": self.network.additive(visible[:, None]),
        }
        states, _ = self.network(self.skip_head, cache=self.cache, use_cache=True, **inputs)
        return states[row.to(states.device), slot.to(states.device)]


class _RoomyLayer(DynamicLayer):
    """Appends in place. `DynamicLayer` copies the whole cache at every token."""

    _SPARE = 32

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self.room: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, new = self.get_seq_length(), key_states.shape[-2]
        if not self.room or start + new > self.room[0].shape[-2]:
            spare = (0, 0, 0, max(self._SPARE, 8 * new, start // 4))
            self.room = [torch.nn.functional.pad(states, spare) for states in (self.keys, self.values)]
        for room, states in zip(self.room, (key_states, value_states), strict=True):
            room[..., start : start + new, :] = states
        self.keys: Tensor = self.room[0][..., : start + new, :]
        self.values: Tensor = self.room[1][..., : start + new, :]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.room:
            self.room = [room[beam_idx.to(room.device)] for room in self.room]
            self.keys, self.values = (room[..., : self.get_seq_length(), :] for room in self.room)
        else:
            super().reorder_cache(beam_idx)


def _rank(ascending: Tensor) -> Tensor:
    """Each entry's place among its equals."""
    return torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)
