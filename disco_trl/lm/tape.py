"""Keep what the dense layers gave while decoding, so that the pass for the gradient need not multiply again.

That pass still runs the model's own code, and builds its usual graph. Only the values of the products are looked up.
It serves a CPU, where products are most of a step. A GPU's memory is worth more than that time.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .decoding import Decoded
from .heads import Head
from .modules import modules_of, with_forwards
from .prompts import Ids
from .scoring import Chunk
from .steppers import CachedStepper, Draw, Step, Stepper
from .weights import DENSE, MergedAdapters, adapter_factors


class Tape:
    """Holds the latest decoding, or as many of its first tokens as there is room for.

    Attributes:
        layers: Those that ran exactly once for each token, each with its outputs, `(room, width)`.
    """

    def __init__(self, merged: MergedAdapters) -> None:
        self.merged = merged
        self.layers: dict[nn.Module, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        """The memory stays, since fresh memory would cost a page fault for every 4 KiB."""
        self.used = 0
        # By prompt and completion: each token's log-probability, and the row that predicted it or -1.
        self._samples: dict[tuple[Ids, Ids], tuple[Tensor, Tensor]] = {}

    def start(self, tokens: int, room: int, dtype: torch.dtype, output_layer: nn.Module) -> None:
        """Make ready for this many tokens, in at most `room` bytes."""
        self.clear()
        widths = _products(self.merged)
        widths.pop(output_layer, None)
        rows = min(tokens, room // max(sum(widths.values()) * dtype.itemsize, 1))
        kept = {layer: held for layer, held in self.layers.items() if len(held) >= rows and held.dtype == dtype}
        self.layers = {
            layer: kept[layer] if layer in kept else torch.empty(rows, width, dtype=dtype)
            for layer, width in widths.items()
        }

    def add(self, prompts: list[Ids], drawn: Decoded, rows: list[Tensor]) -> None:
        """`rows` holds each sample's, for its second token and on."""
        places = torch.full_like(drawn.ids, -1)
        for position, own in enumerate(rows, 1):
            places[:, position] = own
        keys = _keys(prompts, drawn.ids, drawn.lengths)
        self._samples.update(zip(keys, zip(drawn.log_probs, places, strict=True), strict=True))

    def find(self, prompts: list[Ids], ids: Tensor, lengths: Tensor, log_probs: Tensor) -> Tensor | None:
        """Each token's row, or -1; None if there are none. The log-probabilities show that the weights are the same."""
        if not (self._samples and self.layers):
            return None
        places = torch.full_like(ids, -1)
        for sample, key in enumerate(_keys(prompts, ids, lengths)):
            own, found = slice(len(key[1])), self._samples.get(key)
            if found and torch.allclose(found[0][own], log_probs[sample, own].float(), 0, 1e-5):
                places[sample, own] = found[1][own]
        return places if (places >= 0).any() else None

    @contextmanager
    def replayed(self, chunk: Chunk, places: Tensor | None) -> Iterator[None]:
        """For the forward pass over this chunk. `places` is from `find`."""
        forwards = {}
        if places is not None:
            is_padding = chunk.rows[2] == 0
            rows = (is_padding.flatten().long() - 1).scatter_reduce_(0, chunk.node, places[chunk.at], "amax")
            lookup = is_padding.shape, rows.clamp(min=0), (rows < 0).nonzero()[:, 0]
            forwards = {layer: partial(self._replay, layer, layer.forward, *lookup) for layer in self.layers}
        with with_forwards(forwards):
            yield

    def _replay(
        self, layer: Any, forward: Callable, shape: torch.Size, rows: Tensor, missing: Tensor, inputs: Tensor
    ) -> Tensor:
        """Tokens that were not decoded one at a time, as a prompt's are not, are computed as usual."""
        if inputs.shape[:-1] != shape:
            return forward(inputs)
        flat, base = inputs.flatten(0, 1), getattr(layer, "base_layer", layer)
        with torch.no_grad():
            values = self.layers[layer].index_select(0, rows)
            values[missing] = forward(flat[missing][None])[0].to(values.dtype)
        pairs = [flat, self.merged.matrix(base)]
        for a, b, scaling in adapter_factors(layer) if base is not layer else ():
            pairs += a(flat.to(a.weight.dtype)) * scaling, b.weight
        return _Known.apply([values.view(*shape, -1)], base.bias, *pairs)


