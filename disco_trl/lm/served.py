"""A served model as a distribution over completions, which can be drawn from but not scored."""

import math
from collections.abc import Sequence
from hashlib import sha256
from typing import NoReturn

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..kinds import Fields, Text
from ..served import NO_WEIGHTS, Query, Served
from .chats import checked_chat, refuse_media, template_options
from .decoding import Decoded
from .model import LanguageModel, padded
from .prompts import Ids, Prompt, PromptEncoder, Reading
from .world import World

_STOP = -1


class ServedModel(LanguageModel):
    """Samples are carried as ids, and a server gives none. So each text is given a number, which stands for each of
    its tokens but a final stop. The numbers are negative, so that no tokenizer mistakes them for its own.

    Every log-probability is 0, which is right only in the ratio of this model to itself.
    """

    served = True

    def __init__(
        self,
        server: Served,
        max_new_tokens: int,
        temperature: float,
        stop_ids: int | Sequence[int] | None,
        max_prompt_length: int | None,
        chat_template_kwargs: Fields | None,
    ) -> None:
        if not (0 < temperature < math.inf and isinstance(max_new_tokens, int) and max_new_tokens >= 1):
            raise ValueError(f"temperature={temperature} and max_completion_length={max_new_tokens} must be positive.")
        if stop_ids not in (None, [_STOP]) or max_prompt_length:
            raise ValueError(
                "eos_token_id and max_prompt_length need a tokenizer, which a Served model lacks. To end completions "
                "at some text, give it extra_body={'stop': [...]}."
            )
        self.server, self.max_new_tokens, self.temperature = server, max_new_tokens, temperature
        self.max_prompt_length, self.chat_template_kwargs = None, dict(chat_template_kwargs or {})
        self.stop_ids, self.reading, self.world = (_STOP,), Reading(), World()
        # Only the name says which model this is.
        fingerprint = [float(byte) for byte in sha256(server.model.encode()).digest()[:16]]
        self.identity = {"name": server.model, "served": True, "fingerprint": fingerprint, "float32": True}
        self.identity |= dict.fromkeys(("revision", "quantization", "weights"))
        self._numbers: dict[str, int] = {}
        self._texts: list[str] = []
        self._prompts: dict[Ids, tuple[Text, Fields]] = {}

    def __getattr__(self, name: str) -> NoReturn:
        """Reached for what only a local model has, such as `network` and `tokenizer`."""
        raise (AttributeError(name) if name.startswith("__") else ValueError(NO_WEIGHTS))

    @property
    def encode(self) -> PromptEncoder:
        return _Encoder(self, None)

    def prompt(self, row: Fields) -> Prompt:
        refuse_media(row, "A dataset row")
        content = row.get("prompt")
        if not content:
            raise ValueError("A Served model needs each prompt as text or a chat, and cannot start from nothing.")
        options = {} if isinstance(content, str) else template_options(row, self.chat_template_kwargs)
        content = content if isinstance(content, str) else checked_chat(content)
        if "tools" in options or (not isinstance(content, str) and content[-1]["role"] == "assistant"):
            raise ValueError("A Served model's chat can have no tools, and cannot end with the start of its own turn.")
        ids = (self._number(repr((content, options))),)
        self._prompts[ids] = content, options
        return Prompt(ids, content, template_kwargs=options)

    def sample(self, prompts: list[Ids], uniforms: Tensor, slopes: bool = False) -> Decoded:
        seeds, rows = (uniforms[:, 0, 0] * 2**31).long().tolist(), []
        queries = [
            Query(content, self.max_new_tokens, self.temperature, seed, options)
            for (content, options), seed in zip(map(self._prompts.__getitem__, prompts), seeds, strict=True)
        ]
        for reply in tqdm(self.server.replies(queries), "Requests", len(queries), leave=False, delay=5):
            body = max(reply.tokens - reply.finished, bool(reply.text) or not reply.finished)
            rows.append([self._number(reply.text)] * body + [_STOP] * reply.finished)
        ids, lengths = padded(rows, max(self.max_new_tokens, *map(len, rows)))
        return Decoded(ids, lengths, torch.zeros(ids.shape), None)

    def text(self, prompt: Prompt, ids: Sequence[int]) -> str:
        return "" if ids[0] == _STOP else self._texts[-2 - ids[0]]

    def _number(self, text: str) -> int:
        if text not in self._numbers:
            self._numbers[text] = -2 - len(self._texts)
            self._texts.append(text)
        return self._numbers[text]


class _Encoder(PromptEncoder):
    lm: ServedModel

    def _read(self, row: Fields) -> Prompt:
        return self.lm.prompt(row)
