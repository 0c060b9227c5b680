"""What scorers are given."""

from ..lm.model import LanguageModel
from ..lm.texts import texts_of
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