class Recorder(Stepper):
    """Stands between the decoding loop and a stepper, and copies each layer's outputs to the tape."""

    def __init__(self, inner: CachedStepper, tape: Tape) -> None:
        super().__init__(inner.network, inner.skip_head)
        self.inner, self.tape = inner, tape
        self.places: list[Tensor] = []
        self._hooks = ExitStack()
        self._outputs: list[tuple[nn.Module, torch.Size]] = []

    def start(self, prompts: list[Ids], new_tokens: int) -> Step:
        step = self.inner.start(prompts, new_tokens)
        for layer in self.tape.layers:
            self._hooks.enter_context(layer.register_forward_hook(self._copy))
        return step

    def advance(self, node: Tensor, tokens: Tensor, alive: Tensor) -> Step | None:
        tape, self._outputs = self.tape, []
        if (step := self.inner.advance(node, tokens, alive)) is None:
            return None
        shape, rows = self.inner.fed
        calls, shaped = Counter(layer for layer, _ in self._outputs), dict(self._outputs)
        tape.layers = {
            layer: held for layer, held in tape.layers.items() if calls[layer] == 1 and shaped[layer] == shape
        }
        if all(tape.used + shape.numel() <= len(held) for held in tape.layers.values()):
            self.places.append(tape.used + rows[step[1]])
            tape.used += shape.numel()
        else:
            self.places.append(torch.full_like(node, -1))
        return step

    def sample(self, head: Head, states: Tensor, node: Tensor, uniforms: Tensor, slopes: bool) -> Draw:
        return self.inner.sample(head, states, node, uniforms, slopes)

    def finish(self) -> None:
        self._hooks.close()
        self.inner.finish()

    def _copy(self, layer: nn.Module, inputs: tuple, outputs: Tensor) -> None:
        held, first = self.tape.layers.get(layer), self.tape.used
        if held is not None and outputs.dim() == 3 and outputs.dtype == held.dtype:
            self._outputs.append((layer, outputs.shape[:2]))
            if (end := first + outputs.shape[:2].numel()) <= len(held):
                held[first:end] = outputs.flatten(0, 1)


class _Known(torch.autograd.Function):
    """The bias plus each pair's `inputs @ weight.T`, given its value. That is in a list to hide it from autograd."""

    @staticmethod
    def forward(context: Any, known: list[Tensor], bias: Tensor | None, *pairs: Tensor) -> Tensor:
        needed = context.needs_input_grad[2:]
        # Each of a pair is needed only for the other's gradient.
        context.save_for_backward(*(each if needed[place ^ 1] else None for place, each in enumerate(pairs)))
        return known[0].detach()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        pulls, saved = upstream.flatten(0, 1), context.saved_tensors
        gradients = [None, pulls.sum(0) if context.needs_input_grad[1] else None]
        for inputs, weight in zip(saved[::2], saved[1::2], strict=True):
            gradients.append(None if weight is None else pulls @ weight.to(pulls.dtype))
            gradients.append(None if inputs is None else pulls.T @ inputs.to(pulls.dtype))
        return tuple(gradients)


def _products(merged: MergedAdapters) -> dict[nn.Module, int]:
    """The layers that compute only a product, with any plain LoRA, and the width of each one's output."""
    adapted, uses = merged.summed(), Counter(modules_of(merged.model))
    inside = {module for layer in adapted for module in modules_of(layer)}
    widths = {layer: layer.out_features for layer in adapted}
    for layer in uses:
        if type(layer) in DENSE and layer not in inside:
            widths[layer] = len(merged.matrix(layer))
    return {layer: width for layer, width in widths.items() if uses[layer] == 1 and not _is_hooked(layer)}


def _is_hooked(layer: nn.Module) -> bool:
    """By the user or by Accelerate, in ways that a product would leave out."""
    return any(
        each._forward_hooks or each._forward_pre_hooks or hasattr(each, "_hf_hook") for each in modules_of(layer)
    )


def _keys(prompts: list[Ids], ids: Tensor, lengths: Tensor) -> list[tuple[Ids, Ids]]:
    rows = zip(prompts, ids.tolist(), lengths.tolist(), strict=True)
    return [(prompt, tuple(row[:length])) for prompt, row, length in rows]
