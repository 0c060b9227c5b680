"""Choose a model's shortcuts at start-up: each is kept only if it reproduces the model's own forward pass."""

import copy
import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch

from ..devices import gpu_module
from .agreement import Agreement, gap, rounding_noise, tolerance
from .decoding import Decoded
from .heads import ModuleHead
from .model import LanguageModel
from .network import Network, Shortcuts, ShortcutWarning
from .weights import fusable

logger = logging.getLogger(__name__)

type Precision = torch.dtype | Literal["auto"] | None

# The mean absolute error per token, in nats, that we accept from a reduced precision that nobody asked for.
_AUTOCAST_ERROR = 0.02
# Smaller models are bound by overhead, so fewer bits would cost accuracy and buy nothing.
_WORTH_HALVING = 10_000_000


def choose_shortcuts(lm: LanguageModel, precision: Precision = "auto", sharded: bool = False) -> None:
    """Turn on every shortcut that passes, and set `lm.exact`. `lm.agreement` then keeps checking them.

    Args:
        lm: The model to check.
        precision: An autocast dtype, None for the weights' own, or `"auto"` for the first half precision that this
            device runs fast and whose measured error is small.
        sharded: FSDP or DeepSpeed will own the weights, so they may be used only through the model's own forward.
    """
    network, probe, chosen = lm.network, _Probe(lm), Shortcuts()
    gpu = gpu_module(network.device)
    lm.plan()

    def attempt(error: Callable[[Shortcuts], float], limit: float | None = None, **change: Any) -> None:
        nonlocal chosen
        limit = probe.tolerance if limit is None else limit
        try:
            found = error(replace(chosen, **change))
            problem = None if found <= limit else f"it is off by {found:.2g}, where {limit:.2g} is allowed"
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Architectures refuse a mask or a cache in any number of ways.
            problem = repr(failure)
        if problem is None:
            chosen = replace(chosen, **change)
            return
        message = f"{type(network.base).__name__} cannot use {change}, so it takes the plain path: {problem}"
        if gpu and change.keys() & {"head", "cache", "static"}:  # Each costs several times the time or memory.
            warnings.warn(message, ShortcutWarning, stacklevel=3)
        else:
            logger.info("%s", message)

    # These are checked before any autocast, so with float32 weights no rounding can hide a fault.
    probe.compare_with(chosen)
    if not sharded:
        attempt(probe.head_error, head=True)
        if chosen.head and probe.noise:
            probe.compare_with(chosen)  # The model's own logits are the coarsest part of its pass.
        attempt(probe.scoring_error, share=True)
        if fusable(network.model):
            attempt(probe.scoring_error, fuse=True)
    attempt(probe.decoding_error, cache=True)
    masks = chosen.cache and chosen.share and network.reach and not network.is_encoder_decoder
    if masks:
        attempt(probe.branching_error, branch=True)
    if not sharded and network.device.type == "cpu" and torch.get_num_threads() > 1:
        attempt(probe.decoding_error, spread=True)
    if not sharded and 0 < lm.merged_bytes <= lm.memory.spare * 2:
        attempt(probe.decoding_error, merge=True)
    # It holds the decoder's own numbers, which are checked. 4-bit layers must have their dense copies.
    if chosen.cache and chosen.head and network.device.type == "cpu":
        chosen = replace(chosen, tape=chosen.merge or not getattr(network.base, "is_quantized", False))
    if precision != "auto":
        chosen = replace(chosen, autocast=precision)
    elif not sharded and _may_halve(network):
        attempt(probe.scoring_error, _AUTOCAST_ERROR, autocast=torch.bfloat16)
    if chosen.autocast is not None:
        probe.compare_with(Shortcuts(head=chosen.head, autocast=chosen.autocast))
    if masks and gpu and len({parameter.device for parameter in network.model.parameters()}) == 1:
        attempt(probe.decoding_error, static=True)
        chosen = replace(chosen, static=chosen.static and probe.lm._static.failure is None)
    lm.exact = network.computes_in_float32 and chosen.autocast is None
    lm.agreement = Agreement(probe.noise)
    lm.use(chosen)
    probe.lm._static.release()
    lm.plan()


