"""Render a chat with all that its dataset row holds, and find where the model's turn starts."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..kinds import Chat, Fields, Record
from ..scorers.calling import text_of
from ..scorers.templates import MARKER, in_parts, rendered, whole_chat

_LAST_TAG = re.compile(r"(<[A-Za-z][\w:-]*>|\[[A-Z_]+\])\s*\Z")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_PROCESSED = {"pixel_values": "image", "pixel_values_videos": "video"}
_PROCESSED |= {"input_features": "audio", "input_values": "audio"}


@dataclass(frozen=True)
class Rendered:
    """A chat as the model reads it.

    Attributes:
        text: Up to where the model goes on.
        opening: The start of the model's turn that `text` already holds: a prefill, or a tag that the template opened.
        prefilled: Whether the model continues the last message.
        before: What the template puts before the content of a finished turn. Empty where there is an `opening`.
        after: What it puts after that content.
    """

    text: str
    opening: str
    prefilled: bool
    before: str
    after: str


def without_filler(value: Any) -> Any:
    """Arrow gives every mapping at one place in a column the keys of all the others, as nulls.

    Where mappings at one place have different keys and no nulls, Arrow has filled nothing, so the nulls below are
    meant. A message's null `content` stays too, as templates test for it.
    """
    keys: dict[tuple, set[frozenset]] = defaultdict(set)
    filled: set[tuple] = set()

    def real(item: Mapping) -> list:
        return [key for key in item if item[key] is not None or (key == "content" and "role" in item)]

    def survey(item: object, place: tuple) -> None:
        if isinstance(item, Mapping):
            keys[place].add(frozenset(item))
            if len(real(item)) < len(item):
                filled.add(place)
            for key, inner in item.items():
                survey(inner, (*place, key))
        elif isinstance(item, list | tuple):
            for inner in item:
                survey(inner, place)

    def pruned(item: object, place: tuple) -> object:
        if isinstance(item, Mapping) and (len(keys[place]) == 1 or place in filled):
            return {key: pruned(item[key], (*place, key)) for key in real(item)}
        return [pruned(inner, place) for inner in item] if isinstance(item, list | tuple) else item

    survey(value, ())
    return pruned(value, ())


def is_chat(messages: object) -> bool:
    return isinstance(messages, list) and bool(messages) and all(isinstance(turn, Mapping) for turn in messages)


def checked_chat(messages: Any) -> Chat:
    if not is_chat(messages):
        raise TypeError(f"A prompt is a string or a list of chat messages, not {messages!r}.")
    chat = without_filler(messages)
    for turn in chat:
        if "role" not in turn:
            raise ValueError(f"A chat message needs a 'role' and its 'content', but this one has {list(turn)}.")
        content = turn.get("content") or ""
        if not isinstance(content, str | list):
            raise TypeError(f"A message's content is a string or a list of text parts, not {content!r}.")
        refuse_media(turn, "A chat message")
        for part in content if isinstance(content, list) else []:
            kind = part.get("type", next(iter(part), None)) if isinstance(part, Mapping) else type(part).__name__
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(
                    f"A chat message has a part of type {kind!r}, but prompts are text only: the model would never "
                    "see it. Keep only parts such as {'type': 'text', 'text': ...}."
                )
    return chat


def refuse_media(fields: Fields, holder: str) -> None:
    for name in (*_MEDIA, *_PROCESSED):
        value = fields.get(name)
        if value is not None and not (isinstance(value, list | tuple | str) and not value):
            raise ValueError(
                f"{holder} has {name!r}, but prompts are text only: the model would never see the "
                f"{_PROCESSED.get(name, name)}. Remove it, or if only scorers read it, give it another name."
            )


def template_options(row: Fields, shared: Fields) -> Record:
    """The template's keywords for one row, whose `chat_template_kwargs` and `tools` win over the shared ones."""
    own = _column(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(own, Mapping):
        raise TypeError(f"The 'chat_template_kwargs' column holds a dict or its JSON, not {own!r}.")
    tools = _column(row.get("tools"), "tools") or []
    tools = [_column(tool, "tools") if isinstance(tool, str) else tool for tool in _listed(tools)]
    if not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise TypeError(f"The 'tools' column holds JSON schemas, not {tools!r}. If only scorers read it, rename it.")
    # Given an empty list of tools, Llama's template would still write its instructions for them.
    return {**shared, **({"tools": tools} if tools else {}), **own}


def _listed(value: object) -> list:
    return value if isinstance(value, list) else [value]


def _column(value: Any, name: str) -> Any:
    """A null inside JSON text was written on purpose, so it stays."""
    if not isinstance(value, str):
        return without_filler(value)
    try:
        return json.loads(value or "null")
    except ValueError as error:
        raise ValueError(
            f"The {name!r} column goes to the chat template, but {value[:60]!r} is not JSON. If only scorers read "
            "it, rename it."
        ) from error


def render(tokenizer: PreTrainedTokenizerBase, chat: Chat, options: Fields) -> Rendered:
    if not (tokenizer.chat_template or options.get("chat_template")):
        raise ValueError("The prompts are chats, but the tokenizer has no chat template. Use a chat model or text.")
    options = dict(options)
    new_turn, field = options.pop("add_generation_prompt", None), options.pop("continue_final_message", None)
    prefilled = chat[-1]["role"] == "assistant" and not new_turn and field is not False
    ending = (
        {"continue_final_message": field or True} if prefilled else {"add_generation_prompt": new_turn is not False}
    )
    text, chat = whole_chat(tokenizer, chat, {**options, **ending})
    if options.get("tools") and text == rendered(tokenizer, chat, {**options, **ending, "tools": None}):
        warnings.warn("The chat template has no place for tools, so the model does not see them.", stacklevel=2)

    history = chat[:-1] if prefilled else chat
    answer = {"role": "assistant", "content": MARKER}
    parts = any(isinstance(turn.get("content"), list) for turn in chat)
    try:
        answered = rendered(tokenizer, [*history, in_parts(answer) if parts else answer], options)
    except TemplateError:  # A template may refuse a chat that ends with an answer.
        answered = ""
    before, _, after = answered.rpartition(MARKER) if MARKER in answered else ("", "", "")
    opening = _prefill(text, chat[-1], field) if prefilled else ""
    opening = opening or _opened_tag(text, before)
    return Rendered(text, opening, prefilled, "" if opening else before, after)


def _prefill(text: str, message: Record, field: str | bool | None) -> str:
    """As the model read it: many templates trim a message."""
    if isinstance(field, str) and field != "content":
        raise ValueError(f"continue_final_message={field!r} is not supported. Put the turn's start in its 'content'.")
    prefill = text_of([message])
    return prefill if text.endswith(prefill) else prefill.strip()


def _opened_tag(text: str, before: str) -> str:
    """The tag that ends `text`, such as `<think>`, unless it stays open around a finished turn, as a header does."""
    found = _LAST_TAG.search(text[-200:])
    if found is None:
        return ""
    tag = found[1]
    _, header, rest = before.rpartition(tag)
    closed = f"{tag[0]}/{tag[1:]}" in rest
    return "" if not before or (header and not closed and before.count(tag) >= text.count(tag)) else found[0]
