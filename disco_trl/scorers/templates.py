"""Apply a chat template, the policy's or a reward model's, without losing a message."""

import json
import warnings

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..kinds import Chat, Fields, Record
from .calling import text_of

# Content that shows where a template puts a message.
MARKER = "xAnswerx"


def whole_chat(tokenizer: PreTrainedTokenizerBase, chat: Chat, options: Fields) -> tuple[str, Chat]:
    """The rendered chat, and the form of it that was rendered.

    A processor's template may read only lists of parts, and skip strings. A tokenizer's may read only strings, and
    fail on a list or print it.
    """
    failures, lossy = [], []
    for form in (dict, _in_one_string, in_parts):
        turns = [form(turn) for turn in chat]
        try:
            text = rendered(tokenizer, turns, options)
        except (TemplateError, TypeError, ValueError) as error:
            failures.append(error)
            continue
        lost = [turn["role"] for i, turn in enumerate(turns) if _is_lost(tokenizer, turns, i, options, text)]
        if not lost:
            return text, turns
        lossy.append((lost, text, turns))
    if not lossy:
        raise failures[0]
    lost, text, turns = min(lossy, key=lambda found: len(found[0]))
    warnings.warn(f"The chat template leaves out {lost[0]!r} messages, so the model does not see them.", stacklevel=2)
    return text, turns


def _is_lost(tokenizer: PreTrainedTokenizerBase, chat: Chat, index: int, options: Fields, text: str) -> bool:
    """A template may rewrite a message. It has lost one only if other content would not appear either."""
    turn = chat[index]
    content, own = turn.get("content"), text_of([turn]).strip()
    if isinstance(content, list) and content and any(list_ in text for list_ in (str(content), json.dumps(content))):
        return True
    # A very short message may be found in the template's own words.
    if not own or (len(own) > 8 and own in text):
        return False
    other = {**turn, "content": MARKER}
    changed = [*chat[:index], in_parts(other) if isinstance(content, list) else other, *chat[index + 1 :]]
    return MARKER.lower() not in rendered(tokenizer, changed, options).lower()


def _in_one_string(turn: Record) -> Record:
    return {**turn, "content": text_of([turn])} if isinstance(turn.get("content"), list) else turn


def in_parts(turn: Record) -> Record:
    content = turn.get("content")
    return {**turn, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def rendered(tokenizer: PreTrainedTokenizerBase, chat: Chat, options: Fields) -> str:
    return tokenizer.apply_chat_template(chat, **{**options, "tokenize": False})
