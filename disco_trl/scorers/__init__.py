"""Built-in features, constraints and rewards. Each is a TRL reward function, and they combine with `&`, `|`, `~`."""

from .base import And, Not, Or, Scorer, from_dict, lift
from .grammar import Grammar
from .judge import Judge
from .labels import Bins, Choice, Joint
from .metric import Metric
from .models import Classifier, RewardModel
from .prefix import check_prefix
from .text import Compiles, Field, Finished, Length, Regex, ValidJSON
from .words import Keywords, Majority

__all__ = [
    "And",
    "Bins",
    "Choice",
    "Classifier",
    "Compiles",
    "Field",
    "Finished",
    "Grammar",
    "Judge",
    "Joint",
    "Keywords",
    "Length",
    "Majority",
    "Metric",
    "Not",
    "Or",
    "Regex",
    "RewardModel",
    "Scorer",
    "ValidJSON",
    "check_prefix",
    "from_dict",
    "lift",
]
