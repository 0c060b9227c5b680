"""Whole completions that follow a regular expression, a JSON Schema or a Lark grammar."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from types import ModuleType
from typing import Any

from ..kinds import Fields, Text
from .base import Scorer, Values
from .calling import text_of

MAX_CHARACTERS = 1_000_000
# Forcing would allow only the tokenizer's own spelling of a fixed text, and the model can write others.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# Unlimited white space is a trap: a model that would rather not write JSON pads until the length cap.
_JSON = "start: SPACE? value SPACE?\nSPACE: /[ \\t\\r\\n]{1,2}/\nvalue: %json "
_JSON_OPTIONS = {
    "whitespace_pattern": r"[ \t\r\n]{1,32}",
    "json_allow_general_unicode_escapes": True,
}


def engine() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise ImportError("Grammar needs llguidance: pip install 'disco-trl[grammars]'.") from error
    return llguidance


class Grammar(Scorer):
    """Whether the whole, finished completion is in a language. Give one of the three arguments.

    As a constraint, it also keeps the model from drawing any token that would break it.

    Args:
        regex: A regular expression, without look-around or back-references.
        json_schema: A JSON Schema, as a dict or JSON text, or a Pydantic model. Keys must come in the schema's order.
        lark: A grammar in llguidance's form of Lark.
    """

    kind = "grammar"
    settles = (False,)

    def __init__(
        self, regex: str | None = None, json_schema: Fields | str | type | None = None, lark: str | None = None
    ) -> None:
        if sum(given is not None for given in (regex, json_schema, lark)) != 1:
            raise ValueError("Grammar takes exactly one of regex, json_schema and lark.")
        self.regex, self.lark = regex, lark
        self.json_schema = None if json_schema is None else _schema(json_schema)
        name = "regex" if regex is not None else "lark" if lark is not None else "json_schema"
        text = getattr(self, name) if self.json_schema is None else _schema_text(self.json_schema)
        if not isinstance(text, str):
            raise TypeError(f"Grammar's {name} must be a string, not {type(text).__name__}.")
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"This {name} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
        if regex is not None:
            text = f"start: /{engine().regex_to_lark(regex, '') or '.{0}'}/"
        self.source = _JSON * (name == "json_schema") + text + _OPTIONS
        matcher = self._start.deep_copy()
        if matcher.is_error():
            problem = matcher.get_error()[:600]
            if lark is None:  # Its places are in the Lark that we wrote.
                problem = re.split(r"\n +\d+ \|", problem)[0].partition(": ")[2] or problem
            raise ValueError(f"This {name} cannot be used: {problem.rstrip()}")
        matcher.compute_bitmask()
        if is_stuck(matcher):
            raise ValueError(f"No text matches this {name}.")

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        finished = columns.get("completion_finished") or [True] * len(completions)
        return [done and self.score_text(text_of(text)) for text, done in zip(completions, finished, strict=True)]

    def score_text(self, text: str) -> bool:
        # U+FFFD stands for bytes that are no character, which no mask lets through.
        matcher = None if "\ufffd" in text else self._after(text)
        return matcher is not None and matcher.is_accepting()

    def settled(self, text: str, tokens: int) -> bool | None:
        return None if self._after(text) else False

    def matcher(self, tokenizer: Any) -> Any:
        """At the start of a completion, over an llguidance tokenizer."""
        limits = engine().LLParserLimits(verbose_errors=False)
        return engine().LLMatcher(tokenizer, self.source, log_level=0, limits=limits)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_start"}

    @cached_property
    def _start(self) -> Any:
        return self.matcher(_bytes())

    def _after(self, text: str) -> Any:
        """The matcher that has read this text, or None if the text breaks the grammar."""
        matcher, data = self._start.deep_copy(), list(text.encode(errors="replace"))
        read = matcher.try_consume_tokens(data)
        return None if is_stuck(matcher) or read < len(data) else matcher


def is_stuck(matcher: Any) -> bool:
    """Whether nothing can follow. A matcher that gave up raises, since calling its text wrong would change p."""
    if not matcher.is_error():
        return False
    if "NoExtension" in (error := matcher.get_error()):
        return True
    raise ValueError(f"The grammar is too complex to follow: {error[:300].rstrip()}. Make it less ambiguous.")


@cache
def _bytes() -> Any:
    return engine().LLTokenizer("byte")


def _schema(given: Any) -> dict:
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    elif isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not JSON ({error}). Pass the schema itself, not a file name.") from error
    if not isinstance(given, Mapping):
        raise TypeError(f"json_schema must be a JSON object or a Pydantic model, not {type(given).__name__}.")
    return dict(given)


def _schema_text(schema: Fields) -> str:
    try:
        return json.dumps({**schema, "x-guidance": {**_JSON_OPTIONS, **schema.get("x-guidance", {})}})
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema cannot be written as JSON: {error}.") from error
