"""Call any scorer, and check what it returns."""

import asyncio
import inspect
import math
import numbers
import os
import re
import reprlib
import threading
import time
import warnings
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from ..kinds import Fields, ScorerFunction, Text
from ..served import ServerError

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
# Seconds before each new attempt. A service needs time to recover, and what may be a bug should fail fast.
_SERVICE_WAITS, _OTHER_WAITS = (0.5, 2.0, 8.0), (0.0, 0.1, 0.3)
_locating = ContextVar("locating", default=False)


class ScorerError(ValueError):
    """A scorer raised, or returned something other than one finite number or label per sample."""


def text_of(message: Text) -> str:
    """The text of a prompt or completion, which is a string or a list of chat messages."""
    if isinstance(message, str):
        return message
    contents = [turn.get("content") or "" for turn in message]
    return "\n".join(c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents)


def printable(text: str) -> str:
    """With control characters spelled out, so that generated text cannot drive a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def call_scorers(
    scorers: Mapping[str, ScorerFunction],
    columns: Mapping[str, list],
    extras: Fields | None = None,
    optional: bool = False,
) -> dict[str, np.ndarray]:
    """Score a batch with each scorer. Async scorers run concurrently with the others.

    Args:
        scorers: By name.
        columns: `prompts`, `completions`, `completion_ids` and dataset columns, one entry per sample.
        extras: Keywords that are not per sample, such as `trainer_state`.
        optional: Let a score be None or NaN, as TRL does. It comes back as NaN.

    Returns:
        Values by name, each `(samples,)`: booleans or labels if the scorer returned those, or finite float64.
    """
    extras = extras or {}
    started = {name: _guarded(name, scorer, columns, extras) for name, scorer in scorers.items()}
    for name, result in started.items():
        if isinstance(result, Future):
            started[name] = _guarded(name, scorers[name], columns, extras, pending=result)
    return {name: _checked(name, result, columns["completions"], optional) for name, result in started.items()}


def call_unchecked(name: str, function: ScorerFunction, columns: Mapping[str, list], extras: Fields) -> Any:
    """Whatever a function with a scorer's keywords returns."""
    result = _guarded(name, function, columns, extras)
    return _guarded(name, function, columns, extras, pending=result) if isinstance(result, Future) else result


def is_labels(values: np.ndarray) -> bool:
    return values.dtype == object


def require_numbers(name: str, values: np.ndarray, role: str) -> None:
    if is_labels(values):
        raise ScorerError(
            f"Scorer {name!r} returned the label {values[0]!r}, but {role} must be a number. To steer labels, give "
            f"their shares, as in moments={{{name!r}: {{{values[0]!r}: 1.0}}}}."
        )


@contextmanager
def without_retries() -> Iterator[None]:
    """A scorer that raises inside this is not tried again."""
    token = _locating.set(True)
    try:
        yield
    finally:
        _locating.reset(token)


def require_binary(name: str, values: np.ndarray, completions: Sequence[Text], role: str) -> None:
    require_numbers(name, values, role)
    wrong = np.flatnonzero((values != 0) & (values != 1))
    if len(wrong):
        raise ScorerError(
            f"Scorer {name!r} returned {values[wrong[0]]} for {_sample(wrong[0], completions)}, but {role} must be "
            "0 or 1. Apply a threshold to it."
        )


def _start(scorer: ScorerFunction, columns: Mapping[str, list], extras: Fields) -> Any:
    # Fresh lists, so that a scorer that sorts or pops cannot change what the next one sees.
    arguments = {**{key: list(values) for key, values in columns.items()}, **extras}
    parameters = inspect.signature(scorer).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {key: value for key, value in arguments.items() if key in parameters}
    result = scorer(**arguments)
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop(os.getpid()))
    return result


async def _awaited(result: Awaitable) -> Any:
    return await result


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One lasting loop per process: async clients stay bound to theirs, and a notebook's own is already running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="disco-trl-scorers").start()
    return loop


