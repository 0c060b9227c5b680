"""Read a script's generation keywords, and sample as they ask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ..kinds import Fields, Record
from ..lm.kinds import Model
from ..lm.model import LanguageModel, unpadded
from ..lm.prompts import Ids
from .decodings import Decodings
from .models import unwrapped

# Each setting that changes the distribution, and the test for a value that does not.
_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    "do_sample": bool,
    "top_k": lambda value: value <= 0,
    "top_p": lambda value: value >= 1,
    "typical_p": lambda value: value >= 1,
    "min_length": lambda value: value <= 1,
    "min_new_tokens": lambda value: value <= 0,
    "repetition_penalty": lambda value: value == 1,
    "no_repeat_ngram_size": lambda value: value <= 0,
    "num_beams": lambda value: value == 1,
    "num_return_sequences": lambda value: value == 1,
}
_HARMLESS = ("pad_token_id", "bos_token_id", "use_cache", "pad_to_multiple_of", "remove_padding", "synced_gpus")


class LengthSampler:
    """Draws a length from `min_value` up to, but not including, `max_value`."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))

    def __call__(self) -> int:
        return int(np.random.choice(self.values))


@dataclass(frozen=True)
class Settings:
    """`biased` holds the keywords under which a response is not a plain sample of the policy."""

    temperature: float
    stop_ids: Ids
    new_tokens: int | None
    total_tokens: int | None
    biased: Record
    defaulted: list[str]

    @classmethod
    def read(cls, keywords: Fields, lm: LanguageModel) -> Settings:
        config = keywords.get("generation_config")
        given = {**(config.to_diff_dict() if config else {}), **keywords}
        ignored = (*_HARMLESS, "generation_config", "transformers_version", "_from_model_config")
        given = {name: value for name, value in given.items() if value is not None and name not in ignored}
        ends = np.atleast_1d(given.pop("eos_token_id", lm.stop_ids)).tolist()
        new, most, temperature = (given.pop(name, None) for name in ("max_new_tokens", "max_length", "temperature"))
        if temperature is not None and not temperature > 0:
            raise ValueError(f"temperature={temperature} must be positive.")
        if given.get("num_return_sequences", 1) != 1:
            raise ValueError("num_return_sequences must be 1. To get several responses, repeat the query.")
        return cls(
            float(temperature or 1),
            tuple(int(end) for end in ends if 0 <= end < lm.network.vocabulary),
            None if new is None else int(new),
            None if most is None else int(most),
            {name: value for name, value in given.items() if name not in _NEUTRAL or not _NEUTRAL[name](value)},
            [name for name in ("do_sample", "top_k", "top_p") if name not in given],
        )

    def length(self, context: int) -> int:
        """New tokens after a context of this length. Without any limit, transformers' 20."""
        length = self.new_tokens if self.new_tokens is not None else (self.total_tokens or context + 20) - context
        if length < 1:
            raise ValueError(f"The length limit leaves {length} new tokens after a query of {context}.")
        return length


def respond(
    lm: LanguageModel,
    queries: list[Ids],
    lengths: list[int],
    settings: Settings,
    rank: int,
    kept: Decodings | None = None,
) -> list[Ids]:
    """One response per query, ending at its stop token or its length. `kept` gets what our own decoder found."""
    lm = lm.variant(temperature=settings.temperature, stop_ids=settings.stop_ids, max_new_tokens=max(lengths))
    lm.encode({"input_ids": query, "prompt": ""} for query in queries)  # Refuses what the context cannot hold.
    if settings.biased:
        return [ids[:length] for ids, length in zip(_with_transformers(lm, queries, settings), lengths, strict=True)]
    drawn = lm.sample(queries, lm.uniforms(len(queries), int(torch.randint(2**31, ())), rank), kept is not None)
    responses = unpadded(drawn.ids, drawn.lengths.minimum(torch.tensor(lengths)))
    if kept is not None:
        kept.add(queries, responses, drawn)
    return responses


def _with_transformers(lm: LanguageModel, queries: list[Ids], settings: Settings) -> list[Ids]:
    """Truncated, penalised and beam searches are not distributions that we weigh, so transformers runs them."""
    network = lm.network
    keywords = {"do_sample": True, "top_k": 0, "temperature": settings.temperature, **settings.biased}
    keywords["top_k"] = int(keywords["top_k"])
    if not keywords["do_sample"]:
        keywords = {name: value for name, value in keywords.items() if name not in ("top_k", "top_p", "temperature")}
    start = network.decoder_start if network.is_encoder_decoder else None
    blank = GenerationConfig(pad_token_id=0, eos_token_id=list(lm.stop_ids) or None, decoder_start_token_id=start)
    original, network.base.generation_config = network.base.generation_config, blank
    ids, mask = network.padded(queries, left=start is None)
    try:
        with lm.running():
            output = network.base.generate(
                input_ids=ids, attention_mask=mask, max_new_tokens=lm.max_new_tokens, use_cache=True, **keywords
            )
    finally:
        network.base.generation_config = original
    return [cut_at(tuple(row), lm.stop_ids) for row in output[:, ids.shape[1] if start is None else 1 :].tolist()]


def cut_at(ids: Ids, stops: Ids) -> Ids:
    return ids[: next((index + 1 for index, token in enumerate(ids) if token in stops), len(ids))]


def respond_to_batch(model: Model, queries: Tensor, txt_len: int = 20, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Exactly `txt_len` new tokens for each row of `queries`."""
    lm = LanguageModel(unwrapped(model), _NoTokenizer(), txt_len, stop_ids=())
    settings = Settings.read({"top_k": top_k, "top_p": top_p}, lm)
    rows = [tuple(row) for row in torch.as_tensor(queries).tolist()]
    return torch.tensor(respond(lm, rows, [txt_len] * len(rows), settings, 0), device=lm.network.device)


class _NoTokenizer(tuple):
    bos_token_id = eos_token_id = None
