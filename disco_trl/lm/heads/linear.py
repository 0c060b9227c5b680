"""Plain linear output layers, whose products and gradients are computed here without keeping any logits."""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from ...devices import upload
from ..products import sliced
from .plain import LOG2_E, ModuleHead, blocks

# On a CPU, the vocabulary is multiplied in parts of this size.
_PART = 2048


class _LinearHead(ModuleHead):
    _scratch: Tensor | None = None

    def release(self) -> None:
        """On a CPU the block of logits stays, since a fresh one would cost a page fault for every 4 KiB."""
        if self._scratch is not None and not self._scratch.is_cpu:
            self._scratch = None

    @property
    def _dtype(self) -> torch.dtype:
        """What the layer computes in just now."""
        device = self.module.weight.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.module.weight.dtype

    @property
    def _biases(self) -> list[Tensor]:
        return [bias for bias in (self.module.bias, self.extra_bias) if bias is not None]

    def _vocabulary(self, masses: Tensor) -> int:
        return self.module.out_features

    def _bits_by(self, weight: Tensor, states: Tensor) -> Tensor:
        factor, vocabulary = LOG2_E * self.scale / self.temperature, self.module.out_features
        if weight.dtype == torch.float32:
            bits = self._product(states.float() * factor, weight)
        else:
            bits = (states.to(weight.dtype) @ weight.T)[None, :, :vocabulary].float().mul_(factor)
        for bias in self._biases:
            bits.add_(nn.functional.pad(bias, (0, -vocabulary % bits.shape[2])).view(len(bits), 1, -1), alpha=factor)
        return bits

    def _product(self, states: Tensor, weight: Tensor) -> Tensor:
        size = min(_PART, len(weight)) if weight.is_cpu else len(weight)
        whole, rest = divmod(len(weight), size)
        needed = (whole + bool(rest)) * len(states) * size
        if self._scratch is None or len(self._scratch) < needed or self._scratch.device != weight.device:
            self._scratch = weight.new_empty(needed)
        bits = self._scratch[:needed].view(-1, len(states), size)
        sliced(states, weight[: whole * size], whole, out=bits[:whole])
        if rest:
            bits[whole, :, :rest], bits[whole, :, rest:] = states @ weight[-rest:].T, -math.inf
        return bits

    def _weighted_rows(self, weight: Tensor, masses: Tensor) -> Tensor:
        whole, rest = divmod(self.module.out_features, masses.shape[2])
        parts = weight[: self.module.out_features - rest].unflatten(0, (whole, -1))
        sums = (masses[:whole].to(weight.dtype) @ parts).sum(0).float()
        return sums.addmm_(masses[whole, :, :rest], weight[-rest:]) if rest else sums

    def _from_gaps(self, weight: Tensor, states: Tensor, *per_token: Tensor) -> Tensor:
        """`weighted_log_probs`. Log-probabilities differ as their logits do, so only the options' rows are needed."""
        node, tokens, log_probs, options, weights = (upload(values, states.device) for values in per_token)
        ids, shares = torch.cat([options, tokens[:, None]], 1), torch.cat([weights, -weights.sum(1, keepdim=True)], 1)
        rows = nn.functional.embedding_bag(ids, weight, per_sample_weights=shares.to(weight.dtype), mode="sum")
        gaps = (states[node].float() * rows).sum(1)
        for bias in self._biases:
            gaps = gaps + (bias.flatten()[ids] * shares).sum(1)
        return weights.sum(1) * log_probs + gaps * (self.scale / self.temperature)


