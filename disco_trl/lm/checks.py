"""Choose a model's shortcuts at start-up: each is kept only if it reproduces the model's own forward pass."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from .head import Head
from .model import LanguageModel
from .network import Network, Shortcuts

logger = logging.getLogger(__name__)

Precision = torch.dtype | Literal["auto"] | None

# Mean absolute error per token, in nats: what rounding explains in float32 and in fewer bits, and what we accept
# from a reduced precision that nobody asked for.
_FLOAT32_ERROR, _ROUNDED_ERROR, _AUTOCAST_ERROR = 2e-3, 0.2, 0.02
# Smaller models are bound by overhead, so fewer bits would cost accuracy and buy nothing.
_WORTH_HALVING = 10_000_000


def choose_shortcuts(lm: LanguageModel, precision: Precision = "auto", sharded: bool = False) -> None:
    """Turn on every shortcut that passes, and set `lm.exact`.

    Args:
        lm: The model to check.
        precision: An autocast dtype, None for the weights' own, or `"auto"` for the first half precision that this
            device runs fast and whose measured error is small.
        sharded: FSDP or DeepSpeed will own the weights, so they may be used only through the model's own forward.
    """
    network = lm.network
    probe = _Probe(lm)
    full = network.is_float32
    tolerance = _FLOAT32_ERROR if full else _ROUNDED_ERROR
    chosen = Shortcuts()

    def attempt(error: Callable[[Shortcuts], float], limit: float = tolerance, **change: Any) -> bool:
        nonlocal chosen
        try:
            found: Any = error(replace(chosen, **change))
            passed = found <= limit
        except Exception as failure:  # Architectures refuse a mask or a cache in any number of ways.
            found, passed = repr(failure), False
        if passed:
            chosen = replace(chosen, **change)
        else:
            logger.info("%s cannot use %s, so it takes the plain path: %s", type(network.base).__name__, change, found)
        return passed

    if not sharded:
        attempt(probe.head_error, head=True)
        attempt(probe.scoring_error, share=True)
    attempt(probe.decoding_error, cache=True)
    if chosen.cache and chosen.share and not network.is_encoder_decoder:
        attempt(probe.branching_error, branch=True)
    if not sharded and network.device.type == "cpu" and torch.get_num_threads() > 1:
        attempt(probe.decoding_error, spread=True)
    if not sharded and 0 < lm.merged_bytes <= network.memory_budget * 2:
        attempt(probe.decoding_error, merge=True)
    if precision != "auto":
        chosen = replace(chosen, autocast=precision)
    elif (
        full and not sharded and network.base.num_parameters() >= _WORTH_HALVING and _has_fast_bfloat16(network.device)
    ):
        attempt(probe.scoring_error, _AUTOCAST_ERROR, autocast=torch.bfloat16)
    lm.exact = network.computes_in_float32 and chosen.autocast is None
    single_gpu = network.device.type == "cuda" and len({p.device for p in network.model.parameters()}) == 1
    if single_gpu and chosen.cache and chosen.share and not network.is_encoder_decoder:
        attempt(probe.decoding_error, tolerance if lm.exact else _ROUNDED_ERROR, static=True)
    lm.use(chosen)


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


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _Probe:
    """A small batch with unequal, repeated prompts. Its completions are the model's own, so they are typical."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm = lm.variant(stop_ids=(), max_new_tokens=4, chunk_tokens=None)
        network = lm.network
        words = lm.tokenizer("The report was read by many people.", add_special_tokens=False).input_ids
        if len(set(words)) < 4:
            words = [5, 1, 4, 2, 3, 2]
        text = tuple(token % network.vocabulary for token in words)[: max(1, min(6, (network.context or 99) - 4))]
        self.prompts = [text, text[-1:], text, text[1:4] or text]
        self._plain: tuple[Tensor, Tensor, Tensor] | None = None

    def _sample(self, shortcuts: Shortcuts) -> Any:
        self.lm.use(shortcuts)
        return self.lm.sample(self.prompts, self.lm.uniforms(len(self.prompts), 0))

    def _score(self, shortcuts: Shortcuts, ids: Tensor, lengths: Tensor) -> Tensor:
        self.lm.use(shortcuts)
        return self.lm.score(self.prompts, ids, lengths)

    def scoring_error(self, shortcuts: Shortcuts) -> float:
        if self._plain is None:
            drawn = self._sample(Shortcuts())
            self._plain = drawn.ids, drawn.lengths, drawn.log_probs
        ids, lengths, expected = self._plain
        return float((self._score(shortcuts, ids, lengths) - expected).abs().mean())

    def decoding_error(self, shortcuts: Shortcuts) -> float:
        drawn = self._sample(shortcuts)
        if shortcuts.static:
            drawn = self.lm.sample(self.prompts, self.lm.uniforms(len(self.prompts), 1))  # Reuses the graph.
        return float((self._score(Shortcuts(), drawn.ids, drawn.lengths) - drawn.log_probs).abs().mean())

    def branching_error(self, shortcuts: Shortcuts) -> float:
        probe = copy.copy(self)
        probe.lm = self.lm.variant(max_new_tokens=3, shared_prompt=1)
        probe.prompts = [self.prompts[0], self.prompts[-1]] * 2
        return probe.decoding_error(shortcuts)

    def head_error(self, shortcuts: Shortcuts) -> float:
        """Also feeds the output layer huge states, where a soft cap that we missed would show."""
        network = self.lm.network
        ids, _ = network.padded(self.prompts[:1])
        inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if network.is_encoder_decoder else {})}
        head = Head(1.0, network.base)
        assert head.module is not None
        with torch.no_grad():
            ours = head.logits(network(True, **inputs)[0] * 64)
            with head.module.register_forward_pre_hook(lambda _, arguments: (arguments[0] * 64,)):
                theirs = network(False, **inputs)[0].float()
        return max(float((ours - theirs).abs().max() / theirs.abs().max()), self.scoring_error(shortcuts))
