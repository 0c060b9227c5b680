"""Declare what a language model's output should be like, tune the model to it, and measure the result."""

from importlib.metadata import version

# torch and transformers take seconds to import, so each name loads on first use.
lazy from . import scorers
lazy from .ebm.fitting import BudgetError, UnreachableError
lazy from .ebm.prompted import Prompted
lazy from .ebm.proposal import Proposal
lazy from .ebm.tables import Table
lazy from .ebm.target import Target
lazy from .measuring.audit import audit
lazy from .measuring.descriptive import descriptive_gap, measure_moments
lazy from .sampling.qrs import QRS
lazy from .sampling.smc import SMC
lazy from .sampling.twisting import Twist
lazy from .served import Served
lazy from .training.config import GDCConfig
lazy from .training.trainer import DistributionalTrainer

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
