"""Names for the plain data that passes between layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

# A JSON object, or a row of a table or dataset, and the same where it is only read.
type Record = dict[str, Any]
type Fields = Mapping[str, Any]

type Chat = list[Record]
# A prompt or completion as scorers see it.
type Text = str | Chat
# A completion from elsewhere: text, a one-message chat or token ids.
type Completion = Text | Sequence[int]
# Strings, chats, rows or a dataset. None means unconditional generation.
type Prompts = Iterable | None
# Texts, or rows with `text` or `completion`.
type Corpus = Iterable[str | Fields]

type ScorerFunction = Callable[..., Any]
# A scorer, or the plain-data form of a built-in one.
type ScorerSpec = ScorerFunction | Fields
# One scorer or several; constraints may be features' names.
type Constraints = str | ScorerSpec | Sequence[str | ScorerSpec] | None
# A mean, or `(low, high)` with None for an open side. For a label feature, those by label, or "uniform".
type Moment = float | str | Sequence[float | None] | Mapping[Any, Any]
# The column that holds a feature's goals, or a column for each label.
type GoalColumns = str | Sequence[str] | Mapping[str, str]