class FrozenLinearHead(_LinearHead):
    """∂log π/∂state is the token's row less the expected row, so the forward pass can give it."""

    gives_slopes = True
    _centred: Tensor | None = None

    def log_probs(self, states: Tensor, node: Tensor, tokens: Tensor, known: Tensor | None = None) -> Tensor:
        found = []
        for block, own, chosen in blocks(states, node, tokens):
            log_probs, masses, totals = self._in_place_log_probs(block, own, chosen)
            if block.requires_grad:
                log_probs = with_slopes(log_probs, block[own], self._slopes(masses, totals, own, chosen))
            found.append(log_probs)
        return torch.cat(found)

    def weighted_log_probs(
        self, states: Tensor, node: Tensor, tokens: Tensor, log_probs: Tensor, options: Tensor, weights: Tensor
    ) -> Tensor:
        weight = self.module.weight if self.module.weight.dtype == torch.float32 else self._weight()
        return self._from_gaps(weight, states, node, tokens, log_probs, options, weights)

    def _bits(self, states: Tensor) -> Tensor:
        return self._bits_by(self._weight(), states)

    @torch.no_grad()
    def _slopes(self, masses: Tensor, totals: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        weight = self._weight()
        expected = self._weighted_rows(weight, masses) / totals[:, None]
        return (weight[tokens].float() - expected[node]) * (self.scale / self.temperature)

    def _weight(self) -> Tensor:
        """In half precision, the rows less their mean: the softmax is the same, and small logits round less."""
        weight, dtype = self.module.weight, self._dtype
        if dtype == torch.float32:
            return weight
        if self._centred is None or (self._centred.dtype, self._centred.device) != (dtype, weight.device):
            centred = (weight - weight.mean(0, dtype=torch.float32)).to(dtype)
            self._centred = nn.functional.pad(centred, (0, 0, 0, -len(weight) % 64))  # Tensor cores want whole tiles.
        return self._centred


class TrainedLinearHead(_LinearHead):
    """In float32, its logits exist only in the backward pass. In half precision, the module runs."""

    def log_probs(self, states: Tensor, node: Tensor, tokens: Tensor, known: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled() and self._dtype == torch.float32:
            return _LogProbs.apply(states, self.module.weight, self.module.bias, self, node, tokens, known)
        return super().log_probs(states, node, tokens)

    def weighted_log_probs(
        self, states: Tensor, node: Tensor, tokens: Tensor, log_probs: Tensor, options: Tensor, weights: Tensor
    ) -> Tensor:
        if self.module.weight.dtype == torch.float32:
            return self._from_gaps(self.module.weight, states, node, tokens, log_probs, options, weights)
        return super().weighted_log_probs(states, node, tokens, log_probs, options, weights)

    def gradients(self, states: Tensor, node: Tensor, tokens: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
        """Of Σ upstream·log π, for the states, the weight and the bias."""
        weight, for_states = self.module.weight, []
        for_weight, for_bias = torch.zeros_like(weight), weight.new_zeros(len(weight))
        upstream = upstream * (self.scale / self.temperature)
        for block, own, chosen, pulls in blocks(states.float(), node, tokens, upstream):
            masses = self.shifted_bits(block).exp2_()
            size, pushes = masses.shape[2], pulls.new_zeros(len(block)).index_add_(0, own, pulls)
            masses.mul_(-(pushes / masses.sum(2).sum(0))[:, None])
            masses.index_put_((chosen // size, own, chosen % size), pulls, accumulate=True)
            for_states.append(self._weighted_rows(weight, masses))
            for part, rows, biases in zip(masses, for_weight.split(size), for_bias.split(size), strict=True):
                rows.addmm_(part[:, : len(rows)].T, block)
                biases += part[:, : len(rows)].sum(0)
        return torch.cat(for_states), for_weight, for_bias

    def _bits(self, states: Tensor) -> Tensor:
        return self._bits_by(self.module.weight, states) if self._dtype == torch.float32 else super()._bits(states)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: TrainedLinearHead,
        node: Tensor,
        tokens: Tensor,
        known: Tensor | None,
    ) -> Tensor:
        context.head, context.node, context.tokens = head, node, tokens
        context.save_for_backward(states)
        return head.log_probs(states.detach(), node, tokens) if known is None else known.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        found = context.head.gradients(*context.saved_tensors, context.node, context.tokens, upstream)
        gradients = zip_longest(found, context.needs_input_grad)
        return tuple(gradient if needed else None for gradient, needed in gradients)


def with_slopes(log_probs: Tensor, states: Tensor, slopes: Tensor) -> Tensor:
    """`log_probs`, with gradient `slopes` with respect to `states`."""
    return log_probs + ((states - states.detach()) * slopes).sum(-1)