def check_adapters(network: Network) -> None:
    """Refuse adapters whose scores fail, vary or have no gradient."""
    configs = getattr(network.model, "peft_config", None)
    if not configs:
        return
    name = " and ".join(sorted({type(config).__name__ for config in configs.values()}))
    if any(getattr(config, "sample_at_inference", False) for config in configs.values()):
        raise ValueError(f"With sample_at_inference, {name} gives no exact probabilities. Turn it off.")
    ids = torch.arange(1, 4, device=network.device)[None] % network.vocabulary
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if network.is_encoder_decoder else {})}
    try:
        with torch.enable_grad():
            logits = network(False, None, **inputs)[0]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The model with this {name} adapter cannot score token ids alone ({type(error).__name__}: {error}). "
            "Change its settings, or use another, such as plain LoRA."
        ) from error
    if logits.isnan().any():
        raise ValueError(
            f"The model with this {name} adapter gives NaN before any training. DoRA does so on a layer with a row "
            "of zeros, such as an output layer tied to a padding embedding, and float16 can overflow."
        )
    if not logits.requires_grad:
        raise ValueError(
            f"No trainable weight of this {name} adapter reaches the model's output. If it is merged, call "
            "unmerge_adapter(); otherwise target layers that the model uses for text."
        )


def _may_halve(network: Network) -> bool:
    if not network.is_float32 or network.base.num_parameters() < _WORTH_HALVING:
        return False
    if gpu := gpu_module(network.device):
        return gpu.is_bf16_supported(including_emulation=False)
    return network.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _Probe:
    """A small batch with unequal, repeated prompts. Its completions are the model's own, so they are typical."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm = lm.variant(stop_ids=(), max_new_tokens=4, chunk_tokens=None, agreement=None)
        network = lm.network
        words = lm.tokenizer("The report was read by many people.", add_special_tokens=False).input_ids
        if len(set(words)) < 4:
            words = [5, 1, 4, 2, 3, 2]
        text = tuple(token % network.vocabulary for token in words)[: max(1, min(6, (network.context or 99) - 4))]
        self.prompts = [text, text[-1:], text, text[1:4] or text]
        if not network.computes_in_float32:
            self.prompts *= 2  # Rounding noise takes more tokens to measure.

    def compare_with(self, plain: Shortcuts) -> None:
        """Measure errors from this path, and allow for its rounding noise."""
        self.plain, self.drawn = plain, self._sample(plain)
        rounds = plain.autocast is not None or not self.lm.network.computes_in_float32
        self.noise = rounding_noise(self.lm, self.prompts, self.drawn.ids, self.drawn.lengths) if rounds else 0.0
        self.tolerance = tolerance(self.noise, self.drawn.ids.numel())

    def _sample(self, shortcuts: Shortcuts) -> Decoded:
        self.lm.use(shortcuts)
        return self.lm.sample(self.prompts, self.lm.uniforms(len(self.prompts), 0))

    def _error(self, shortcuts: Shortcuts, drawn: Decoded) -> float:
        scoring = self.lm.variant()
        scoring.use(shortcuts)
        return gap(scoring.score(self.prompts, drawn.ids, drawn.lengths), drawn.log_probs, drawn.lengths)

    def scoring_error(self, shortcuts: Shortcuts) -> float:
        return self._error(shortcuts, self.drawn)

    def decoding_error(self, shortcuts: Shortcuts) -> float:
        drawn = self._sample(shortcuts)
        if shortcuts.static:
            drawn = self.lm.sample(self.prompts, self.lm.uniforms(len(self.prompts), 1))  # Reuses the graph.
        return self._error(self.plain, drawn)

    def branching_error(self, shortcuts: Shortcuts) -> float:
        probe = copy.copy(self)
        probe.lm = self.lm.variant(max_new_tokens=3, shared_prompt=1)
        probe.prompts = [self.prompts[0], self.prompts[-1]] * (len(self.prompts) // 2)
        return probe.decoding_error(shortcuts)

    def head_error(self, shortcuts: Shortcuts) -> float:
        """Also feeds the output layer huge states, where a soft cap that we missed would show."""
        network = self.lm.network
        ids, _ = network.padded(self.prompts[:1])
        inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if network.is_encoder_decoder else {})}
        head = ModuleHead(1.0, network.base)
        with torch.no_grad():
            ours = head.logits(network(True, **inputs)[0] * 64)
            with head.module.register_forward_pre_hook(lambda _, arguments: (arguments[0] * 64,)):
                theirs = network(False, **inputs)[0].float().to(ours.device)
        error = float((ours - theirs).abs().max() / theirs.abs().max())
        return max(error - 2 * network.resolution(None), self.scoring_error(shortcuts))
