"""From a network's outputs to tokens and log-probabilities, with one class for each kind of output layer.

`states` is `(nodes, width)`, with one row for each distinct prefix. `node` gives each token's row.
"""

from torch import nn
from transformers import PreTrainedModel

from .linear import FrozenLinearHead, TrainedLinearHead
from .plain import Head, ModuleHead

__all__ = ["Head", "ModuleHead", "head_of"]


def head_of(model: PreTrainedModel, temperature: float) -> ModuleHead:
    """The fastest class that computes this model's output layer."""
    head = ModuleHead(temperature, model)
    if type(head.module) is not nn.Linear or head.cap is not None or "forward" in vars(head.module):
        return head
    trained = any(parameter.requires_grad for parameter in head.module.parameters())
    return (TrainedLinearHead if trained else FrozenLinearHead)(temperature, model)
