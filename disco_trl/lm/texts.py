"""Between a completion's token ids and its text, which continues its prompt's."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import dropwhile
from typing import Any

from ..scorers.calling import text_of
from . import format_1
from .chats import checked_chat
from .model import LanguageModel
from .pieces import Pieces
from .prompts import Ids, Prompt


class Texts:
    """Reads and writes one model's completions."""

    def __init__(self, lm: LanguageModel) -> None:
        tokenizer = lm.tokenizer
        self.lm, self.pieces = lm, Pieces(tokenizer)
        self.size, self.added = tokenizer.vocab_size, set(tokenizer.added_tokens_decoder)
        self.dropped = {*lm.stop_ids, tokenizer.pad_token_id}
        starts = tokenizer.bos_token_id, tokenizer.cls_token_id, getattr(lm.network.config, "bos_token_id", None)
        self.blank = {*starts, tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id}

    def text(self, prompt: Prompt, ids: Sequence[int]) -> str:
        """The model's whole turn, less stop and padding tokens. Ids beyond the tokenizer have no text."""
        known = [token for token in ids if token < self.size or token in self.added]
        if self.lm.reading.format_1:
            return format_1.text(self.lm, known)
        kept = [token for token in dropwhile(self.lead.__contains__, known) if token not in self.dropped]
        if not self.continues(prompt):
            return self.pieces.text(kept)
        text = self.pieces.continuation([*prompt.unfinished, *kept])
        return prompt.opening + (text.removeprefix(" ") if prompt.spaced else text)

    def ids(self, prompt: Prompt, completion: Any, truncate: bool = False) -> list[int]:
        """Ids as given, or those of text, with a stop token where the length cap leaves room for one.

        The text of a turn that the prompt began may be whole, as `text` gives it, or only what follows.
        """
        lm = self.lm
        if not (isinstance(completion, str) or (len(completion) and isinstance(completion[0], Mapping))):
            return completion_ids(lm, completion, truncate)
        if lm.reading.format_1:
            ids, ended = self.pieces.ids(text_of(completion)), False
        else:
            ids = self._written(prompt, completion if isinstance(completion, str) else _one_turn(completion))
            ended = bool(ids) and ids[-1] in lm.stop_ids
        if lm.stop_ids and not ended and len(ids) < lm.max_new_tokens:
            stops = prompt.stop, lm.tokenizer.eos_token_id, *lm.stop_ids
            ids += (next(token for token in stops if token in lm.stop_ids),)
        return completion_ids(lm, ids, truncate, completion)

    def _written(self, prompt: Prompt, text: str) -> Ids:
        if not self.continues(prompt):
            return self.lead + self.pieces.ids(text)
        rest = text.removeprefix(prompt.opening)
        return self.pieces.continuation_ids(" " + rest if prompt.spaced and rest else rest)

    def continues(self, prompt: Prompt) -> bool:
        """A decoder starts a text of its own, and so does a causal model that has read none."""
        return bool(prompt.opening) or not (self.lm.network.is_encoder_decoder or self.blank.issuperset(prompt.ids))

    @cached_property
    def lead(self) -> Ids:
        """What a decoder such as BART's writes before every text."""
        network, tokenizer = self.lm.network, self.lm.tokenizer
        if not network.is_encoder_decoder:
            return ()
        forced = network.base.generation_config.forced_bos_token_id
        if forced is not None:
            return (forced,)
        first = tokenizer("a").input_ids[0]
        return (first,) if first == tokenizer.bos_token_id and first != network.decoder_start else ()


def completion_ids(lm: LanguageModel, given: Sequence[int], truncate: bool = False, shown: object = None) -> list[int]:
    """The ids, if the model could have written so many of them. An error quotes `shown`."""
    ids = [int(token) for token in given][: lm.max_new_tokens if truncate else None]
    if not 1 <= len(ids) <= lm.max_new_tokens or not 0 <= min(ids) <= max(ids) < lm.network.vocabulary:
        raise ValueError(
            f"Completion {str(given if shown is None else shown)[:60]!r} has {len(ids)} tokens. It needs 1 to "
            f"{lm.max_new_tokens}, each below {lm.network.vocabulary}."
        )
    return ids


def _one_turn(completion: Any) -> str:
    first, *others = checked_chat([{"role": "assistant", **turn} for turn in completion])
    if others or any(first.get(key) for key in ("tool_calls", "reasoning_content", "reasoning", "thinking")):
        raise ValueError(
            "A chat completion is one message, with all that the model wrote in its 'content', not "
            f"{str(completion)[:120]}. Give tool calls and reasoning as the model's own text, or as token ids."
        )
    return text_of([first])
