"""Call a scorer's `prefix` method, which judges unfinished completions, and check that it is sound."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ..kinds import Fields, Record, ScorerFunction
from .base import Scorer
from .calling import ScorerError, call_scorers, call_unchecked, require_binary


def guesses(scorer: ScorerFunction) -> bool:
    """Whether it has a `prefix` of its own. The built-in one tells only what is certain."""
    method = getattr(scorer, "prefix", None)
    return callable(method) and getattr(method, "__func__", None) is not Scorer.prefix


def has_prefix(scorer: ScorerFunction) -> bool:
    return guesses(scorer) or (isinstance(scorer, Scorer) and False in scorer.settles)


def call_prefix(
    name: str, scorer: Any, columns: Mapping[str, list], extras: Fields | None = None, labels: bool = False
) -> list:
    """For each unfinished completion: False, a guess, or None for no opinion. With `labels`, a guess may be one."""
    result, count = call_unchecked(f"{name}.prefix", scorer.prefix, columns, extras or {}), len(columns["completions"])
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise ScorerError(f"{name}.prefix must return a list of {count} values, not {str(values)[:100]}.")
    values = [value.item() if hasattr(value, "item") else value for value in values]
    for value in values:
        finite = isinstance(value, numbers.Real) and math.isfinite(value)
        if not (finite or value is None or (labels and isinstance(value, str))):
            raise ScorerError(f"{name}.prefix returned {value!r:.100}. It must be False, a finite guess or None.")
    return values


def check_prefix(
    scorer: ScorerFunction, completions: Sequence[str], prompt: str = "", tokenizer: Any = None, **columns: Any
) -> Record:
    """Raise if a constraint's `prefix` rules out the start of a completion that passes, which would bias samples.

    Args:
        scorer: A binary scorer with a `prefix` method.
        completions: Texts to try it on. Those that pass test it; those that fail show what it saves.
        prompt: The prompt that they complete.
        tokenizer: Cuts them between tokens, and gives the scorer `completion_ids`. None cuts between characters.
        **columns: One value for each dataset column that the scorer reads.

    Returns:
        How many completions are `passing` and `failing`, and the share of the failing ones' length that is `saved`.
    """
    name = getattr(scorer, "__name__", type(scorer).__name__)
    if not callable(getattr(scorer, "prefix", None)):
        raise TypeError(f"{name} has no prefix method.")

    def arguments(texts: Sequence[str], ids: Sequence[Sequence[int]], finished: bool) -> dict[str, list]:
        shared = {"prompts": prompt, "completion_finished": finished, **columns}
        own: dict[str, list] = {"completions": list(texts), "completion_ids": list(map(list, ids))}
        return {key: [value] * len(texts) for key, value in shared.items()} | own

    rows: list[list[int]] = [
        tokenizer.encode(text, add_special_tokens=False) if tokenizer else [] for text in completions
    ]
    ended = [[*row, tokenizer.eos_token_id] if tokenizer else row for row in rows]
    passes = call_scorers({name: scorer}, arguments(completions, ended, True))[name]
    require_binary(name, passes, completions, "a constraint")
    if not passes.any():
        raise ValueError(f"None of these completions passes {name}, so they cannot show that its prefix is sound.")
    spent = saved = 0
    for text, row, passed in zip(completions, rows, passes, strict=True):
        cuts = [row[:end] for end in range(1, len(row if tokenizer else text) + 1)]
        starts = [tokenizer.decode(cut) if tokenizer else text[:end] for end, cut in enumerate(cuts, 1)]
        said = call_prefix(name, scorer, arguments(starts, cuts, False)) if cuts else []
        dead = next((index for index, value in enumerate(said) if value is False), None)
        if passed and dead is not None:
            raise ScorerError(
                f"{name}.prefix returned False for {starts[dead]!r:.200}, but {text!r:.200} starts so and passes. "
                "Return False only if no continuation can pass, and otherwise None or a guess."
            )
        if not passed:
            spent, saved = spent + len(cuts), saved + (0 if dead is None else len(cuts) - dead - 1)
    return {"passing": int(passes.sum()), "failing": int((passes == 0).sum()), "saved": saved / max(spent, 1)}
