"""Tell rounding from a wrong shortcut, by how far two ways to the same log-probabilities differ."""

import math
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .decoding import Decoded
from .network import ShortcutWarning
from .prompts import Ids

if TYPE_CHECKING:
    from .model import LanguageModel

# What float32 kernels may differ by, in nats per token.
_FLOAT32_ERROR = 2e-3
# A spot check scores this many samples. It is made at calls 1, 2, 4 and 8, and then at every 16th.
_ROWS, _EVERY = 4, 16
# The order in which shortcuts come under suspicion.
_SUSPECTS = ("static", "merge", "branch", "spread", "fuse", "share", "head", "cache")


@dataclass(eq=False)
class Agreement:
    """Checks, as they really run, that decoding and scoring give the same log-probabilities.

    The count of calls starts again whenever the model is wrapped, moved or hooked, or its adapters change. All variants
    of a `LanguageModel` share one of these.

    Attributes:
        noise: The largest `rounding_noise` so far.
        dropped: The shortcuts that failed.
        latest: What the last check found, in nats per sample.
    """

    noise: float
    dropped: set[str] = field(default_factory=set)
    latest: float = 0.0
    _calls: Counter[int] = field(default_factory=Counter)

    def sample(self, lm: LanguageModel, prompts: list[Ids], uniforms: Tensor, slopes: bool) -> Decoded:
        """The samples, drawn again without any shortcut that fails."""
        drawn = lm.decode(prompts, uniforms, slopes)
        if not self._is_due(lm):
            return drawn
        rows = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))[:: math.ceil(len(prompts) / _ROWS)]
        checked = [prompts[row] for row in rows]

        def compare(lm: LanguageModel, drawn: Decoded) -> tuple[float, int]:
            lengths = drawn.lengths[rows]
            scored = lm.score(checked, drawn.ids[rows], lengths)
            self.latest = float((scored - drawn.log_probs[rows]).sum(1).abs().mean())
            return gap(scored, drawn.log_probs[rows], lengths), int(lengths.sum())

        found, tokens = compare(lm, drawn)
        if found > tolerance(self.noise, tokens):  # Longer texts and trained weights may round more.
            self.noise = max(self.noise, rounding_noise(lm, checked, drawn.ids[rows], drawn.lengths[rows]))
        if found <= tolerance(self.noise, tokens):
            return drawn
        problem = f"Sampling and scoring with {type(lm.network.base).__name__} differ by {found:.2g} nats per token"
        suspects = [name for name in _SUSPECTS if getattr(lm.shortcuts, name)]
        for names in [*([name] for name in suspects), *[suspects] * (len(suspects) > 1)]:
            trial = lm.variant(agreement=None)
            trial.use(lm.shortcuts.without(names))
            again = trial.decode(prompts, uniforms, slopes)
            left, tokens = compare(trial, again)
            if left <= tolerance(self.noise, tokens):
                self.dropped.update(names)
                remedy = f"They agree without the shortcut {', '.join(names)}, which is now off"
                warnings.warn(f"{problem}. {remedy}, and the batch was drawn again.", ShortcutWarning, stacklevel=3)
                return again
        if not math.isfinite(found):
            raise FloatingPointError("The model's scores are not finite. Lower the learning rate, or avoid float16.")
        self.noise = found
        warnings.warn(
            f"{problem}, even with every shortcut off. The model's own pass is random or depends on the length of its "
            "input, so importance weights are off by about that much.",
            stacklevel=3,
        )
        return drawn

    def _is_due(self, lm: LanguageModel) -> bool:
        state = hash((lm.weights is None, lm.shortcuts, lm.network.wiring()))
        if len(self._calls) > 64:
            self._calls.clear()
        self._calls[state] += 1
        return self._calls[state].bit_count() == 1 or self._calls[state] % _EVERY == 0


def gap(first: Tensor, second: Tensor, lengths: Tensor) -> float:
    """The mean absolute difference per token. Infinite if either is NaN."""
    return float(((first - second).abs().sum() / lengths.sum()).nan_to_num(math.inf))


def rounding_noise(lm: LanguageModel, prompts: list[Ids], ids: Tensor, lengths: Tensor) -> float:
    """The `gap` from changing the embeddings in their last bit, after which everything rounds differently."""
    resolution = lm.network.resolution(lm.shortcuts.autocast)

    def nudge(module: nn.Module, inputs: tuple, embedded: Tensor) -> Tensor:
        odd = torch.arange(embedded.shape[-1], device=embedded.device) % 2
        return (embedded * (1 + resolution * odd)).to(embedded.dtype)

    before = lm.score(prompts, ids, lengths)
    with ExitStack() as hooks:
        for module in lm.network.base.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(nudge))
        noise = gap(lm.score(prompts, ids, lengths), before, lengths)
    return noise if math.isfinite(noise) else 0.0


def tolerance(noise: float, tokens: int) -> float:
    """The largest `gap` that rounding explains. A mean over few tokens strays further."""
    return _FLOAT32_ERROR + noise * (2 + 8 / math.sqrt(tokens))
