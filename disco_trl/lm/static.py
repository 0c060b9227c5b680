"""Decode with buffers that never move, so that a GPU replays each pass, and each draw, as a CUDA graph."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import ClassVar
from weakref import WeakSet

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from ..devices import gpu_module
from .heads import Head
from .network import Network, ShortcutWarning
from .prompts import Ids
from .steppers import CachedStepper, Draw, Step

_GRAPHS = 16
# A cache of up to this many bytes may stay while another model works, which saves capturing its graphs again.
_SMALL = 256 << 20


def static_shape(rows: int, length: int) -> tuple[int, int]:
    """Rounded up by at most a quarter, so that few graphs serve all batches."""

    def rounded(size: int, least: int) -> int:
        return size + -size % max(least, 1 << size.bit_length() >> 3)

    return rounded(rows, 1), rounded(length, 32)


class StaticStepper(CachedStepper):
    """One row per sample, masked once it finishes.

    A graph holds addresses and no Python, so there is one for each shape and for each state of the model. All of them
    keep their cache in the same memory. A model that cannot be captured decodes as in `CachedStepper`.

    Attributes:
        captures: How many graphs it has recorded.
        failure: Why the model cannot be captured, if so.
    """

    _all: ClassVar[WeakSet[StaticStepper]] = WeakSet()

    def __init__(self, network: Network, skip_head: bool) -> None:
        super().__init__(network, skip_head)
        self._all.add(self)
        self.captures = 0
        self.failure: str | None = None
        self.release()

    @classmethod
    def release_all(cls) -> None:
        for stepper in cls._all:
            stepper.release()

    def make_room(self) -> None:
        """Release other models' large caches, since each model's plan counts only its own."""
        for other in self._all:
            if other is not self and sum(flat.nbytes for flat in other._memory) > _SMALL:
                other.release()

    def release(self) -> None:
        """Give back the cache and the graphs."""
        self._memory: list[Tensor] = []
        self._frames: dict[_Frame, Hashable] = {}
        self._frame: _Frame | None = None
        self._stream: torch.Stream | None = None

    def start(self, prompts: list[Ids], new_tokens: int) -> Step:
        states, node = super().start(prompts, new_tokens)
        self.steps, self._frame = 0, None
        if self.failure is None and new_tokens > 1:
            self._frame = self._frame_for(len(prompts), self.mask.shape[1] + new_tokens)
        if self._frame is not None:
            self._frame.load(self.cache, self.mask, node)
            self.cache = None
        return states, node

    def advance(self, node: Tensor, tokens: Tensor, alive: Tensor) -> Step | None:
        frame = self._frame
        if frame is None:
            return super().advance(node, tokens, alive)
        self.steps += 1
        if self.steps % 8 == 0 and not alive.any():  # Asking makes the host wait for the device.
            return None
        frame.tokens[: len(tokens), 0] = tokens
        if frame.graph is None:
            frame.step()
        else:
            frame.graph.replay()
        return frame.states[: len(tokens)], frame.rows[: len(tokens)]

    def sample(self, head: Head, states: Tensor, node: Tensor, uniforms: Tensor, slopes: bool) -> Draw:
        frame = self._frame
        if frame is None or frame.graph is None or not self.steps:
            return super().sample(head, states, node, uniforms, slopes)
        if (head, slopes) not in frame.draws:
            frame.draws = {key: draw for key, draw in frame.draws.items() if key[0] is head}
            draw = _Draw(frame, head, slopes)
            draw.graph = self._captured(draw.step)
            frame.draws[head, slopes] = draw
        return frame.draws[head, slopes](uniforms)

    def _frame_for(self, rows: int, length: int) -> _Frame | None:
        network, shape = self.network, static_shape(rows, length)
        state = network.wiring(), network.addresses(), network.compute_dtype
        fitting = [
            frame
            for frame, captured in self._frames.items()
            if rows <= frame.shape[0] and length <= frame.shape[1] and captured == state
        ]
        frame = min(fitting, key=lambda frame: math.prod(frame.shape), default=None)
        if frame is None or math.prod(frame.shape) > 2 * math.prod(shape):
            frame = _Frame(network, self.skip_head, self._views(*shape))
            frame.graph = self._captured(frame.step)
            if self.failure is not None:
                self.release()
                return None
        self._frames.pop(frame, None)
        self._frames[frame] = state
        if len(self._frames) > _GRAPHS:
            del self._frames[next(iter(self._frames))]
        return frame

    def _views(self, rows: int, length: int) -> list[Tensor]:
        """Each layer's keys and then its values. The memory grows if it must, which ends the graphs on it."""
        filled = [states for layer in self.cache.layers for states in (layer.keys, layer.values)]
        shapes = [(rows, states.shape[1], length, states.shape[3]) for states in filled]
        kind = self.network.device, self.network.compute_dtype
        held = self._memory[0] if self._memory else None
        if held is None or (held.device, held.dtype) != kind or len(held) < math.prod(shapes[0]):
            del held
            self.release()
            self.make_room()
            self._memory = [torch.zeros(math.prod(shape), device=kind[0], dtype=kind[1]) for shape in shapes]
        return [flat[: math.prod(shape)].view(shape) for flat, shape in zip(self._memory, shapes, strict=True)]

    def _captured(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        """None on a CPU, and on a failure."""
        if not (gpu := gpu_module(self.network.device)):
            return None
        pool = next((other.graph.pool() for other in self._frames if other.graph is not None), None)
        try:
            with gpu.device(self.network.device):
                stream = self._stream = self._stream or gpu.Stream()
                stream.wait_stream(gpu.current_stream())
                try:
                    # `graph` does not leave its stream if the capture fails, but this does.
                    with gpu.stream(stream):
                        graph = _record(step, gpu, stream, pool)
                finally:
                    gpu.current_stream().wait_stream(stream)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0]
            warnings.warn(
                f"{type(self.network.base).__name__} cannot be replayed as a CUDA graph ({self.failure}), so it "
                "decodes without one, more slowly.",
                ShortcutWarning,
                stacklevel=2,
            )
            return None
        self.captures += 1
        return graph


