"""From a network's outputs to tokens and log-probabilities, a few rows of logits at a time.

`states` is `(nodes, width)`, with one row for each distinct prefix. `node` gives each token's row.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_BLOCK = 256
_LOG2_E = math.log2(math.e)


class Head:
    """The model's output layer with its scale, bias and soft cap. Without a model, states are already logits."""

    def __init__(self, temperature: float, model: Any = None) -> None:
        self.temperature = temperature
        self.module = None if model is None else model.get_output_embeddings()
        settings = {} if model is None else vars(model.config.get_text_config())

        def setting(*names: str) -> Any:
            return next((settings[name] for name in names if settings.get(name)), None)

        self.scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        self.cap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        self.extra_bias = getattr(model, "final_logits_bias", None)
        # With a frozen linear head, ∂log π/∂state is the token's row less the expected row: no logits are kept.
        self.is_frozen_linear = (
            type(self.module) is nn.Linear
            and self.cap is None
            and "forward" not in vars(self.module)
            and not any(parameter.requires_grad for parameter in self.module.parameters())
        )
        self._centred: Tensor | None = None
        self._scratch: Tensor | None = None

    def logits(self, states: Tensor) -> Tensor:
        """Tempered float32 logits."""
        logits = (states if self.module is None else self.module(states)).float()
        if self.extra_bias is not None:
            logits = logits + self.extra_bias
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh() * (self.cap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def sample(
        self, states: Tensor, node: Tensor, uniforms: Tensor, slopes: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Tokens, their log-probabilities and, if asked, ∂log π/∂state. `uniforms` is `(tokens, 2)`.

        Inverse CDF in two levels, a block and then a token in it, which reads the vocabulary only once.
        """
        masses = self._shifted_bits(states).exp2_()
        size = masses.shape[1]
        whole = size - size % _BLOCK
        blocks = masses[:, :whole].unflatten(1, (whole // _BLOCK, _BLOCK)).sum(2)
        blocks = torch.cat([blocks, masses[:, whole:].sum(1, keepdim=True)], 1)
        candidates = _draw(blocks[node], uniforms[:, :1]) * _BLOCK + torch.arange(_BLOCK, device=node.device)
        inside = masses[node[:, None], candidates.clamp(max=size - 1)].masked_fill(candidates >= size, 0)
        chosen = _draw(inside, uniforms[:, 1:])
        tokens, totals = candidates.gather(1, chosen)[:, 0].clamp(max=size - 1), blocks.sum(1)
        log_probs = inside.gather(1, chosen)[:, 0].log() - totals.log()[node]
        return tokens, log_probs, self._slopes(masses, totals, node, tokens) if slopes else None

    def log_probs(self, states: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        """Differentiable when `states` is. `node` is ascending and on the CPU."""
        rows = 256 if states.device.type == "cpu" else 2048
        starts = torch.arange(0, len(states) + rows, rows)
        edges = torch.searchsorted(node, starts).tolist()
        node, tokens, parts = node.to(states.device), tokens.to(states.device), []
        for index, block in enumerate(states.split(rows)):
            span = slice(edges[index], edges[index + 1])
            arguments = (block, node[span] - index * rows, tokens[span])
            if torch.is_grad_enabled() and not self.is_frozen_linear:
                parts.append(checkpoint(self._plain_log_probs, *arguments, use_reentrant=False))
            else:
                parts.append(self._in_place_log_probs(*arguments))
        return torch.cat(parts)

    def release(self) -> None:
        self._scratch = None

    def _plain_log_probs(self, states: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        return self.logits(states).log_softmax(1)[node, tokens]

    def _in_place_log_probs(self, states: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            bits = self._shifted_bits(states)
            picked, masses = bits[node, tokens], bits.exp2_()
            totals = masses.sum(1)
            log_probs = picked / _LOG2_E - totals.log()[node]
            if not states.requires_grad:
                return log_probs
            slopes = self._slopes(masses, totals, node, tokens)
        return with_slopes(log_probs, states[node], slopes)

    def _shifted_bits(self, states: Tensor) -> Tensor:
        """Logits in base 2, whose exponential is cheaper, less each row's largest. The caller may overwrite them."""
        if not self.is_frozen_linear:
            bits = self.logits(states) * _LOG2_E
        else:
            assert self.module is not None
            weight, factor = self._weight(), _LOG2_E * self.scale / self.temperature
            if weight.dtype == torch.float32:
                # A fresh block of this size costs a page fault for every 4 KiB.
                if self._scratch is None or len(self._scratch) < len(states):
                    self._scratch = weight.new_empty(len(states), len(weight))
                bits = torch.mm(states.float() * factor, weight.T, out=self._scratch[: len(states)])
            else:
                bits = (states.to(weight.dtype) @ weight.T)[:, : self.module.out_features].float().mul_(factor)
            for bias in (self.module.bias, self.extra_bias):
                if bias is not None:
                    bits.add_(bias, alpha=factor)
        return bits.sub_(bits.amax(1, keepdim=True))

    def _weight(self) -> Tensor:
        """In half precision, the rows less their mean: the softmax is the same, and small logits round less."""
        assert self.module is not None
        weight = self.module.weight
        device = weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        if dtype == torch.float32:
            return weight
        if self._centred is None or (self._centred.dtype, self._centred.device) != (dtype, weight.device):
            centred = (weight - weight.mean(0, dtype=torch.float32)).to(dtype)
            self._centred = nn.functional.pad(centred, (0, 0, 0, -len(weight) % 64))  # Tensor cores want whole tiles.
        return self._centred

    def _slopes(self, masses: Tensor, totals: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        weight = self._weight()[: masses.shape[1]]
        expected = (masses.to(weight.dtype) @ weight).float() / totals[:, None]
        return (weight[tokens].float() - expected[node]) * (self.scale / self.temperature)


def with_slopes(log_probs: Tensor, states: Tensor, slopes: Tensor) -> Tensor:
    """`log_probs`, with gradient `slopes` with respect to `states`."""
    return log_probs + ((states - states.detach()) * slopes).sum(-1)


def _draw(masses: Tensor, uniforms: Tensor) -> Tensor:
    """An index per row, in proportion to its mass. Uniforms lie in [0, 1), so a zero mass is never drawn."""
    totals = masses.to(uniforms.dtype).cumsum(1)
    return torch.searchsorted(totals, (1 - uniforms) * totals[:, -1:]).clamp(max=masses.shape[1] - 1)
