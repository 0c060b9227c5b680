"""The one batch type that carries samples from decoding to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..lm.model import unpadded
from ..lm.prompts import Ids, Prompt
from ..maths.groups import index_of


def _unset() -> Any:
    return field(default=None)


@dataclass(frozen=True, eq=False)
class Rollout:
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

    prompts: list[Prompt]
    ids: Tensor
    lengths: Tensor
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

    def __len__(self) -> int:
        return len(self.prompts)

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

    def spaced(self, most: int) -> "Rollout":
        """At most this many samples, evenly spaced."""
        return self[torch.linspace(0, len(self) - 1, min(len(self), most)).long()]

    @staticmethod
    def join(parts: "Sequence[Rollout | None]") -> "Rollout":
        """Concatenate, keeping the fields that every part has."""
        present = [part for part in parts if part is not None]
        if len(present) == 1:
            return present[0]
        joined: list[Any] = []
        for entry in fields(Rollout):
            values = [getattr(part, entry.name) for part in present]
            if any(value is None for value in values):
                joined.append(None)
            elif isinstance(values[0], list):
                joined.append(list(chain(*values)))
            elif values[0].dim() == 1:
                joined.append(torch.cat(values))
            else:
                width = max(value.shape[1] for value in values)
                pads = [(0, 0) * (value.dim() - 2) + (0, width - value.shape[1]) for value in values]
                joined.append(torch.cat(list(map(torch.nn.functional.pad, values, pads))))
        return Rollout(*joined)

    @cached_property
    def group(self) -> Tensor:
        """Each sample's index among the batch's distinct prompts."""
        return index_of(prompt.key for prompt in self.prompts)[0]

    @property
    def mask(self) -> Tensor:
        return torch.arange(self.ids.shape[1]) < self.lengths[:, None]

    @property
    def completion_ids(self) -> list[list[int]]:
        return list(map(list, unpadded(self.ids, self.lengths)))

    @property
    def sequences(self) -> tuple[list[Ids], Tensor, Tensor]:
        """The arguments of `LanguageModel.score`."""
        return [prompt.ids for prompt in self.prompts], self.ids, self.lengths


def total(per_token: Tensor) -> Tensor:
    """Sum over tokens, in float64."""
    return per_token.sum(1, dtype=torch.float64)
