"""What scorers are given."""

from collections.abc import Iterable
from typing import Any

from ..lm.model import LanguageModel, padded
from ..lm.prompts import as_rows
from ..lm.texts import completion_ids, texts_of
from .records import Completions


def scorer_columns(lm: LanguageModel, batch: Completions) -> dict[str, list]:
    """The keywords with one entry per sample: TRL's, `prompt_ids`, and the dataset's other columns."""
    ids, contents = batch.completion_ids, [prompt.content for prompt in batch.prompts]
    completions = [
        text if isinstance(content, str) else [{"role": "assistant", "content": text}]
        for content, text in zip(contents, texts_of(lm, ids), strict=True)
    ]
    names = dict.fromkeys(name for prompt in batch.prompts for name in prompt.columns)
    columns: dict[str, list] = {name: [prompt.columns.get(name) for prompt in batch.prompts] for name in names}
    columns.update(prompts=contents, completions=completions, completion_ids=ids)
    columns["prompt_ids"] = [prompt.ids for prompt in batch.prompts]
    return columns


def given_completions(
    lm: LanguageModel, prompts: Any, completions: Iterable[Any], truncate: bool = False
) -> Completions:
    """Text or ids from elsewhere, with one prompt each or one for all. `truncate` cuts them at the length cap."""
    encoded, given = lm.encode(as_rows(prompts)), list(completions)
    if not given or len(encoded) not in (1, len(given)):
        raise ValueError(f"There are {len(encoded)} prompts for {len(given)} completions.")
    rows = [completion_ids(lm, completion, truncate) for completion in given]
    return Completions(encoded * (len(rows) // len(encoded)), *padded(rows, lm.max_new_tokens))
