"""A local language model's likeliest short answers, for a judge."""

from collections.abc import Sequence

import torch
from jinja2 import TemplateError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedModel,
)

from ..devices import any_shape, with_defaults
from ..kinds import Chat, Fields, Record
from .calling import ScorerError, text_of
from .models import ModelScorer
from .templates import rendered

_TOKENS_PER_BATCH = 8192


class Greedy(ModelScorer):
    """Answers chats in batches of similar length. It is loaded and placed as a classifier is."""

    @staticmethod
    def _load(name: str, hub: Fields, options: Fields) -> PreTrainedModel:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
        auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        options = with_defaults({**hub, **options, "trust_remote_code": False}, config, frozen=True)
        model, loading = auto.from_pretrained(name, output_loading_info=True, **options)
        if loading["missing_keys"]:
            raise ValueError(f"{name!r} is not a language model. Use scorers.Classifier for it.")
        return model

    @property
    def control_tokens(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special and token.content.strip()]

    def to_dict(self) -> Record | None:
        if not (isinstance(self.model, str) and isinstance(self.tokenizer, str | None)):
            return None
        names = ("model", "tokenizer", "revision", "dtype", "quantization_config")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def longest(self, texts: Sequence[str]) -> int:
        """In tokens."""
        return max(map(len, self._tokenizer(list(texts), add_special_tokens=False).input_ids))

    def answers(self, chats: list[Chat], max_tokens: int) -> list[str]:
        network, rows = self._network.eval(), list(map(self._ids, chats))
        found: dict[int, str] = {}
        if not self._placed:
            self._place()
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
        """A model with no place for a system message reads the rules in front of the text.

        We start its turn for it, unless it must think first. SmolLM2-135M-Instruct then gave no label for 1 of 32
        texts, and without that for 21.
        """
        tokenizer, whole = self._tokenizer, "\n\n".join(text_of([turn]) for turn in chat)
        if not tokenizer.chat_template:
            return tokenizer(f"{whole}\n\nAnswer:", verbose=False).input_ids
        options = {"add_generation_prompt": True, "enable_thinking": False}
        try:
            text = rendered(tokenizer, chat, options)
        except TemplateError:
            text = ""
        if chat[0]["content"] not in text:
            text = rendered(tokenizer, [{"role": "user", "content": whole}], options)
        text += "" if text.rstrip().endswith("<think>") else "Answer:"
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    @any_shape()
    def _generate(self, rows: list[list[int]], max_tokens: int) -> list[str]:
        network, tokenizer, width = self._network, self._tokenizer, len(rows[0])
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
