"""From a network's outputs to tokens and log-probabilities, a few rows of logits at a time.

`states` is `(nodes, width)`, with one row for each distinct prefix. `node` gives each token's row.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .draws import draw_evenly, draw_one
from .products import sliced

DRAWS, _PART = 96, 2048
_LOG2_E = math.log2(math.e)


class Head:
    """The model's output layer with its scale, bias and soft cap. Without a model, states are already logits."""

    def __init__(self, temperature: float, model: Any = None) -> None:
        self.temperature = temperature
        self.module: Any = None if model is None else model.get_output_embeddings()
        settings = {} if model is None else vars(model.config.get_text_config())

        def setting(*names: str) -> Any:
            return next((settings[name] for name in names if settings.get(name)), None)

        self.scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        self.cap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        self.extra_bias = getattr(model, "final_logits_bias", None)
        self.is_linear = type(self.module) is nn.Linear and self.cap is None and "forward" not in vars(self.module)
        # With a frozen linear head, ∂log π/∂state is the token's row less the expected row: no logits are kept.
        trained = self.module is not None and any(parameter.requires_grad for parameter in self.module.parameters())
        self.is_frozen_linear = self.is_linear and not trained
        self._size = 0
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
        """Tokens, their log-probabilities and, if asked, ∂log π/∂state. `uniforms` is `(tokens, 2)`."""
        masses = self._shifted_bits(states).exp2_()
        tokens, chosen, totals = draw_one(masses, node, uniforms)
        tokens, log_probs = tokens.clamp(max=self._size - 1), chosen.log() - totals.log()[node]
        return tokens, log_probs, self._slopes(masses, totals, node, tokens) if slopes else None

    def log_probs(self, states: Tensor, node: Tensor, tokens: Tensor, known: Tensor | None = None) -> Tensor:
        """Differentiable when `states` is. `node` is ascending and on the CPU. `known` values may be reused."""
        score: Any = self._in_place_log_probs
        if torch.is_grad_enabled() and not self.is_frozen_linear:
            if self._weight() is not None:
                return _Trained.apply(states, self.module.weight, self.module.bias, self, node, tokens, known)
            score = partial(checkpoint, self._plain_log_probs, use_reentrant=False)
        return torch.cat([score(*block) for block in _blocks(states, node, tokens)])

    def survey(self, states: Tensor, node: Tensor, tokens: Tensor, watched: Tensor, offsets: Tensor) -> list[Tensor]:
        """The tokens' log-probabilities, and options with chances that stand for each token's whole distribution.

        The options are the `watched` tokens, at their exact probabilities, and `DRAWS` draws that share the rest.
        """
        found, watched = [], watched.to(states.device)
        for block, own, chosen, offset in _blocks(states, node, tokens, offsets):
            bits = self._shifted_bits(block)
            size, picked, masses = bits.shape[2], _at(bits, own, chosen), bits.exp2_()
            # Summed as in `log_probs`, so that an untrained policy's log-ratio is exactly 0.
            exact, totals = _at(masses, own[:, None], watched), masses.sum(2).sum(0)
            masses[watched // size, :, watched % size] = 0
            drawn, rest = draw_evenly(masses, own, offset, DRAWS)
            shares = torch.cat([exact, (rest[own, None] / DRAWS).expand(-1, DRAWS)], 1)
            options = torch.cat([watched.expand(len(own), -1), drawn], 1).clamp(max=self._size - 1)
            found.append((picked / _LOG2_E - totals.log()[own], options, shares / totals[own, None]))
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def pulled(
        self, states: Tensor, node: Tensor, tokens: Tensor, log_probs: Tensor, options: Tensor, pulls: Tensor
    ) -> Tensor:
        """Σ pulls·log π(options) at each token.

        Log-probabilities differ as their logits do. So given the tokens' own, a linear layer needs only a few rows.
        """
        weight = self.module.weight if self.is_linear and self.module.weight.dtype == torch.float32 else self._weight()
        if weight is None:
            blocks = _blocks(states, node, options, pulls)
            plain = partial(checkpoint, self._plain_log_probs, use_reentrant=False)
            return torch.cat([(plain(block, own[:, None], ids) * some).sum(1) for block, own, ids, some in blocks])
        tokens, options, pulls, node = (values.to(states.device) for values in (tokens, options, pulls, node))
        ids, shares = torch.cat([options, tokens[:, None]], 1), torch.cat([pulls, -pulls.sum(1, keepdim=True)], 1)
        rows = nn.functional.embedding_bag(ids, weight, per_sample_weights=shares.to(weight.dtype), mode="sum")
        gaps = (states[node].float() * rows).sum(1)
        for bias in (self.module.bias, self.extra_bias):
            gaps = gaps if bias is None else gaps + (bias.flatten()[ids] * shares).sum(1)
        return pulls.sum(1) * log_probs + gaps * (self.scale / self.temperature)

    def gradients(self, states: Tensor, node: Tensor, tokens: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
        """Of Σ upstream·log π, for the states, and for the weight and bias of a float32 linear layer."""
        weight, for_states = self.module.weight, []
        for_weight, for_bias = torch.zeros_like(weight), weight.new_zeros(len(weight))
        upstream = upstream * (self.scale / self.temperature)
        for block, own, chosen, pulls in _blocks(states.float(), node, tokens, upstream):
            masses = self._shifted_bits(block).exp2_()
            size, pushes = masses.shape[2], pulls.new_zeros(len(block)).index_add_(0, own, pulls)
            masses.mul_(-(pushes / masses.sum(2).sum(0))[:, None])
            masses.index_put_((chosen // size, own, chosen % size), pulls, accumulate=True)
            for_states.append(self._weighted_rows(masses))
            for part, rows, biases in zip(masses, for_weight.split(size), for_bias.split(size), strict=True):
                rows.addmm_(part[:, : len(rows)].T, block)
                biases += part[:, : len(rows)].sum(0)
        return torch.cat(for_states), for_weight, for_bias

    def release(self) -> None:
        """Free a GPU's block of logits. On a CPU, a fresh one would cost a page fault for every 4 KiB."""
        if self._scratch is not None and not self._scratch.is_cpu:
            self._scratch = None

    def _plain_log_probs(self, states: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        return self.logits(states).log_softmax(1)[node, tokens]

    def _in_place_log_probs(self, states: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            bits = self._shifted_bits(states)
            picked, masses = _at(bits, node, tokens), bits.exp2_()
            totals = masses.sum(2).sum(0)
            log_probs = picked / _LOG2_E - totals.log()[node]
            if not states.requires_grad:
                return log_probs
            slopes = self._slopes(masses, totals, node, tokens)
        return with_slopes(log_probs, states[node], slopes)

    def _shifted_bits(self, states: Tensor) -> Tensor:
        """Logits in base 2, whose exponential is cheaper, less each row's largest. The caller may overwrite them.

        The shape is `(parts, nodes, size)`: token k is entry `k % size` of part `k // size`, and padding is `-inf`.
        """
        weight = self._weight()
        if weight is None:
            bits = (self.logits(states) * _LOG2_E)[None]
            self._size = bits.shape[2]
        else:
            factor, self._size = _LOG2_E * self.scale / self.temperature, self.module.out_features
            if weight.dtype == torch.float32:
                bits = self._product(states.float() * factor, weight)
            else:
                bits = (states.to(weight.dtype) @ weight.T)[None, :, : self._size].float().mul_(factor)
            for bias in (self.module.bias, self.extra_bias):
                if bias is not None:
                    bias = nn.functional.pad(bias, (0, -self._size % bits.shape[2]))
                    bits.add_(bias.view(len(bits), 1, -1), alpha=factor)
        return bits.sub_(bits.amax(2, keepdim=True).amax(0))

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

    def _weight(self) -> Tensor | None:
        """The matrix to multiply by, or None if the module must run.

        In half precision, that is the rows less their mean: the softmax is the same, and small logits round less.
        """
        if not self.is_linear:
            return None
        weight = self.module.weight
        device = weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        if dtype == torch.float32:
            return weight
        if not self.is_frozen_linear:
            return None
        if self._centred is None or (self._centred.dtype, self._centred.device) != (dtype, weight.device):
            centred = (weight - weight.mean(0, dtype=torch.float32)).to(dtype)
            self._centred = nn.functional.pad(centred, (0, 0, 0, -len(weight) % 64))  # Tensor cores want whole tiles.
        return self._centred

    def _slopes(self, masses: Tensor, totals: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
        weight: Any = self._weight()
        expected = self._weighted_rows(masses) / totals[:, None]
        return (weight[tokens].float() - expected[node]) * (self.scale / self.temperature)

    def _weighted_rows(self, masses: Tensor) -> Tensor:
        weight: Any = self._weight()
        whole, rest = divmod(self._size, masses.shape[2])
        parts = weight[: self._size - rest].unflatten(0, (whole, -1))
        sums = (masses[:whole].to(weight.dtype) @ parts).sum(0).float()
        return sums.addmm_(masses[whole, :, :rest], weight[-rest:]) if rest else sums


class _Trained(torch.autograd.Function):
    """Log-probabilities under a linear layer that is being trained. Its logits exist only in the backward pass."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        context.head, context.node, context.tokens, known = rest
        context.save_for_backward(states)
        return context.head.log_probs(states.detach(), context.node, context.tokens) if known is None else known.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple:  # type: ignore[override]
        found = context.head.gradients(*context.saved_tensors, context.node, context.tokens, upstream)
        gradients = zip_longest(found, context.needs_input_grad)
        return tuple(gradient if needed else None for gradient, needed in gradients)


def _blocks(states: Tensor, node: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few states at a time, with their tokens' rows among them and their share of each of `per_token`."""
    # A narrow model's time goes to passes over the logits, which are quicker while those fit a CPU's cache.
    rows = (64 if states.shape[1] < 512 else 256) if states.is_cpu else 2048
    sizes = (node // rows).bincount().tolist()
    shares = (values.to(states.device).split(sizes) for values in (node % rows, *per_token))
    return zip(states.split(rows), *shares, strict=True)


def with_slopes(log_probs: Tensor, states: Tensor, slopes: Tensor) -> Tensor:
    """`log_probs`, with gradient `slopes` with respect to `states`."""
    return log_probs + ((states - states.detach()) * slopes).sum(-1)


def _at(bits: Tensor, node: Tensor, tokens: Tensor) -> Tensor:
    return bits[tokens // bits.shape[2], node, tokens % bits.shape[2]]
