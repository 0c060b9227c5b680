"""Served models, from a config. It names the variable that holds a key, and never the key."""

import inspect

from ..kinds import Fields
from ..scorers.base import suggestion
from ..served import Served


def served(data: Fields) -> Served:
    """From `Served`'s arguments. No error shows their values."""
    if "api_key" in data:
        raise ValueError("A config must hold no key. Put it in an environment variable, and name that in api_key_env.")
    accepted = inspect.signature(Served).parameters
    for key in data.keys() - accepted.keys():
        raise ValueError(f"A served model has no option {key!r}. {suggestion(key, accepted)}")
    if not data.keys() >= {"base_url", "model"}:
        raise ValueError("A served model needs both base_url and model.")
    return Served(**data)
