"""Turn dataset rows into prompts: one list of ids shared by the sampler, the policy and the reference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from itertools import dropwhile
from typing import TYPE_CHECKING, Any

from ..kinds import Fields, Prompts, Text
from . import format_1
from .chats import checked_chat, is_chat, refuse_media, render, template_options
from .pieces import Pieces

if TYPE_CHECKING:
    from .model import LanguageModel

type Ids = tuple[int, ...]

_NOT_COLUMNS = {"prompt", "input_ids", "attention_mask"}
_RESERVED = {"prompts", "completions", "completion_ids", "prompt_ids", "prompt_separator", "prompt_template_kwargs"}
_RESERVED |= {"completion_finished"}


@dataclass
class Reading:
    """How prompts and completions are read. A target's models share one, since it is part of the target.

    Attributes:
        format_1: Read as in the first format of saved targets, whose λ holds for that text alone.
    """

    format_1: bool = False


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt's ids, its text or chat, the rest of its dataset row, and how a completion joins it.

    Attributes:
        opening: The start of the model's turn that the ids hold: a prefill, or a tag that the template opened.
        prefilled: Whether the model continues the chat's last message.
        spaced: Whether the text or template already has the space that the next word's token carries.
        unfinished: The last ids, where they stop inside a character.
        stop: The stop token with which the chat template ends a turn.
        template_kwargs: The keywords that the chat was rendered with.
    """

    ids: Ids
    content: Text = ""
    columns: Fields = field(default_factory=dict)
    opening: str = ""
    prefilled: bool = False
    spaced: bool = False
    unfinished: Ids = ()
    stop: int | None = None
    template_kwargs: Fields = field(default_factory=dict)

    @property
    def asked(self) -> Text:
        """What precedes the completion that scorers see. A prefilled message is part of that completion."""
        return self.content[:-1] if self.prefilled else self.content

    @cached_property
    def key(self) -> str:
        """Equal for prompts that share one Z. Scorers read the columns, so those count."""
        return blake2b(repr((self.ids, sorted(self.columns.items()))).encode(), digest_size=12).hexdigest()


def as_row(prompt: object) -> Fields:
    """A dataset row from a row, a string or a chat."""
    return prompt if isinstance(prompt, Mapping) else {"prompt": prompt}


def as_rows(prompts: Prompts) -> Any:
    """Accept None, one string or one chat where a collection of prompts is expected."""
    if prompts is None or isinstance(prompts, str):
        return [prompts or ""]
    if isinstance(prompts, Mapping):
        raise TypeError(
            f"Prompts are a list or one dataset, not a mapping with keys {list(prompts)}. Choose one split."
        )
    one_chat = isinstance(prompts, list) and prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0]
    return [prompts] if one_chat else prompts


