"""Read a corpus as a model's samples would be read: with its tokenizer, and cut at its length cap."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING

from ..kinds import Completion, Corpus, Record
from .records import Marks

if TYPE_CHECKING:
    from .target import Target

_COLUMNS = ("completion", "text")


def corpus_rows(corpus: Corpus) -> Iterator[tuple[Record, Completion]]:
    """Each entry's prompt row and its completion."""
    if isinstance(corpus, str | Mapping):
        raise TypeError("A corpus is a list of texts, or one dataset with a 'text' or 'completion' column.")
    for number, entry in enumerate(corpus, 1):
        row = dict(entry) if isinstance(entry, Mapping) else {"text": entry}
        column = next((name for name in _COLUMNS if name in row), None)
        if column is None or not isinstance(row[column], str | list):
            raise ValueError(f"Row {number} of the corpus has no text under 'text' or 'completion': {str(row)[:80]}")
        completion = row.pop(column)
        yield {"prompt": "", **row}, completion


def corpus_marks(target: Target, corpus: Corpus) -> Marks:
    """The texts are read in blocks, so a corpus can be a finite stream."""
    rows, parts = corpus_rows(corpus), []
    while block := list(islice(rows, 1024)):
        prompts, completions = map(list, zip(*block, strict=True))
        parts.append(Marks.of(target.given(prompts, completions, truncate=True)))
    if not parts:
        raise ValueError("The corpus is empty.")
    return Marks.join(parts)
