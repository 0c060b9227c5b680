"""Output layers whose logits are taken as they come, a few rows at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ...devices import upload
from ..draws import draw_evenly, draw_one

LOG2_E = math.log2(math.e)


class Head:
    """For a model that has applied its own output layer, so that states are already logits."""

    # Whether `sample` can give ∂log π/∂state, which lets the backward pass skip the layer.
    gives_slopes = False

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def logits(self, states: Tensor) -> Tensor:
        """Tempered float32 logits."""
        return states.float() if self.temperature == 1 else states.float() * (1 / self.temperature)

    def sample(
        self, states: Tensor, node: Tensor, uniforms: Tensor, slopes: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Tokens, their log-probabilities and, if asked, ∂log π/∂state. `uniforms` is `(tokens, 2)`."""
        masses = self.shifted_bits(states).exp2_()
        tokens, chosen, totals = draw_one(masses, node, uniforms)
        tokens, log_probs = tokens.clamp(max=self._vocabulary(masses) - 1), chosen.log() - totals.log()[node]
        return tokens, log_probs, self._slopes(masses, totals, node, tokens) if slopes else None

    def log_probs(self, states: Tensor, node: Tensor, tokens: Tensor, known: Tensor | None = None) -> Tensor:
        """Differentiable when `states` is. `node` is ascending and on the CPU. `known` values may be reused."""
        parts = blocks(states, node, tokens)
        if torch.is_grad_enabled():
            return torch.cat([self._recomputed_log_probs(*part) for part in parts])
        return torch.cat([self._in_place_log_probs(*part)[0] for part in parts])

    def options(
        self, states: Tensor, node: Tensor, tokens: Tensor, listed: Tensor, offsets: Tensor, draws: int
    ) -> list[Tensor]:
        """The tokens' log-probabilities, and options with chances that stand for each token's whole distribution.

        The options are the `listed` tokens, at their exact probabilities, and `draws` draws that share the rest.
        `offsets` holds a uniform number for each token.
        """
        found, listed = [], upload(listed, states.device)
        for block, own, chosen, offset in blocks(states, node, tokens, offsets):
            log_probs, masses, totals = self._in_place_log_probs(block, own, chosen)
            exact, size = _at(masses, own[:, None], listed), masses.shape[2]
            masses[listed // size, :, listed % size] = 0
            drawn, rest = draw_evenly(masses, own, offset, draws)
            shares = torch.cat([exact, (rest[own, None] / draws).expand(-1, draws)], 1)
            options = torch.cat([listed.expand(len(own), -1), drawn], 1).clamp(max=self._vocabulary(masses) - 1)
            found.append((log_probs, options, shares / totals[own, None]))
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def weighted_log_probs(
        self, states: Tensor, node: Tensor, tokens: Tensor, log_probs: Tensor, options: Tensor, weights: Tensor
    ) -> Tensor:
        """Σ weights·log π(options) at each token, given the tokens' own `log_probs`."""
        parts = blocks(states, node, options, weights)
        return torch.cat([(self._recomputed_log_probs(b, own[:, None], ids) * w).sum(1) for b, own, ids, w in parts])

    def release(self) -> None:
        """Free whatever is kept between calls."""

    def _recomputed_log_probs(self, states: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        """The backward pass makes the logits again, so that only one block's exist at a time."""
        return checkpoint(lambda block: self.logits(block).log_softmax(1)[node, tokens], states, use_reentrant=False)

    @torch.no_grad()
    def _in_place_log_probs(self, states: Tensor, node: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also every token's unnormalised mass, laid out as in `shifted_bits`, and each node's total."""
        bits = self.shifted_bits(states)
        picked, masses = _at(bits, node, tokens), bits.exp2_()
        totals = masses.sum(2).sum(0)
        return picked / LOG2_E - totals.log()[node], masses, totals

    def shifted_bits(self, states: Tensor) -> Tensor:
        """Logits in base 2, whose exponential is cheaper, less each row's largest. The caller may overwrite them.

        The shape is `(parts, nodes, size)`: token k is entry `k % size` of part `k // size`, and padding is `-inf`.
        """
        bits = self._bits(states)
        return bits.sub_(bits.amax(2, keepdim=True).amax(0))

    def _bits(self, states: Tensor) -> Tensor:
        return (self.logits(states) * LOG2_E)[None]

    def _vocabulary(self, masses: Tensor) -> int:
        return masses.shape[2]

    def _slopes(self, masses: Tensor, totals: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        raise TypeError(f"A {type(self).__name__} gives no slopes.")


class ModuleHead(Head):
    """Runs the model's output layer, whatever it is, and applies the model's scale, extra bias and soft cap."""

    def __init__(self, temperature: float, model: PreTrainedModel) -> None:
        super().__init__(temperature)
        settings = vars(model.config.get_text_config())

        def setting(*names: str) -> float | None:
            return next((settings[name] for name in names if settings.get(name)), None)

        self.module = model.get_output_embeddings()
        self.scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        self.cap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        self.extra_bias: Tensor | None = getattr(model, "final_logits_bias", None)

    def logits(self, states: Tensor) -> Tensor:
        logits = self.module(states).to(states.device).float()
        if self.extra_bias is not None:
            logits = logits + self.extra_bias.to(logits.device)
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh() * (self.cap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)


def blocks(states: Tensor, node: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few states at a time, with their tokens' rows among them and their share of each of `per_token`."""
    # A narrow model's time goes to passes over the logits, which are quicker while those fit a CPU's cache.
    rows = (64 if states.shape[1] < 512 else 256) if states.is_cpu else 2048
    sizes = (node // rows).bincount().tolist()
    shares = (upload(values, states.device).split(sizes) for values in (node % rows, *per_token))
    return zip(states.split(rows), *shares, strict=True)


def _at(bits: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
    return bits[tokens // bits.shape[2], node, tokens % bits.shape[2]]
