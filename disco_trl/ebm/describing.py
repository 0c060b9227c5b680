"""A declaration in words, for cards and reports. Nothing here shows a local path or a server's address."""

import json
import re
from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from .._trl import get_callable_name
from ..kinds import Fields, Record, ScorerFunction
from ..lm.places import is_local
from ..scorers.base import Scorer, to_dict
from .declaration import Declaration, describe

_MOST_ITEMS, _MOST_CHARACTERS = 12, 400
# By kind of scorer. Any other option that is set follows in brackets.
_PHRASES = {
    "bins": "{scorer}, in bins cut at {edges}",
    "choice": "which option it is",
    "classifier": "the classifier {model}",
    "compiles": "compiles as Python",
    "finished": "ends before the length cap",
    "grammar": "follows a grammar",
    "joint": "the pair of {first} and {second}",
    "json": "is valid JSON",
    "judge": "the answer of {model} to {question}",
    "keywords": "mentions any of {words}",
    "length": "length in {unit}",
    "majority": "mentions {words} more than {over}",
    "regex": "matches {pattern}",
    "reward_model": "the reward model {model}",
}


def declared_rows(declaration: Declaration, beta: float) -> list[Record]:
    """The `name`, `role` and `scorer` of each feature and reward."""
    roles = dict.fromkeys(declaration.features, "logged")
    for name, goal in declaration.goals.items():
        shares = isinstance(goal, dict) and [f"{label}: {describe(*share)}" for label, share in goal.items()]
        roles[name] = f"shares {_listed(shares or [])}" if isinstance(goal, dict) else f"mean {describe(*goal)}"
    roles |= dict.fromkeys(declaration.moment_columns, "each row has its own goal")
    roles |= dict.fromkeys(declaration.constraints, "always")
    rows = [(name, role, declaration.features[name]) for name, role in roles.items()]
    for (name, scorer), weight in zip(declaration.rewards.items(), declaration.reward_weights, strict=True):
        rows.append((name, f"reward, weight {weight:g}, β = {beta:g}", scorer))
    return [{"name": name, "role": role, "scorer": in_words(scorer)} for name, role, scorer in rows]


def titles(declaration: Declaration) -> dict[str, str]:
    """What the built-in scorers do that were given no name, and so go by their class's."""
    return {
        name: in_words(scorer)
        for name, scorer in declaration.features.items()
        if to_dict(scorer) and re.fullmatch(rf"{get_callable_name(scorer)}(_\d+_*)?", name)
    }


def in_words(scorer: ScorerFunction) -> str:
    if data := to_dict(scorer):
        return shortened(_phrase(data), _MOST_CHARACTERS)
    built_in = isinstance(scorer, Scorer) and scorer.kind
    return f"{built_in} of the author's own" if built_in else f"the author's own code, {get_callable_name(scorer)}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def public(name: str | None) -> str | None:
    return None if not name or is_local(str(name)) else name


def card_template(package: str, name: str) -> Template:
    """With the filters `text`, for Markdown that shows these very characters, and `code`, for a Python literal."""
    environment = Environment(loader=PackageLoader(package, ""), trim_blocks=True, undefined=StrictUndefined)
    environment.filters.update(text=_markdown, code=lambda value: repr(value).replace("`", r"\x60"))
    return environment.get_template(name)


def _markdown(value: object) -> str:
    return re.sub(r"[\\`*_{}\[\]<>&|!#~$@]|:(?=/)", lambda m: f"&#{ord(m[0])};", " ".join(str(value).split()))


def _phrase(data: Fields) -> str:
    kind: str = data["type"]
    if kind in ("and", "or", "not"):
        parts = [f"({_phrase(part)})" if "scorers" in part else _phrase(part) for part in data["scorers"]]
        return f"not: {' or '.join(parts)}" if kind == "not" else f" {kind} ".join(parts)
    phrase = _PHRASES.get(kind, kind)
    shown = {key: _shown(key, value) for key, value in data.items() if value is not None and value is not False}
    rest = [
        key.replace("_", " ") + f" {text}" * (data[key] is not True)
        for key, text in shown.items()
        if key != "type" and f"{{{key}}}" not in phrase
    ]
    return phrase.format(**shown) + f" ({'; '.join(rest)})" * bool(rest)


def _shown(key: str, value: object) -> str:
    if isinstance(value, Mapping) and key in ("scorer", "first", "second"):
        return _phrase(value)
    if key in ("model", "tokenizer"):
        return public(value["served"] if isinstance(value, Mapping) else str(value)) or "(local)"
    if isinstance(value, list | tuple):
        return _listed([_shown("", item) for item in value])
    return str(value) if key == "unit" else json.dumps(value, ensure_ascii=False, default=str)


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_MOST_ITEMS]) + f" and {len(items) - _MOST_ITEMS:,} more" * (len(items) > _MOST_ITEMS)
