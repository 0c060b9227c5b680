"""How targets saved in format 1 read prompts and completions. Their λ holds for this reading alone, so it is frozen.

A completion is decoded apart from its prompt, without any special token, and a row's tools reach no template.
"""

from typing import TYPE_CHECKING

from ..kinds import Fields, Text

if TYPE_CHECKING:
    from .model import LanguageModel


def prompt(lm: LanguageModel, row: Fields, given: tuple[int, ...] | None) -> tuple[tuple[int, ...], Text]:
    """The row's ids and its text or chat."""
    tokenizer, content = lm.tokenizer, row.get("prompt")
    if given is not None:
        return given, row["prompt"] if "prompt" in row else tokenizer.decode(list(given), skip_special_tokens=True)
    if isinstance(content, str):
        ids = tokenizer(content, verbose=False).input_ids
        return tuple(ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 else ids), content
    if not (isinstance(content, list) and content):
        raise TypeError(f"A prompt is a string or a list of chat messages, not {content!r}.")
    prefilled = content[-1].get("role") == "assistant"
    ending = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
    text = tokenizer.apply_chat_template(content, tokenize=False, **ending, **lm.chat_template_kwargs)
    return tuple(tokenizer(text, add_special_tokens=False, verbose=False).input_ids), content


def text(lm: LanguageModel, ids: list[int]) -> str:
    return lm.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