def _guarded(
    name: str,
    scorer: ScorerFunction,
    columns: Mapping[str, list],
    extras: Fields,
    pending: Future | None = None,
) -> Any:
    """The scorer's result, or its future. A failure is tried again on the same samples, so none is dropped."""
    failures: list[Exception] = []
    while True:
        try:
            result = pending if pending and not failures else _start(scorer, columns, extras)
            result = result.result() if isinstance(result, Future) and (pending or failures) else result
        except ServerError:  # Its client has retried already.
            raise
        except Exception as error:
            waits = _waits(error)
            if len(failures) >= len(waits):
                where = _locate(scorer, columns, extras, type(error))
                lift = " To use a function of one string, wrap it in scorers.lift." * ("positional arg" in str(error))
                raise ScorerError(
                    f"Scorer {name!r} raised {type(error).__name__} on {where}: {error}.{lift}"
                ) from error
            time.sleep(waits[len(failures)])
            failures.append(error.with_traceback(None))  # Its frames may hold a model's activations.
        else:
            if failures:
                warnings.warn(f"Scorer {name!r} raised {type(failures[0]).__name__}, then worked.", stacklevel=2)
            return result


def _waits(error: Exception) -> tuple[float, ...]:
    """HTTP clients share no base class, so their errors are known by status or by name."""
    if isinstance(error, ScorerError) or _locating.get():  # An operand of &, | or ~ has had its attempts.
        return ()
    holders = (error, getattr(error, "response", None))
    for status in (getattr(holder, key, None) for holder in holders for key in ("status_code", "status")):
        if isinstance(status, int):
            return _SERVICE_WAITS if status in (408, 429) or status >= 500 else _OTHER_WAITS
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    remote = re.search("Timeout|Connect|Transport|URLError|RateLimit|Unavailable|Overloaded", names)
    return _SERVICE_WAITS if remote else _OTHER_WAITS


def _locate(scorer: ScorerFunction, columns: Mapping[str, list], extras: Fields, kind: type) -> str:
    """Bisect for a sample that raises the same error alone, at the cost of about one more batch."""

    def fails(start: int, stop: int) -> bool:
        token = _locating.set(True)
        try:
            result = _start(scorer, {key: values[start:stop] for key, values in columns.items()}, extras)
            if isinstance(result, Future):
                result.result()
        except Exception as error:
            return type(error) is kind
        finally:
            _locating.reset(token)
        return False

    completions = columns["completions"]
    start, stop = 0, len(completions)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if fails(start, middle) else (middle, stop)
    if fails(start, stop):
        return _sample(start, completions)
    return f"a batch of {len(completions)} that starts with {_sample(0, completions)}"


def _checked(name: str, result: Any, completions: list, optional: bool) -> np.ndarray:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else _short.repr(values)
        raise ScorerError(
            f"Scorer {name!r} returned {found} for {len(completions)} samples, starting with "
            f"{_sample(0, completions)}. It must return a list with one number, boolean or label per sample."
        )
    values = [value.item() if getattr(value, "shape", None) in ((), (1,)) else value for value in values]
    labelled = 2 * sum(isinstance(value, str) for value in values) > len(values)
    for index, value in enumerate(values):
        if optional and not labelled and (value is None or value != value):
            values[index] = math.nan
        elif not (isinstance(value, str) if labelled else isinstance(value, numbers.Real) and math.isfinite(value)):
            kind = "a label for every sample" if labelled else "a finite number or a boolean"
            raise ScorerError(
                f"Scorer {name!r} returned {_short.repr(value)} for {_sample(index, completions)}. It must return "
                f"{kind}: dropping the sample or scoring it 0 would change the target."
            )
    if labelled:
        return np.array(list(map(str, values)), dtype=object)
    return np.array(values, dtype=bool if all(isinstance(value, bool) for value in values) else np.float64)


def _sample(index: int | np.integer, completions: Sequence[Text]) -> str:
    return f"sample {index} ({_short.repr(text_of(completions[int(index)]))})"
