"""Declare what a language model's output should be like, tune the model to it, and measure the result."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import scorers
    from .ebm.fitting import BudgetError, UnreachableError
    from .ebm.prompted import Prompted
    from .ebm.proposal import Proposal
    from .ebm.tables import Table
    from .ebm.target import Target
    from .measuring.audit import audit
    from .measuring.descriptive import descriptive_gap, measure_moments
    from .sampling.qrs import QRS
    from .sampling.smc import SMC
    from .sampling.twisting import Twist
    from .served import Served
    from .training.config import GDCConfig
    from .training.trainer import DistributionalTrainer

__version__ = version("disco-trl")
__all__ = [
    "QRS",
    "SMC",
    "BudgetError",
    "DistributionalTrainer",
    "GDCConfig",
    "Prompted",
    "Proposal",
    "Served",
    "Table",
    "Target",
    "Twist",
    "UnreachableError",
    "audit",
    "descriptive_gap",
    "measure_moments",
    "scorers",
]

# torch and transformers take seconds to import, so each name loads on first use.
_HOMES = {
    "BudgetError": "ebm.fitting",
    "DistributionalTrainer": "training.trainer",
    "GDCConfig": "training.config",
    "Prompted": "ebm.prompted",
    "Proposal": "ebm.proposal",
    "QRS": "sampling.qrs",
    "SMC": "sampling.smc",
    "Served": "served",
    "Table": "ebm.tables",
    "Target": "ebm.target",
    "Twist": "sampling.twisting",
    "UnreachableError": "ebm.fitting",
    "audit": "measuring.audit",
    "descriptive_gap": "measuring.descriptive",
    "measure_moments": "measuring.descriptive",
}


def __getattr__(name: str) -> object:
    if name == "scorers":
        return import_module(".scorers", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
