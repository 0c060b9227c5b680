"""The base of everything that must survive a checkpoint."""

from collections.abc import Mapping
from typing import Any


def keys(*names: str, **renamed: str) -> dict[str, str]:
    """A value for `Stateful.saved`. To rename an attribute and keep the checkpoint's key, give `key="attribute"`."""
    return {name: name for name in names} | renamed


class Stateful:
    """Saves attributes as one flat record. A `Stateful` attribute is a component, whose keys get its own as a prefix.

    Attributes:
        saved: Attributes by their key in the record: tensors, plain data, torch modules, optimizers or components.
    """

    saved: Mapping[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for key, attribute in self.saved.items():
            value = getattr(self, attribute)
            if isinstance(value, Stateful):
                record |= {f"{key}/{inner}": entry for inner, entry in value.state_dict().items()}
            else:
                record[key] = value.state_dict() if hasattr(value, "state_dict") else value
        return record

    def load_state_dict(self, record: Mapping[str, Any]) -> None:
        """A component that the record lacks altogether stays as it is, so a run can gain one when it resumes."""
        for key, attribute in self.saved.items():
            value, prefix = getattr(self, attribute), f"{key}/"
            if isinstance(value, Stateful):
                if own := {name.removeprefix(prefix): v for name, v in record.items() if name.startswith(prefix)}:
                    value.load_state_dict(own)
            elif hasattr(value, "load_state_dict"):
                value.load_state_dict(record[key])
            else:
                setattr(self, attribute, record[key])


def blend(running: float | None, value: float, weight: float) -> float:
    """A moving average that starts at its first value."""
    return value if running is None else running + weight * (value - running)
