"""Find the local models of a saved target's scorers from any working directory, and after a project has moved."""

import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ..kinds import Fields, Record
from ..lm.places import absolute, is_local, nearby

logger = logging.getLogger(__name__)

_ROLES = ("features", "reward_funcs")


def relocated(record: Fields, run: str | Path, now: Fields | None = None) -> Record:
    """The record's declaration with each scorer's folders where they are today. Those in `now` are preferred."""
    given: list[str] = []
    _mapped(now or {}, given.append)
    return _mapped(record["declaration"], lambda name: _place(name, run, record["format_version"] == 1, given))


def _place(name: str, run: str | Path, relative: bool, given: Collection[str]) -> str:
    """With `relative`, what looks like a Hub name may be a path from the directory that the run started in."""
    found = nearby(name, run)
    if not is_local(name):
        found = [place for place in found if relative and Path(place).match(name)]
    if not found or absolute(name) in (*given, found[0]) or (Path(name).is_dir() and found[0] not in given):
        return absolute(name)
    logger.warning("A scorer's model was saved as %s, and is taken to be %s.", name, found[0])
    return found[0]


def _mapped(declaration: Fields, change: Callable[[str], str | None]) -> Record:
    def visit(scorer: Any) -> Any:
        if not isinstance(scorer, Mapping):
            return scorer
        changed = {key: change(scorer[key]) for key in ("model", "tokenizer") if isinstance(scorer.get(key), str)}
        parts = {"scorers": list(map(visit, scorer["scorers"]))} if "scorers" in scorer else {}
        parts |= {key: visit(scorer[key]) for key in ("scorer", "first", "second") if key in scorer}
        return {**scorer, **changed, **parts}

    roles = {role: {name: visit(scorer) for name, scorer in declaration.get(role, {}).items()} for role in _ROLES}
    return {**declaration, **roles}