@dataclass(frozen=True)
class PromptEncoder:
    """Encodes prompts, and refuses those that the model cannot complete.

    Attributes:
        room: The longest prompt that leaves space for a whole completion, if the model has a limit.
    """

    lm: LanguageModel
    room: int | None

    def __call__(self, prompts: Iterable[object]) -> list[Prompt]:
        return [prompt if isinstance(prompt, Prompt) else self._prompt(as_row(prompt)) for prompt in prompts]

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self.lm.tokenizer)

    def _prompt(self, row: Fields) -> Prompt:
        if clashes := _RESERVED & row.keys():
            raise ValueError(f"Scorers receive their own {sorted(clashes)}. Rename that dataset column.")
        if "prompt" not in row and "input_ids" not in row:
            raise ValueError(f"A prompt needs a 'prompt' or 'input_ids' column, but this row has {list(row)}.")
        columns = {key: value for key, value in row.items() if key not in _NOT_COLUMNS}
        return replace(self._read(row), columns=columns)

    def _read(self, row: Fields) -> Prompt:
        ids = _given_ids(row) if "input_ids" in row else None
        if self.lm.reading.format_1:
            prompt = Prompt(*format_1.prompt(self.lm, row, ids))
        else:
            refuse_media(row, "A dataset row")
            if ids is not None and not (isinstance(row.get("prompt"), str) or is_chat(row.get("prompt"))):
                prompt = self._decoded(ids)
            elif isinstance(row["prompt"], str):
                prompt = self._text(row["prompt"], ids)
            else:
                prompt = self._chat(row, ids)
        return replace(prompt, ids=self._fitted(prompt.ids, prompt.content))

    def _text(self, text: str, ids: Ids | None) -> Prompt:
        if ids is None:
            lm, tokenizer = self.lm, self.lm.tokenizer
            encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
            ids = tuple(encoded.input_ids)
            # After an end of text that the tokenizer adds, a causal model would start another one.
            ends = tokenizer.eos_token_id, tokenizer.sep_token_id, *lm.stop_ids
            if ids and encoded.special_tokens_mask[-1] and ids[-1] in ends and not lm.network.is_encoder_decoder:
                ids = ids[:-1]
            # Text that was templated by hand already holds the BOS that the tokenizer adds.
            ids = ids[1:] if ids[:2] == (tokenizer.bos_token_id,) * 2 else ids
        return Prompt(ids, text, spaced=text[-1:].isspace() and not self._pieces.end_in_space(ids))

    def _chat(self, row: Fields, ids: Ids | None) -> Prompt:
        lm, pieces = self.lm, self._pieces
        chat, options = checked_chat(row["prompt"]), template_options(row, lm.chat_template_kwargs)
        if ids is not None and not (lm.tokenizer.chat_template or options.get("chat_template")):
            return Prompt(ids, chat, spaced=not pieces.end_in_space(ids))
        turn = render(lm.tokenizer, chat, options)
        own = pieces.ids(turn.text)
        if ids is not None and ids[-1:] != own[-1:]:  # They were made in some other way.
            return Prompt(ids, chat, spaced=not pieces.end_in_space(ids))
        ids = own if ids is None else ids
        has_space = turn.opening[-1].isspace() if turn.opening else pieces.space_follows(turn.before)
        stop = next((token for token in pieces.ids(turn.after) if token in lm.stop_ids), None)
        spaced = has_space and not pieces.end_in_space(ids)
        return Prompt(ids, chat, {}, turn.opening, turn.prefilled, spaced, stop=stop, template_kwargs=options)

    def _decoded(self, ids: Ids) -> Prompt:
        """Ids may stop inside a character, which then belongs to the completion."""
        tokenizer, pieces = self.lm.tokenizer, self._pieces
        frame = {tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.pad_token_id}
        body = tuple(dropwhile(frame.__contains__, ids))
        frame = {tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.sep_token_id}
        body = tuple(dropwhile(frame.__contains__, reversed(body)))[::-1]
        ends = range(len(body), max(len(body) - 8, -1), -1)
        whole = next((end for end in ends if not pieces.text(body[:end]).endswith("\ufffd")), len(body))
        return Prompt(ids, pieces.text(body[:whole]), unfinished=body[whole:])

    def _fitted(self, ids: Ids, content: Text) -> Ids:
        tokenizer, network, most = self.lm.tokenizer, self.lm.network, self.lm.max_prompt_length
        if not ids:
            starts = (tokenizer.bos_token_id, getattr(network.config, "bos_token_id", None), tokenizer.eos_token_id)
            ids = tuple(token for token in starts if token is not None)[:1]
            if not ids:
                raise ValueError("This model has no BOS or EOS token to start from, so it needs a non-empty prompt.")
        if most and len(ids) > most:
            kept = int(ids[0] == tokenizer.bos_token_id and most > 1)
            ids = ids[:kept] + ids[len(ids) - most + kept :]
        if self.room is not None and len(ids) > self.room:
            raise ValueError(
                f"Prompt {str(content)[:60]!r} has {len(ids)} tokens, but the model's context has room for "
                f"{max(self.room, 0)} beside the completion. Lower max_completion_length, or set max_prompt_length "
                "to keep each prompt's last tokens."
            )
        if not 0 <= min(ids) <= max(ids) < network.vocabulary:
            raise ValueError(
                f"Prompt {str(content)[:60]!r} has token ids outside the model's {network.vocabulary} embeddings. "
                "Use the model's own tokenizer, and give padded ids an attention_mask."
            )
        return ids


def encoder_of(lm: LanguageModel) -> PromptEncoder:
    return PromptEncoder(lm, lm.room(lm.max_new_tokens))


def _given_ids(row: Fields) -> Ids:
    ids = _plain(row["input_ids"])
    mask = _plain(row["attention_mask"]) if "attention_mask" in row else [1] * len(ids)
    return tuple(token for token, real in zip(ids, mask, strict=True) if real)


def _plain(values: Any) -> list[int]:
    return values.reshape(-1).tolist() if hasattr(values, "reshape") else [int(value) for value in values]
