"""What scorers are given."""

from collections.abc import Iterable

from ..kinds import Completion, Prompts
from ..lm.model import LanguageModel, padded
from ..lm.prompts import as_rows
from ..lm.served import ServedModel
from ..lm.texts import Texts
from .records import Completions


def scorer_columns(lm: LanguageModel, batch: Completions) -> dict[str, list]:
    """The keywords with one entry per sample: TRL's, the dataset's other columns, and what we know of the prompt."""
    ids, contents = batch.completion_ids, [prompt.asked for prompt in batch.prompts]
    text_of = lm.text if isinstance(lm, ServedModel) else Texts(lm).text
    completions = [
        text if isinstance(content, str) else [{"role": "assistant", "content": text}]
        for content, text in zip(contents, map(text_of, batch.prompts, ids, strict=True), strict=True)
    ]
    names = dict.fromkeys(name for prompt in batch.prompts for name in prompt.columns)
    columns: dict[str, list] = {name: [prompt.columns.get(name) for prompt in batch.prompts] for name in names}
    columns.update(prompts=contents, completions=completions, completion_ids=ids)
    columns["prompt_ids"] = [prompt.ids for prompt in batch.prompts]
    columns["completion_finished"] = [row[-1] in lm.stop_ids for row in ids]
    if lm.reading.format_1:
        columns["reads_as_format_1"] = [True] * len(ids)
    elif not lm.served and (lm.network.is_encoder_decoder or any(prompt.prefilled for prompt in batch.prompts)):
        apart = " " * lm.network.is_encoder_decoder
        columns["prompt_separator"] = ["\n" if prompt.prefilled else apart for prompt in batch.prompts]
    if any(prompt.template_kwargs for prompt in batch.prompts):
        columns["prompt_template_kwargs"] = [prompt.template_kwargs for prompt in batch.prompts]
    return columns


def given_completions(
    lm: LanguageModel, prompts: Prompts, completions: Iterable[Completion], truncate: bool = False
) -> Completions:
    """Text or ids from elsewhere, with one prompt each or one for all. `truncate` cuts them at the length cap."""
    encoded, given = lm.encode(as_rows(prompts)), list(completions)
    if not given or len(encoded) not in (1, len(given)):
        raise ValueError(f"There are {len(encoded)} prompts for {len(given)} completions.")
    encoded, texts = encoded * (len(given) // len(encoded)), Texts(lm)
    rows = [texts.ids(prompt, completion, truncate) for prompt, completion in zip(encoded, given, strict=True)]
    return Completions(encoded, *padded(rows, lm.max_new_tokens))
