"""Walk a model, and swap its modules' `forward`.

A step walks the model dozens of times. torch's own walk builds every name on the way, which takes ten times as long.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Breadth first. A module that is used in two places comes twice."""
    found = [model]
    for module in found:
        if module._modules:
            found.extend(child for child in module._modules.values() if child is not None)
    return found


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """Each once, in the order of `model.parameters()`."""
    found: dict[int, nn.Parameter] = {}

    def visit(module: nn.Module) -> None:
        for parameter in module._parameters.values():
            if parameter is not None:
                found[id(parameter)] = parameter
        for child in module._modules.values():
            if child is not None:
                visit(child)

    visit(model)
    return list(found.values())


def evaluating(model: nn.Module) -> None:
    """`model.eval()`."""
    if any(module.training for module in modules_of(model)):
        model.eval()


@contextmanager
def with_forwards(replacements: Mapping[Any, Callable]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in replacements}
    try:
        for module, forward in replacements.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, original in earlier.items():
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original
