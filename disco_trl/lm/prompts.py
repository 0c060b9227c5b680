"""Turn dataset rows into prompts: one list of ids shared by the sampler, the policy and the reference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .model import LanguageModel

Ids = tuple[int, ...]

_NOT_COLUMNS = {"prompt", "input_ids", "attention_mask"}
_RESERVED = {"prompts", "completions", "completion_ids", "prompt_ids"}


@dataclass
class Reading:
    """How prompts and completions are read. A target's models share one, since it is part of the target."""

    format_1: bool = False


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt's ids, the text or chat that scorers see, and the rest of its dataset row."""

    ids: Ids
    content: Any = ""
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def asked(self) -> Any:
        """What precedes the completion that scorers see."""
        return self.content

    @cached_property
    def key(self) -> str:
        """Equal for prompts that share one Z. Scorers read the columns, so those count."""
        return blake2b(repr((self.ids, sorted(self.columns.items()))).encode(), digest_size=12).hexdigest()


def as_row(prompt: Any) -> Mapping[str, Any]:
    """A dataset row from a row, a string or a chat."""
    return prompt if isinstance(prompt, Mapping) else {"prompt": prompt}


def as_rows(prompts: Any) -> Any:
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
        start_id: What an empty prompt becomes.
        room: The longest prompt that leaves space for a whole completion, if the model has a limit.
        max_length: If set, longer prompts keep their last tokens.
    """

    tokenizer: Any
    vocabulary: int
    start_id: int | None
    room: int | None
    max_length: int | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, prompts: Iterable[Any]) -> list[Prompt]:
        return [prompt if isinstance(prompt, Prompt) else self._prompt(as_row(prompt)) for prompt in prompts]

    def _prompt(self, row: Mapping[str, Any]) -> Prompt:
        if clashes := _RESERVED & row.keys():
            raise ValueError(f"Scorers receive their own {sorted(clashes)}. Rename that dataset column.")
        columns = {key: value for key, value in row.items() if key not in _NOT_COLUMNS}
        if "input_ids" in row:
            ids = _plain(row["input_ids"])
            if "attention_mask" in row:
                ids = [token for token, real in zip(ids, _plain(row["attention_mask"]), strict=True) if real]
            content = row["prompt"] if "prompt" in row else self.tokenizer.decode(ids, skip_special_tokens=True)
        elif "prompt" in row:
            content, ids = row["prompt"], self._tokenise(row["prompt"])
        else:
            raise ValueError(f"A prompt needs a 'prompt' or 'input_ids' column, but this row has {list(row)}.")
        return Prompt(self._fitted(ids, content), content, columns)

    def _tokenise(self, content: Any) -> list[int]:
        if isinstance(content, str):
            ids = self.tokenizer(content, verbose=False).input_ids
            # Text that was templated by hand already holds the BOS that the tokenizer adds.
            return ids[1:] if ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids
        if not (isinstance(content, list) and content and all(isinstance(turn, Mapping) for turn in content)):
            raise TypeError(f"A prompt is a string or a list of chat messages, not {content!r}.")
        if not self.tokenizer.chat_template:
            raise ValueError("The prompts are chats, but the tokenizer has no chat template. Use a chat model or text.")
        prefilled = content[-1].get("role") == "assistant"
        text = self.tokenizer.apply_chat_template(
            content,
            tokenize=False,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            **self.chat_template_kwargs,
        )
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _fitted(self, ids: list[int], content: Any) -> Ids:
        if not ids:
            if self.start_id is None:
                raise ValueError("This model has no BOS or EOS token to start from, so it needs a non-empty prompt.")
            ids = [self.start_id]
        if self.max_length and len(ids) > self.max_length:
            kept = int(ids[0] == self.tokenizer.bos_token_id and self.max_length > 1)
            ids = ids[:kept] + ids[len(ids) - self.max_length + kept :]
        if self.room is not None and len(ids) > self.room:
            raise ValueError(
                f"Prompt {str(content)[:60]!r} has {len(ids)} tokens, but the model's context has room for "
                f"{max(self.room, 0)} beside the completion. Lower max_completion_length, or set max_prompt_length "
                "to keep each prompt's last tokens."
            )
        if not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise ValueError(
                f"Prompt {str(content)[:60]!r} has token ids outside the model's {self.vocabulary} embeddings. "
                "Use the model's own tokenizer, and give padded ids an attention_mask."
            )
        return tuple(ids)


def encoder_of(lm: "LanguageModel") -> PromptEncoder:
    network, tokenizer = lm.network, lm.tokenizer
    starts = (tokenizer.bos_token_id, getattr(network.config, "bos_token_id", None), tokenizer.eos_token_id)
    start = next((token for token in starts if token is not None), None)
    room = lm.room(lm.max_new_tokens)
    return PromptEncoder(tokenizer, network.vocabulary, start, room, lm.max_prompt_length, lm.chat_template_kwargs)


def _plain(values: Any) -> list[int]:
    return values.reshape(-1).tolist() if hasattr(values, "reshape") else [int(value) for value in values]
