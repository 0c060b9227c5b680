"""Three ways to get the next token's states, behind the one interface that the decoding loop uses.

`start` and `advance` return the states of the distinct prefixes, and each sample's row among them. `advance` returns
None once every sample has finished.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer
from transformers.modeling_outputs import BaseModelOutput

from ..maths.groups import index_of
from .network import Network
from .prompts import Ids

Step = tuple[Tensor, Tensor]


class Stepper:
    """The plain path: run each unfinished prefix from its start, at every token."""

    def __init__(self, network: Network, skip_head: bool) -> None:
        self.network, self.skip_head = network, skip_head

    def start(self, prompts: list[Ids], new_tokens: int) -> Step:
        node, distinct = index_of(prompts)
        return self._prefill(distinct), node.to(self.network.device)

    def advance(self, node: Tensor, tokens: Tensor, alive: Tensor) -> Step | None:
        """Samples that still agree share a row, and finished ones are dropped."""
        size = int(tokens.max()) + 1
        branches, rows = (node * size + tokens)[alive].unique(return_inverse=True)
        if not len(branches):
            return None
        return self._extend(branches // size, branches % size), torch.zeros_like(node).masked_scatter_(alive, rows)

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
        return self.network(self.skip_head, **inputs)[0][torch.arange(len(ids)), mask.sum(1) - 1]


class CachedStepper(Stepper):
    """One prefill per prompt, then one token per distinct prefix."""

    def _prefill(self, prompts: list[Ids]) -> Tensor:
        network = self.network
        ids, self.mask = network.padded(prompts, left=not network.is_encoder_decoder)
        self.cache: Any = None
        if network.is_encoder_decoder:
            self.encoded = network.base.get_encoder()(input_ids=ids, attention_mask=self.mask).last_hidden_state
            ids = ids.new_full((len(ids), 1), network.decoder_start)
        return self._run(ids)

    def _extend(self, parents: Tensor, tokens: Tensor) -> Tensor:
        if len(parents) != len(self.mask) or not parents.equal(torch.arange(len(parents), device=parents.device)):
            self.cache.reorder_cache(parents)
            self.mask = self.mask[parents]
            if self.network.is_encoder_decoder:
                self.encoded = self.encoded[parents]
        if not self.network.is_encoder_decoder:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self._run(tokens[:, None])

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


class StaticStepper(CachedStepper):
    """One row per sample in buffers that never move, so that a GPU replays each step as one CUDA graph.

    Finished rows are masked. The buffers and graph are kept for any later batch that fits them well.
    """

    shape = (0, 0)
    graph: Any = None

    def start(self, prompts: list[Ids], new_tokens: int) -> Step:
        states, node = super().start(prompts, new_tokens)
        self.filled, self.steps = self.mask.shape[1], 0
        needed = len(prompts), self.filled + new_tokens
        rounded = tuple(need + -need % step for need, step in zip(needed, (8, 32), strict=True))
        if not all(need <= have <= 2 * most for need, have, most in zip(needed, self.shape, rounded, strict=True)):
            self._allocate(*rounded)
        self._load(torch.nn.functional.pad(node, (0, self.shape[0] - len(node))))
        self.cache = None
        return states, node

    def advance(self, node: Tensor, tokens: Tensor, alive: Tensor) -> Step | None:
        self.steps += 1
        if self.steps % 8 == 0 and not alive.any():  # Asking makes the host wait for the device.
            return None
        self.tokens[: len(tokens), 0] = tokens
        self.positions += 1
        self.bias[..., self.filled + self.steps - 1] = 0
        if self.graph is None:
            self.states = self._step()
        else:
            self.graph.replay()
        return self.states[: len(tokens)], torch.arange(len(tokens), device=tokens.device)

    def _step(self) -> Tensor:
        inputs = {"input_ids": self.tokens, "position_ids": self.positions, "attention_mask": self.bias}
        return self.network(self.skip_head, cache=self.fixed, use_cache=True, **inputs)[0][:, -1]

    def _allocate(self, rows: int, length: int) -> None:
        device = self.network.device
        self.shape, self.graph = (0, 0), None
        self.fixed = Cache(layers=[StaticLayer(length) for _ in self.cache.layers])
        self.tokens = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.positions = torch.zeros_like(self.tokens)
        self.bias = self.network.additive(torch.ones(rows, 1, 1, length, dtype=torch.bool, device=device))
        if device.type == "cuda":
            self._load(self.tokens[:, 0])
            self._capture()
        self.shape = rows, length

    def _load(self, node: Tensor) -> None:
        self.fixed.reset()
        for index, layer in enumerate(self.cache.layers):
            self.fixed.update(layer.keys[node], layer.values[node], index)
        visible = torch.nn.functional.pad(self.mask[node], (0, self.bias.shape[-1] - self.filled)).bool()
        self.bias.copy_(self.network.additive(visible[:, None, None]))
        self.positions.copy_(self.mask.sum(1, keepdim=True)[node] - 1)

    def _capture(self) -> None:
        # Autocast's cached casts are freed when it exits, so a graph must not point at them.
        enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        torch.clear_autocast_cache()
        with torch.cuda.device(self.network.device), torch.autocast("cuda", dtype, enabled, cache_enabled=False):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._step()  # Libraries allocate their workspaces on first use, which capture forbids.
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.states = self._step()
        self.graph = graph
