"""A distribution over completions: a network, a temperature, stop tokens and a length cap."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from hashlib import blake2b
from typing import Any

import torch
from numpy.random import default_rng
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..devices import any_shape, take, upload
from .agreement import Agreement
from .decoding import Decoded, decode
from .halves import HalfCopies
from .heads import Head, head_of
from .heads.linear import with_slopes
from .loading import make_exact
from .memory import Memory
from .modules import evaluating, modules_of
from .network import Network, Shortcuts
from .prompts import Ids, PromptEncoder, Reading, encoder_of
from .scoring import Chunk, chunk_states, plan_chunks
from .static import StaticStepper
from .steppers import BranchStepper, CachedStepper, Stepper
from .tape import Recorder, Tape
from .weights import MergedAdapters, OtherAdapter, Snapshot, fused, spread_over_cores
from .world import World


class LanguageModel:
    """Samples and scores completions. Results are on the CPU, and do not depend on how the work is chunked.

    Args:
        model: A transformers or PEFT model.
        tokenizer: Its tokenizer.
        max_new_tokens: The length cap.
        temperature: Divides the logits.
        stop_ids: Tokens that end a completion. None means every end-of-sequence id of the model and tokenizer.
        max_prompt_length: If set, longer prompts keep their last tokens.
        chat_template_kwargs: Passed to the chat template.
        chunk_tokens: The most tokens in one forward pass. None derives it from the memory that is free.
        chunk_samples: The most samples decoded at once. None derives it likewise.
    """

    # Whether it is behind a server, which gives only text.
    served = False

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        max_new_tokens: int,
        temperature: float = 1.0,
        stop_ids: int | Sequence[int] | None = None,
        max_prompt_length: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chunk_tokens: int | None = None,
        chunk_samples: int | None = None,
    ) -> None:
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature={temperature} must be positive: greedy decoding is not a distribution.")
        if not (isinstance(max_new_tokens, int) and max_new_tokens >= 1):
            raise ValueError(f"max_completion_length={max_new_tokens!r} must be a whole number, at least 1.")
        self.network = Network(model)
        make_exact(model)
        self.tokenizer, self.max_new_tokens, self.temperature = tokenizer, max_new_tokens, temperature
        self.max_prompt_length, self.chat_template_kwargs = max_prompt_length, dict(chat_template_kwargs or {})
        self.reading = Reading()
        self.chunk_tokens, self.chunk_samples = chunk_tokens, chunk_samples
        sources = (self.network.base.generation_config, self.network.config, tokenizer)
        ends = [getattr(source, "eos_token_id", None) for source in sources] if stop_ids is None else [stop_ids]
        listed = ([end] if isinstance(end, int) else end for end in ends if end is not None)
        self.stop_ids = tuple(sorted({token for tokens in listed for token in tokens}))
        # What to swap into the network while it runs, if this is not the network as it stands.
        self.weights: Snapshot | OtherAdapter | None = None
        # Whether decoding gives the scoring pass's log-probabilities, to float32 rounding.
        self.exact = False
        # The shortest prompt whose cache is worth sharing.
        self.shared_prompt = 32
        # Keeps checking the shortcuts, once they have been chosen.
        self.agreement: Agreement | None = None
        self.identity: dict[str, Any] | None = None
        self.memory = Memory(self.network)
        self._merged, self._halves = MergedAdapters(model), HalfCopies(self.network)
        self.tape = Tape(self._merged)
        # The processes that each hold this model, and share its work.
        self.world = World()
        self.use(Shortcuts())

    def use(self, shortcuts: Shortcuts) -> None:
        self.shortcuts = shortcuts
        self.head = head_of(self.network.base, self.temperature) if shortcuts.head else Head(self.temperature)
        self._static = StaticStepper(self.network, shortcuts.head)

    def plan(self, trained_copies: int = 0) -> None:
        """Size chunks by the memory that is free now, less this many copies of the trainable weights."""
        StaticStepper.release_all()
        self.memory.plan(self.shortcuts.autocast, trained_copies)

    def describe_plan(self, prompt: int, each: int) -> dict[str, float | bool]:
        """What it does at once, for prompts of this length with `each` samples apiece."""
        width, free = prompt + self.max_new_tokens, self.memory.free
        return {
            **({} if free is None else {"free_gib": round(free / 2**30, 1)}),
            "samples_decoded_at_once": self._stepper(prompt, each)[1],
            "tokens_per_scoring_pass": self._max_tokens(width),
            "tokens_per_backward_pass": self._max_tokens(width, backward=True),
            "checkpointing_needed": self.memory.checkpoints(width),
        }

    def variant(self, **changes: object) -> LanguageModel:
        """The same network with other `weights`, `temperature`, `stop_ids` or `max_new_tokens`."""
        other = copy.copy(self)
        vars(other).update(changes, identity=None)
        other.use(self.shortcuts)
        if other.temperature == self.temperature:
            other.head = self.head
        other._static = self._static
        return other

    def frozen(self) -> LanguageModel:
        """This distribution as it is now, whatever training does to the model later."""
        return self.variant(weights=Snapshot(self.network.model))

    @property
    def merged_bytes(self) -> int:
        """What the merged copies of the LoRA layers would take."""
        return self._merged.size * self.network.base.dtype.itemsize

    @property
    def encode(self) -> PromptEncoder:
        return encoder_of(self)

    def room(self, new_tokens: int) -> int | None:
        """The longest prompt that the context holds beside this many new tokens."""
        context = self.network.context
        if context is None or (self.network.is_encoder_decoder and new_tokens <= context):
            return context
        return context - new_tokens

    def uniforms(self, samples: int, *seed: object) -> Tensor:
        """The randomness for `sample`, fixed by `seed`. Processes that each take their rows draw what one would."""
        digest = blake2b(repr(seed).encode(), digest_size=7).digest()
        return torch.from_numpy(default_rng(int.from_bytes(digest)).random((samples, self.max_new_tokens, 2)))

    def sample(self, prompts: list[Ids], uniforms: Tensor, slopes: bool = False) -> Decoded:
        """One completion per entry of `prompts`. With `slopes`, keep what spares the gradient work: see `tape` too."""
        if self.agreement is None:
            return self.decode(prompts, uniforms, slopes)
        return self.agreement.sample(self, prompts, uniforms, slopes)

    def decode(self, prompts: list[Ids], uniforms: Tensor, slopes: bool = False) -> Decoded:
        """As `sample`, unchecked."""
        self._drop_failed()
        longest = max(map(len, prompts))
        size = len(prompts) * self.memory.sizes.row(longest, longest + self.max_new_tokens, 1)
        return self.memory.retrying(lambda: self._decode(prompts, uniforms, slopes), size)

    def _decode(self, prompts: list[Ids], uniforms: Tensor, slopes: bool) -> Decoded:
        taping = slopes and self._start_tape(uniforms.shape[:2].numel())
        slopes = slopes and self.head.gives_slopes
        slopes = slopes and uniforms.numel() * 2 * self.network.config.hidden_size <= self.memory.spare
        order = sorted(range(len(prompts)), key=lambda i: (-len(prompts[i]), prompts[i]))
        parts, start = [], 0
        each = round(len(prompts) / len(set(prompts)))
        with self.decoding():
            while start < len(order):
                stepper, most = self._stepper(len(prompts[order[start]]), each)
                left = len(order) - start
                rows = order[start : start + _share(left, most, each)]
                chosen = [prompts[row] for row in rows]
                if taping and isinstance(stepper, CachedStepper):
                    stepper = Recorder(stepper, self.tape)
                parts.append(decode(stepper, self.head, chosen, uniforms[rows], self.stop_ids, slopes))
                if isinstance(stepper, Recorder):
                    self.tape.add(chosen, parts[-1], stepper.places)
                start += len(rows)
        back = torch.tensor(order).argsort()
        ids, lengths, log_probs = (
            torch.cat([getattr(part, name) for part in parts])[back] for name in ("ids", "lengths", "log_probs")
        )
        kept = [part.slopes for part in parts if part.slopes is not None]
        return Decoded(ids, lengths, log_probs, take(torch.cat(kept), back) if kept else None)

    def _start_tape(self, tokens: int) -> bool:
        """Not if checkpointing saves memory: it would run the forward pass again, without the tape."""
        network, shortcuts = self.network, self.shortcuts
        self.tape.clear()
        if not (shortcuts.tape and self.weights is None) or network.checkpoints:
            return False
        dtype = shortcuts.autocast or network.base.dtype
        self.tape.start(tokens, self.memory.spare, dtype, network.base.get_output_embeddings())
        return True

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """As `running`, with the shortcuts that serve one token at a time."""
        shortcuts = self.shortcuts
        with torch.no_grad(), ExitStack() as stack:
            if shortcuts.spread:
                stack.enter_context(spread_over_cores(self.network.model))
            stack.enter_context(self.running())
            if shortcuts.merge:
                stack.enter_context(self._merged.applied(shortcuts.autocast, keep=shortcuts.static))
            if shortcuts.static:
                stack.enter_context(self._halves.applied(self.memory.spare))
            yield

    def plain_stepper(self, prompt: int, each: int) -> tuple[Stepper, int]:
        """A stepper whose samples may change rows between tokens, and how many fit in memory."""
        self._drop_failed()
        return self._stepper(prompt, each, self.shortcuts.without(["static", "branch"]))

    def score(self, prompts: list[Ids], ids: Tensor, lengths: Tensor) -> Tensor:
        """Per-token log-probabilities, shaped like `ids`, and 0 past each length."""
        log_probs = torch.zeros(ids.shape)

        def read(chunk: Chunk, states: Tensor, node: Tensor) -> None:
            log_probs[chunk.at] = self.head.log_probs(states, node, ids[chunk.at]).to(log_probs)

        self.visit(prompts, ids, lengths, read)
        return log_probs

    def visit(
        self, prompts: list[Ids], ids: Tensor, lengths: Tensor, read: Callable[[Chunk, Tensor, Tensor], None]
    ) -> None:
        """Run the network without gradients. `read` gets each chunk, with the `states` and `node` that `head` takes.

        If memory runs out, it gets the same tokens again in smaller chunks.
        """

        def work() -> None:
            chunks = self.chunks(prompts, ids, lengths)
            with self.running(), torch.no_grad():
                for chunk in chunks:
                    read(chunk, *chunk_states(self.network, self.shortcuts, chunk))

        self.memory.retrying(work, self.pass_bytes(prompts, ids))

    def pass_bytes(self, prompts: list[Ids], ids: Tensor, backward: bool = False) -> int:
        """What one pass over all these samples would take."""
        width, sizes = _width(prompts, ids), self.memory.sizes
        return len(prompts) * width * (sizes.token(width, backward) + sizes.logits)

    def chunks(
        self, prompts: list[Ids], ids: Tensor, lengths: Tensor, samples: int = 10**9, backward: bool = False
    ) -> list[Chunk]:
        """Forward passes that each fit in memory, and hold no more tokens than `samples` sequences would."""
        if not prompts:
            return []
        self._drop_failed()
        width = _width(prompts, ids)
        tokens = min(self._max_tokens(width, backward), samples * width)
        if backward and self.memory.checkpoints(width) and self.world.whole is nullcontext:
            self.network.enable_checkpointing()  # Sharded processes would all have to decide alike.
        return plan_chunks(self.network, self.shortcuts, prompts, ids, lengths, tokens)

    def differentiate(
        self,
        chunk: Chunk,
        ids: Tensor,
        through: nn.Module | None,
        known: tuple[Tensor, Tensor | None] | None,
        soft_targets: tuple[Tensor, Tensor] | None = None,
        centring: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """The chunk's log-probabilities, and its sum of weights·log π(options), with their graphs.

        Args:
            chunk: One of `chunks`.
            ids: The whole batch's.
            through: The distributed wrapper.
            known: The log-probabilities under these same weights, and the decoder's slopes if it kept them. With
                slopes, the output layer, often half of the work, is skipped.
            soft_targets: Each token's options, and their weights.
            centring: The share of their mean to take from the gradients of the states before each first token.
        """
        with self._autocast():
            states, node = chunk_states(self.network, self.shortcuts, chunk, through)
            if centring:
                first = upload(node[chunk.position == 0].unique(), states.device)
                states.register_hook(
                    lambda pull: pull.index_put((first,), pull[first] - centring * pull[first].mean(0))
                )
            values, slopes = (
                None if part is None else upload(take(part, *chunk.at), states.device) for part in known or [None] * 2
            )
            if values is None or slopes is None:
                log_probs = self.head.log_probs(states, node, ids[chunk.at], values)
            else:
                log_probs = with_slopes(values, states[upload(node, states.device)], slopes)
            if soft_targets is None:
                return log_probs, log_probs.new_zeros(())
            options, weights = take(soft_targets[0], *chunk.at).long(), take(soft_targets[1], *chunk.at)
            return log_probs, self.head.weighted_log_probs(
                states, node, ids[chunk.at], log_probs, options, weights
            ).sum()

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Covers forward and backward. Only layers that checkpoint are in training mode, since they need it to."""
        self._static.make_room()
        evaluating(self.network.model)
        for module in modules_of(self.network.model):
            if vars(module).get("gradient_checkpointing") is True:
                module.training = True
        try:
            with self._faster_layers():
                yield
        finally:
            evaluating(self.network.model)
            self.head.release()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The network computes this distribution, in its precision."""
        evaluating(self.network.model)
        with ExitStack() as stack:
            if self.weights is not None:
                stack.enter_context(self.weights.applied())
            stack.enter_context(self._faster_layers())
            stack.enter_context(self._autocast())
            # Inside a caller's own autocast, casts of other weights would outlive their swap.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.callback(self.head.release)
            yield

    def _drop_failed(self) -> None:
        if self.agreement and (left := self.shortcuts.without(self.agreement.dropped)) != self.shortcuts:
            self._static.release()
            self.use(left)

    @contextmanager
    def _faster_layers(self) -> Iterator[None]:
        shortcuts = self.shortcuts
        with any_shape(), ExitStack() as stack:
            if shortcuts.merge and self.network.device.type == "cpu":
                stack.enter_context(self._merged.unpacked(shortcuts.autocast))
            if shortcuts.fuse:
                stack.enter_context(fused(self.network.model))
            yield

    def _autocast(self) -> torch.autocast:
        dtype = self.shortcuts.autocast
        return torch.autocast(self.network.device.type, dtype, enabled=dtype is not None)

    def _max_tokens(self, width: int, backward: bool = False) -> int:
        planned = self.memory.tokens(width, backward, not self.shortcuts.head)
        return min(self.chunk_tokens or planned, planned) if self.memory.shrunk else self.chunk_tokens or planned

    def _stepper(self, prompt: int, each: int, shortcuts: Shortcuts | None = None) -> tuple[Stepper, int]:
        """How to decode about `each` samples per prompt of up to this length, and how many at once fit in memory."""
        network, shortcuts, new = self.network, shortcuts or self.shortcuts, self.max_new_tokens
        stepper = (CachedStepper if shortcuts.cache else Stepper)(network, shortcuts.head)
        # A row's own tokens are kept fewer than its prompt's, since every sample attends to them all.
        width, length = min(each, prompt // new), prompt + new
        if shortcuts.static and length < network.reach:
            stepper = self._static
        elif shortcuts.branch and width >= 2 and self.shared_prompt <= prompt < network.reach / 2:
            stepper, length = BranchStepper(network, shortcuts.head, width), prompt // width + new
        most = self.memory.rows(prompt, length, each)
        if not shortcuts.cache:
            most = min(most, self._max_tokens(length) // length)
        elif self.chunk_tokens:  # Its only large pass is over the distinct prompts.
            most = min(most, self.chunk_tokens * each // prompt)
        return stepper, max(1, min(most, self.chunk_samples or most))


def _width(prompts: list[Ids], ids: Tensor) -> int:
    return max(map(len, prompts), default=0) + ids.shape[1]


def _share(left: int, most: int, each: int) -> int:
    """Equal shares of at most `most` samples, which keep a prompt's `each` together where they can."""
    unit = each if each <= most else 1
    return unit * math.ceil(left / unit / math.ceil(left / (most - most % unit)))


def unpadded(ids: Tensor, lengths: Tensor) -> list[Ids]:
    return [tuple(row[:length]) for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]


def padded(completions: Sequence[Sequence[int]], width: int) -> tuple[Tensor, Tensor]:
    """The ids and lengths of given completions."""
    ids = torch.tensor([[*row, *[0] * (width - len(row))] for row in completions], dtype=torch.long)
    return ids, torch.tensor([len(row) for row in completions])
