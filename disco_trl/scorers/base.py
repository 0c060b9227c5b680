"""The base class of scorers, their logic operators, and their plain-data form."""

import asyncio
import difflib
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..kinds import Fields, Record, ScorerFunction, ScorerSpec, Text
from .calling import call_scorers, require_binary, text_of

# One number, boolean or label per sample, or for an async scorer, a promise of those.
type Values = Sequence[float | str] | Awaitable[Sequence[float | str]]

_KINDS: dict[str, type[Scorer]] = {}


class Scorer:
    """A TRL reward function with `&`, `|` and `~`. Subclasses define `score_text`, or `__call__` for a whole batch."""

    kind: ClassVar[str | None] = None
    # The verdicts that `settled` can reach before a completion ends.
    settles: Collection[bool] = ()

    def __init_subclass__(cls) -> None:
        # A user's subclass of a built-in is their own code, so it inherits no plain-data form.
        cls.kind = cls.__dict__.get("kind")
        if cls.kind:
            _KINDS[cls.kind] = cls
        if "settled" not in cls.__dict__ and cls.__dict__.keys() & {"__call__", "score_text"}:
            cls.settled = Scorer.settled  # type: ignore[method-assign]  # What its parent can tell holds no longer.

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        return [self.score_text(text_of(completion)) for completion in completions]

    def score_text(self, text: str) -> float | str:
        raise NotImplementedError(f"{type(self).__name__} must define score_text or __call__.")

    def prefix(
        self, completions: Sequence[Text] = (), completion_ids: Sequence[list[int]] = (), **columns: Any
    ) -> Sequence[float | str | None]:
        """For each unfinished completion: False if no continuation can pass, a guess at the final value, or None.

        `SMC` stops the first kind at once, and favours the better guesses. A wrong guess costs only time, but a wrong
        False changes the samples: try yours with `check_prefix`.
        """
        pairs = zip(map(text_of, completions), completion_ids or [[]] * len(completions), strict=True)
        return [
            self.settled(text.rstrip("\ufffd"), len(ids)) for text, ids in pairs
        ]  # A character may be half written.

    def settled(self, text: str, tokens: int) -> bool | None:
        """The verdict on every completion that starts with this text, if there is only one."""
        return None

    @property
    def __name__(self) -> str:
        return self.__class__.__qualname__.rpartition(".")[2]

    def to_dict(self) -> Record | None:
        """The form that `from_dict` reads, or None if rebuilding this scorer would run code."""
        if not self.kind:
            return None
        return {"type": self.kind, **{name: getattr(self, name) for name in inspect.signature(type(self)).parameters}}

    def __and__(self, other: ScorerFunction) -> And:
        return And([self, other])

    def __rand__(self, other: ScorerFunction) -> And:
        return And([other, self])

    def __or__(self, other: ScorerFunction) -> Or:
        return Or([self, other])

    def __ror__(self, other: ScorerFunction) -> Or:
        return Or([other, self])

    def __invert__(self) -> Not:
        return Not([self])

    def __bool__(self) -> bool:
        raise TypeError("Combine scorers with &, | and ~. Python's `and`, `or` and `not` would silently drop one.")


def built(scorer: ScorerSpec, owner: str) -> ScorerFunction:
    """A scorer that is part of another, from itself or its plain data."""
    if isinstance(scorer, Mapping):
        return from_dict(scorer)
    if not callable(scorer) or isinstance(scorer, type):
        raise TypeError(f"{owner} takes a scorer, such as scorers.Length(), not {scorer!r}.")
    return scorer


def call_parts(
    scorers: Sequence[ScorerFunction],
    prompts: Sequence[Text],
    completions: Sequence[Text],
    completion_ids: Sequence[list[int]],
    columns: Fields,
) -> dict[str, np.ndarray]:
    """Call the scorers that another is made of, with the arguments that it was given."""
    given = {"prompts": prompts, "completions": list(completions), "completion_ids": completion_ids, **columns}
    per_sample = {key: value for key, value in given.items() if isinstance(value, list)}
    extras = {key: value for key, value in given.items() if key not in per_sample}
    parts = {f"{getattr(part, '__name__', 'operand')}[{i}]": part for i, part in enumerate(scorers)}
    return call_scorers(parts, per_sample, extras)


