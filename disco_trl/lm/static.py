"""Decode with buffers that never move, so that a GPU replays each step as one CUDA graph."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from .prompts import Ids
from .steppers import CachedStepper, Step


class StaticStepper(CachedStepper):
    """One row per sample, masked once it finishes. The buffers and graph serve any later batch that fits them."""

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