class _Frame:
    """The inputs, cache and output of one decoding step of one shape."""

    states: Tensor

    def __init__(self, network: Network, skip_head: bool, views: list[Tensor]) -> None:
        self.network, self.skip_head = network, skip_head
        rows, _, length, _ = views[0].shape
        self.shape = rows, length
        self.cache = Cache(layers=[_Layer(*pair) for pair in zip(views[::2], views[1::2], strict=True)])
        self.rows = torch.arange(rows, device=network.device)
        self.tokens = self.rows.new_zeros(rows, 1)
        self.positions = torch.zeros_like(self.tokens)
        self.bias = views[0].new_zeros(rows, 1, 1, length)
        self.filled = self.rows.new_zeros(1)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.draws: dict[tuple[Head, bool], _Draw] = {}

    def load(self, cache: Cache, mask: Tensor, node: Tensor) -> None:
        """Give each sample a copy of its prompt's row of `cache`."""
        node = torch.nn.functional.pad(node, (0, self.shape[0] - len(node)))
        self.cache.reset()
        for index, layer in enumerate(cache.layers):
            self.cache.update(layer.keys[node], layer.values[node], index)
        visible = torch.nn.functional.pad(mask[node], (0, self.shape[1] - mask.shape[1])).bool()
        self.bias.copy_(self.network.additive(visible[:, None, None]))
        self.positions.copy_(mask.sum(1, keepdim=True)[node] - 1)
        self.filled.fill_(mask.shape[1])

    def step(self) -> None:
        self.positions += 1
        self.bias.index_fill_(3, self.filled, 0)
        self.filled += 1
        inputs = {"input_ids": self.tokens, "position_ids": self.positions, "attention_mask": self.bias}
        self.states = self.network(self.skip_head, cache=self.cache, use_cache=True, **inputs)[0][:, -1]


class _Draw:
    """The output layer and the choice of each row's token, on a frame's states."""

    drawn: Draw

    def __init__(self, frame: _Frame, head: Head, slopes: bool) -> None:
        self.states, self.rows, self.head, self.slopes = frame.states, frame.rows, head, slopes
        self.uniforms = self.rows.new_zeros(len(self.rows), 2, dtype=torch.float64)
        self.graph: torch.cuda.CUDAGraph | None = None

    def step(self) -> None:
        self.head.release()  # The graph must own its logits.
        self.drawn = self.head.sample(self.states, self.rows, self.uniforms, self.slopes)
        self.head.release()
        self._borrowed = vars(self.head).copy()  # Such as its centred weights, which the graph reads.

    def __call__(self, uniforms: Tensor) -> Draw:
        count = len(uniforms)
        self.uniforms[:count] = uniforms
        if self.graph is None:
            self.step()
        else:
            self.graph.replay()
        tokens, log_probs, slopes = self.drawn
        return tokens[:count].clone(), log_probs[:count].clone(), None if slopes is None else slopes[:count].clone()


def _record(step: Callable[[], None], gpu: ModuleType, stream: torch.Stream, pool: object) -> torch.cuda.CUDAGraph:
    step()  # Libraries allocate their workspaces on first use, which capture forbids.
    with _refusing_waits(gpu):  # A capture that fails can leave CUDA's generator unusable, and this cannot.
        step()
    graph = gpu.CUDAGraph()
    # Autocast may be on anywhere inside the model, as Accelerate's is. With its cache empty, the graph records the
    # casts of the weights, and so follows them as they train.
    torch.clear_autocast_cache()
    try:
        with gpu.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            step()
    finally:
        torch.clear_autocast_cache()
    return graph


class _Layer(StaticLayer):
    """On memory that it is given."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys.shape[2])
        self.keys, self.values, self.is_initialized = keys, values, True
        self.device, self.dtype, self.batch_size = keys.device, keys.dtype, len(keys)
        self.cumulative_length = keys.new_zeros((), dtype=torch.long)

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        """Under autocast, rotated keys come in float32, and attention would cast the whole cache at every token."""
        return super().update(keys.to(self.dtype), values.to(self.dtype), *args, **kwargs)


@contextmanager
def _refusing_waits(gpu: ModuleType) -> Iterator[None]:
    earlier = gpu.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        gpu.set_sync_debug_mode("error")
        try:
            yield
        finally:
            gpu.set_sync_debug_mode(earlier)
