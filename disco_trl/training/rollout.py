"""The one batch type that carries samples from decoding to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from ..ebm.records import Drawn, joined


def _unset() -> Any:
    return field(default=None)


@dataclass(frozen=True, eq=False)
class Rollout(Drawn):
    """Samples, with what each stage has added so far. Per-token tensors are `(samples, tokens)`, 0 past each length.

    Attributes:
        log_q: Per token, under the distribution that drew the sample.
        completions: Text, or a one-message chat where the prompt is a chat.
        features: Float64, `(samples, features)`, in the declaration's order.
        rewards: Each reward function's float64 value, `(samples, functions)`.
        log_a: Per token, under the reference.
        states: A sketch of the reference's state before each token, for the critic.
        outlook: The guide's value before each token, and of that token, `(samples, tokens, 2)`.
        log_pi: Per token, under the policy.
        advantages: Per token: the weight of its ∇log π.
        options: Tokens that could have come at each place, `(samples, tokens, options)`.
        pulls: Per option: the weight of its ∇log π.
        slopes: The decoder's ∂log π/∂state. It stays on its device, and is stale after any update.
    """

    log_q: Tensor = _unset()
    completions: list = _unset()
    features: Tensor = _unset()
    rewards: Tensor = _unset()
    log_a: Tensor = _unset()
    states: Tensor = _unset()
    outlook: Tensor = _unset()
    log_pi: Tensor = _unset()
    advantages: Tensor = _unset()
    options: Tensor = _unset()
    pulls: Tensor = _unset()
    slopes: Tensor = _unset()

    def __getitem__(self, rows: slice | Tensor) -> "Rollout":
        """Select by slice, indices or mask."""
        index = torch.arange(len(self))[rows]
        listed = index.tolist()
        values = (getattr(self, entry.name) for entry in fields(self))
        chosen: list[Any] = [
            [value[i] for i in listed] if isinstance(value, list) else None if value is None else value[index]
            for value in values
        ]
        return Rollout(*chosen)

    @classmethod
    def join(cls, parts: "Sequence[Rollout | None]") -> "Rollout":
        """Concatenate, keeping the fields that every part has."""
        present = [part for part in parts if part is not None]
        if len(present) == 1:
            return present[0]
        columns: list[Any] = []
        for entry in fields(Rollout):
            values = [getattr(part, entry.name) for part in present]
            columns.append(None if any(value is None for value in values) else joined(values))
        return Rollout(*columns)
