"""A local language model's likeliest short answers, for a judge."""

from collections.abc import Sequence
from pathlib import Path

import torch
from jinja2 import TemplateError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..devices import is_movable, process_device, with_defaults
from ..kinds import Chat, Record
from .calling import ScorerError, text_of
from .models import _named as named
from .templates import rendered

_TOKENS_PER_BATCH = 8192


class Greedy:
    """Answers chats in batches of similar length. The arguments are `Judge`'s."""

    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        tokenizer: str | PreTrainedTokenizerBase | None,
        revision: str | None,
        dtype: str | None,
        token: str | None,
    ) -> None:
        model, tokenizer, hub = named(model), named(tokenizer), {"revision": revision, "token": token}
        dtype = dtype and str(dtype).removeprefix("torch.")
        self._source = {"model": model, "tokenizer": tokenizer, "revision": revision, "dtype": dtype}
        if isinstance(model, str):
            config = AutoConfig.from_pretrained(model, trust_remote_code=False, **hub)
            auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
            options = with_defaults({"dtype": dtype, "trust_remote_code": False, **hub}, config, frozen=True)
            model, loading = auto.from_pretrained(model, output_loading_info=True, **options)
            if loading["missing_keys"]:
                raise ValueError(f"{self._source['model']!r} is not a language model. Use scorers.Classifier for it.")
        self.network: PreTrainedModel = model
        if tokenizer is None and not self.network.config._name_or_path:
            raise ValueError("The judge's model has no name to load a tokenizer from. Pass its tokenizer too.")
        if tokenizer is None or isinstance(tokenizer, str):
            name, hub = (tokenizer, {"token": token}) if tokenizer else (self.network.config._name_or_path, hub)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
        self.tokenizer: PreTrainedTokenizerBase = tokenizer

    @property
    def control_tokens(self) -> list[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special and token.content.strip()]

    def to_dict(self) -> Record | None:
        plain = {name: value for name, value in self._source.items() if value is not None}
        return plain if all(isinstance(value, str) for value in plain.values()) else None

    def longest(self, texts: Sequence[str]) -> int:
        """In tokens."""
        return max(map(len, self.tokenizer(list(texts), add_special_tokens=False).input_ids))

    def answers(self, chats: list[Chat], max_tokens: int) -> list[str]:
        network, rows, found = self.network.eval(), list(map(self._ids, chats)), {}
        if is_movable(network) and network.device.type == "cpu":  # Not before a trainer has chosen the device.
            network.to(process_device())
        order = sorted(range(len(rows)), key=lambda row: -len(rows[row]))
        context = getattr(network.config.get_text_config(), "max_position_embeddings", None)
        if order and context and len(rows[order[0]]) + max_tokens > context:
            raise ScorerError(f"The judge reads {context} tokens, and this text takes {len(rows[order[0]])}")
        while order:
            size = max(_TOKENS_PER_BATCH // (len(rows[order[0]]) + max_tokens), 1)
            batch, order = order[:size], order[size:]
            found.update(zip(batch, self._generate([rows[row] for row in batch], max_tokens), strict=True))
        return [found[row] for row in range(len(rows))]

    def _ids(self, chat: Chat) -> list[int]:
        """A model with no place for a system message reads the rules in front of the text."""
        tokenizer, whole = self.tokenizer, "\n\n".join(text_of([turn]) for turn in chat)
        if not tokenizer.chat_template:
            return tokenizer(f"{whole}\n\nAnswer:", verbose=False).input_ids
        options = {"add_generation_prompt": True, "enable_thinking": False}
        try:
            text = rendered(tokenizer, chat, options)
        except TemplateError:
            text = ""
        if chat[0]["content"] not in text:
            text = rendered(tokenizer, [{"role": "user", "content": whole}], options)
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _generate(self, rows: list[list[int]], max_tokens: int) -> list[str]:
        network, tokenizer, width = self.network, self.tokenizer, len(rows[0])
        pad = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
        ids, mask = torch.full((len(rows), width), pad), torch.zeros(len(rows), width, dtype=torch.long)
        for index, row in enumerate(rows):
            place = slice(len(row)) if network.config.is_encoder_decoder else slice(width - len(row), width)
            ids[index, place], mask[index, place] = torch.tensor(row), 1
        # A penalty would count against the labels, which the rules have just named.
        plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        inputs = {"input_ids": ids.to(network.device), "attention_mask": mask.to(network.device)}
        output = network.generate(**inputs, **plain, max_new_tokens=max_tokens, pad_token_id=pad)
        start = 0 if network.config.is_encoder_decoder else width
        return tokenizer.batch_decode(output[:, start:], skip_special_tokens=True)
