"""Names for the plain data that passes between layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

# A JSON object, or a row of a table or dataset, and the same where it is only read.
Record: TypeAlias = dict[str, Any]
Fields: TypeAlias = Mapping[str, Any]

Chat: TypeAlias = list[Record]
# A prompt or completion as scorers see it.
Text: TypeAlias = str | Chat
# A completion from elsewhere: text, a one-message chat or token ids.
Completion: TypeAlias = Text | Sequence[int]
# Strings, chats, rows or a dataset. None means unconditional generation.
Prompts: TypeAlias = Iterable | None
# Texts, or rows with `text` or `completion`.
Corpus: TypeAlias = Iterable[str | Fields]

ScorerFunction: TypeAlias = Callable[..., Any]
# A scorer, or the plain-data form of a built-in one.
ScorerSpec: TypeAlias = ScorerFunction | Fields
# One scorer or several; constraints may be features' names.
Constraints: TypeAlias = str | ScorerSpec | Sequence[str | ScorerSpec] | None
# A mean, or `(low, high)` with None for an open side. For a label feature, those by label, or "uniform".
Moment: TypeAlias = float | str | Sequence[float | None] | Mapping[Any, Any]
# The column that holds a feature's goals, or a column for each label.
GoalColumns: TypeAlias = str | Sequence[str] | Mapping[str, str]
