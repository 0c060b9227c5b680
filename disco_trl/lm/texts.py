"""Between a completion's token ids and its text."""

from collections.abc import Mapping
from typing import Any

from ..scorers.calling import text_of
from .model import LanguageModel


def texts_of(lm: LanguageModel, completions: list[list[int]]) -> list[str]:
    """Ids beyond the tokenizer, from a padded vocabulary, count in probabilities but have no text."""
    size = len(lm.tokenizer)
    rows = [row if max(row) < size else [token for token in row if token < size] for row in completions]
    return lm.tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def completion_ids(lm: LanguageModel, completion: Any, truncate: bool = False) -> list[int]:
    """Ids as given, or those of text followed by a stop token where the length cap leaves room for one."""
    if isinstance(completion, str) or (len(completion) and isinstance(completion[0], Mapping)):
        ids = lm.tokenizer(text_of(completion), add_special_tokens=False, verbose=False).input_ids
        if lm.stop_ids and len(ids) < lm.max_new_tokens:
            own = lm.tokenizer.eos_token_id
            ids.append(own if own in lm.stop_ids else lm.stop_ids[0])
    else:
        ids = [int(token) for token in completion]
    ids = ids[: lm.max_new_tokens] if truncate else ids
    if not 1 <= len(ids) <= lm.max_new_tokens or not 0 <= min(ids) <= max(ids) < lm.network.vocabulary:
        raise ValueError(
            f"Completion {str(completion)[:60]!r} has {len(ids)} tokens. It needs 1 to {lm.max_new_tokens}, "
            f"each below {lm.network.vocabulary}."
        )
    return ids