class _Logic(Scorer):
    def __init__(self, scorers: Sequence[ScorerSpec]) -> None:
        self.scorers = [from_dict(part) if isinstance(part, Mapping) else part for part in scorers]
        if not self.scorers or not all(map(callable, self.scorers)):
            raise TypeError(f"{type(self).__name__} takes a list of scorers, not {scorers!r}.")
        known = [part.settles if isinstance(part, Scorer) else () for part in self.scorers]
        cases = ([verdict if verdict in own else None for own in known] for verdict in (False, True))
        self.settles = [verdict for verdict in map(self._decided, cases) if verdict is not None]

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        values = call_parts(self.scorers, prompts, completions, completion_ids, columns)
        for name, column in values.items():
            require_binary(name, column, completions, "an operand of &, | or ~")
        return np.atleast_1d(self._combine(np.stack(list(values.values())) == 1)).tolist()

    def settled(self, text: str, tokens: int) -> bool | None:
        return self._decided(
            [part.settled(text, tokens) if isinstance(part, Scorer) else None for part in self.scorers]
        )

    def _decided(self, verdicts: list[bool | None]) -> bool | None:
        """Each operator is monotone, so it is enough to try the open verdicts all false and all true."""
        low, high = np.atleast_1d(self._combine(np.array([[v is True, v is not False] for v in verdicts]))).tolist()
        return low if low == high else None

    def _combine(self, truths: np.ndarray) -> np.ndarray | np.bool_:
        raise NotImplementedError

    def to_dict(self) -> Record | None:
        parts = [to_dict(part) for part in self.scorers]
        return {"type": self.kind, "scorers": parts} if self.kind and all(parts) else None


class And(_Logic):
    """True when all the binary scorers are; also written `a & b`."""

    kind = "and"

    def _combine(self, truths: np.ndarray) -> np.ndarray | np.bool_:
        return truths.all(0)


class Or(_Logic):
    """True when any of the binary scorers is; also written `a | b`."""

    kind = "or"

    def _combine(self, truths: np.ndarray) -> np.ndarray | np.bool_:
        return truths.any(0)


class Not(_Logic):
    """True when none of the binary scorers is; also written `~a`."""

    kind = "not"

    def _combine(self, truths: np.ndarray) -> np.ndarray | np.bool_:
        return ~truths.any(0)


class _Lifted(Scorer):
    def __init__(self, function: Callable[[str], float | str | Awaitable[float | str]]) -> None:
        self.function = function

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        values: list = [self.function(text_of(completion)) for completion in completions]
        return _all_of(values) if values and inspect.isawaitable(values[0]) else values

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "lifted")


async def _all_of(values: list[Awaitable]) -> list:
    return await asyncio.gather(*values)


def lift(function: Callable[[str], float | str | Awaitable[float | str]]) -> Scorer:
    """Make a scorer of a function, plain or async, from a completion's text to a number, boolean or label."""
    return _Lifted(function)


def prompt_texts(prompts: Sequence[Text], columns: Fields) -> list[str]:
    """Each prompt's text, ready for its completion. A decoder's text, or a prefilled turn, is set apart from it."""
    pairs = zip(map(text_of, prompts), columns.get("prompt_separator") or [""] * len(prompts), strict=True)
    return [text + separator if text[-1:].strip() else text for text, separator in pairs]


def to_dict(scorer: ScorerFunction) -> Record | None:
    """The plain-data form of any scorer, or None if it has none."""
    return scorer.to_dict() if isinstance(scorer, Scorer) else None


def from_dict(data: Fields) -> Scorer:
    """Build a built-in scorer from plain data, such as `{"type": "keywords", "words": ["physics"]}`."""
    arguments = dict(data)
    kind = str(arguments.pop("type", None)).lower()
    if kind not in _KINDS:
        raise ValueError(f'Scorer {dict(data)!r} needs a known "type". {suggestion(kind, _KINDS)}')
    accepted = inspect.signature(_KINDS[kind]).parameters
    for key in arguments.keys() - accepted.keys():
        raise ValueError(f"The {kind} scorer has no option {key!r}. {suggestion(key, accepted)}")
    return _KINDS[kind](**arguments)


def suggestion(word: object, known: Iterable[object]) -> str:
    """The end of an error message about an unknown name."""
    names = [str(name) for name in known]
    close = difflib.get_close_matches(str(word), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(map(repr, names[:30])) or 'none'}."
