"""The base of everything that must survive a checkpoint."""

from typing import Any, ClassVar


class Stateful:
    """Saves the attributes named in `saved`: tensors, plain data, or objects with a `state_dict` of their own."""

    saved: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.saved}
        return {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in values.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            if hasattr(getattr(self, name), "load_state_dict"):
                getattr(self, name).load_state_dict(state[name])
            else:
                setattr(self, name, state[name])


def blend(running: float | None, value: float, weight: float) -> float:
    """A moving average that starts at its first value."""
    return value if running is None else running + weight * (value - running)
