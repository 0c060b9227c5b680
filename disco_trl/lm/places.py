"""Names of local models that hold from any working directory, and after a project has moved."""

import os
from pathlib import Path

_CONFIGS = ("config.json", "adapter_config.json")


def absolute(name: str | Path) -> str:
    """A local folder's real path. A Hub name stays as it is."""
    return str(Path(name).resolve() if name and Path(name).is_dir() else name)


def is_local(name: str) -> bool:
    """Whether this is a path, even one that no longer exists, and not a Hub name."""
    return Path(name).is_absolute() or name.startswith((".", "~")) or name.count("/") > 1 or Path(name).exists()


def nearby(name: str, run: str | Path) -> list[str]:
    """Models around a run's folder whose paths end as `name` does, nearest first. They are guesses, to be checked."""
    parts = Path(name).parts[Path(name).is_absolute() :]
    parents = Path(run).resolve().parents if Path(run).exists() else ()
    places = (parent.joinpath(*parts[start:]) for parent in parents for start in range(len(parts)))
    # `Path.is_file` would raise on a folder that we may not read.
    found = (place.resolve() for place in places if any(os.path.isfile(place / file) for file in _CONFIGS))
    return [str(place) for place in dict.fromkeys(found) if place != Path(run).resolve()]
