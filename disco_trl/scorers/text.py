"""Scorers of a completion's form."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import regex

from ..kinds import Text
from .base import Scorer, Values, prompt_texts
from .calling import text_of

# With any of these, whether a pattern has matched may depend on the text that follows.
_LOOKS_AROUND = r"\\[bBmMXRK]|\(\?(?!:|P?<\w|[ais]+[:)])|\(\*|[*+?}]\+|\{[^}]*[a-z]"


class Regex(Scorer):
    """Whether the pattern matches anywhere in the completion; with `count`, how often."""

    kind = "regex"

    def __init__(self, pattern: str, ignore_case: bool = False, count: bool = False) -> None:
        self.pattern, self.ignore_case, self.count = pattern, ignore_case, count
        try:
            self._compiled = regex.compile(pattern, regex.IGNORECASE if ignore_case else 0)
        except regex.error as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}.") from error
        if not count and not regex.search(_LOOKS_AROUND, pattern):
            self.settles = [False] * pattern.startswith(("^", r"\A")) + [True] * (
                not regex.search(r"\$|\\[Zz]", pattern)
            )

    def score_text(self, text: str) -> float:
        # The time limit turns catastrophic backtracking into an error that names the sample.
        if self.count:
            return len(self._compiled.findall(text, timeout=5))
        return self._compiled.search(text, timeout=5) is not None

    def settled(self, text: str, tokens: int) -> bool | None:
        if True in self.settles and self.score_text(text):
            return True
        return False if False in self.settles and not self._compiled.search(text, partial=True, timeout=5) else None


class Length(Scorer):
    """The completion's length, or with a bound, whether the length is within it.

    Args:
        unit: `"tokens"` (counting a final end-of-sequence token), `"words"` or `"characters"`.
        minimum: The least length that passes.
        maximum: The greatest length that passes.
    """

    kind = "length"

    def __init__(self, unit: str = "tokens", minimum: int | None = None, maximum: int | None = None) -> None:
        if unit not in ("tokens", "words", "characters"):
            raise ValueError(f"Length has no unit {unit!r}. Use 'tokens', 'words' or 'characters'.")
        if minimum is not None and maximum is not None and minimum > maximum:
            raise ValueError(f"No length is at least {minimum} and at most {maximum}.")
        self.unit, self.minimum, self.maximum = unit, minimum, maximum
        self.settles = [False] if maximum is not None else [True] * (minimum is not None)

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        if self.unit == "tokens" and len(completion_ids) < len(completions):
            raise TypeError("Length counts tokens in completion_ids. Pass those, or choose another unit.")
        texts = map(text_of, completions)
        pieces = completion_ids if self.unit == "tokens" else map(str.split, texts) if self.unit == "words" else texts
        lengths = [len(piece) for piece in pieces]
        if self.minimum is None and self.maximum is None:
            return lengths
        return [(self.minimum or 0) <= n and (self.maximum is None or n <= self.maximum) for n in lengths]

    def settled(self, text: str, tokens: int) -> bool | None:
        least = tokens + 1 if self.unit == "tokens" else len(text.split() if self.unit == "words" else text)
        if self.maximum is not None:
            return False if least > self.maximum else None
        return True if self.minimum is not None and least >= self.minimum else None


class Finished(Scorer):
    """Whether the model ended the completion itself, before the length cap cut it off."""

    kind = "finished"

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        return list(columns.get("completion_finished") or [True] * len(completions))


class Compiles(Scorer):
    """Whether the completion parses and compiles as Python. It is never run. Blank text does not count as code.

    Args:
        with_prompt: Compile the prompt followed by the completion.
    """

    kind = "compiles"

    def __init__(self, with_prompt: bool = False) -> None:
        self.with_prompt = with_prompt

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        starts = prompt_texts(prompts, columns) if self.with_prompt else [""] * len(completions)
        return [self.score_text(start + text_of(rest)) for start, rest in zip(starts, completions, strict=True)]

    def score_text(self, text: str) -> float:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(text, "<completion>", "exec", dont_inherit=True)
        except SyntaxError, ValueError, RecursionError, MemoryError, OverflowError:
            return False
        return bool(text.strip())


class Field(Scorer):
    """A field of a completion that is JSON, as a label; `"other"` if it is not JSON or has no such field.

    Args:
        path: The key. Dots lead into nested objects, as in `"pet.kind"`.
        labels: The values to expect, which `"uniform"` spreads over. Any but a string is spelled as in JSON: `"true"`.
    """

    kind, other = "field", "other"

    def __init__(self, path: str, labels: Sequence[str] | None = None) -> None:
        self.path, self.labels = path, None if labels is None else list(labels)

    def score_text(self, text: str) -> str:
        try:
            value = json.loads(text)
            for key in [self.path] if self.path in value else self.path.split("."):
                value = value[key]
        except ValueError, RecursionError, KeyError, TypeError:
            return self.other
        return value if isinstance(value, str) else json.dumps(value)


class ValidJSON(Scorer):
    """Whether the whole completion is one JSON value. `NaN` and `Infinity` are not JSON."""

    kind = "json"
    settles = (False,)

    def settled(self, text: str, tokens: int) -> bool | None:
        try:
            json.loads(text, parse_int=str)
        except json.JSONDecodeError as error:
            # Only an open string, or a word or number that is still being written, fails before its end.
            if not error.msg.startswith("Unterminated") and len(text) - error.pos > len("\\ud800\\udc00"):
                return False
        except RecursionError:
            pass
        return None if text.lstrip()[:1] in '[{"-0123456789tfn' else False

    def score_text(self, text: str) -> float:
        try:
            # int() rejects NaN and Infinity; str keeps long integers clear of Python's limit on digits.
            json.loads(text, parse_constant=int, parse_int=str)
        except ValueError, RecursionError:
            return False
        return True
