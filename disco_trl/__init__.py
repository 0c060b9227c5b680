"""Declare what a language model's output should be like, tune the model to it, and measure the result."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import scorers
    from .target.proposal import Proposal
    from .target.target import Target
    from .training.config import GDCConfig
    from .training.trainer import DistributionalTrainer

__version__ = version("disco-trl")
__all__ = ["DistributionalTrainer", "GDCConfig", "Proposal", "Target", "scorers"]

# torch and transformers take seconds to import, so each name loads on first use.
_HOMES = {
    "DistributionalTrainer": "training.trainer",
    "GDCConfig": "training.config",
    "Proposal": "target.proposal",
    "Target": "target.target",
}


def __getattr__(name: str) -> Any:
    if name == "scorers":
        return import_module(".scorers", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
