"""The tokens that grammars allow after each prefix, in every tokenisation of the text that scorers will see."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..scorers.grammar import Grammar, engine, is_stuck
from .model import LanguageModel
from .prompts import Prompt
from .steering import Prefixes
from .texts import Texts

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_SPELLINGS: WeakKeyDictionary[Any, dict[tuple, Spelling]] = WeakKeyDictionary()


class Spelling:
    """The bytes that each token adds to a completion's text.

    Attributes:
        silent: The tokens that add nothing and end nothing: padding, and ids beyond the tokenizer.
        tokenizer: For llguidance. After the model's tokens come the 256 bytes, and then an end of text.
    """

    def __init__(self, lm: LanguageModel) -> None:
        texts, self.size = Texts(lm), lm.network.vocabulary
        self._written = [t for t in range(self.size) if (t < texts.size or t in texts.added) and t not in texts.dropped]
        self.middle = self._table(lm, texts.pieces.continuations(self._written))
        self.silent = {token for token, data in enumerate(self.middle) if not data} - {*lm.stop_ids}
        self._first: list[bytes] | None = None
        tokens = [*self.middle, *(bytes([byte]) for byte in range(256))]
        # 0xFF is in no text, and llguidance marks its special tokens with it.
        tokens = [*(b"" if b"\xff" in data else data for data in tokens), b"\xff<end>"]
        self.tokenizer = engine().LLTokenizer(engine().TokenizerWrapper(_Bytewise(tokens, self.size)))

    @classmethod
    def of(cls, lm: LanguageModel) -> Spelling:
        known, key = _SPELLINGS.setdefault(lm.tokenizer, {}), (lm.network.vocabulary, lm.stop_ids, len(lm.tokenizer))
        if key not in known:
            known[key] = cls(lm)
        return known[key]

    def first(self, lm: LanguageModel) -> list[bytes]:
        """As `middle`, for the token that starts a text."""
        if self._first is None:
            self._first = self._table(lm, Texts(lm).pieces.texts([[token] for token in self._written]))
        return self._first

    def spelled(self, data: bytes) -> list[int]:
        return [self.size + byte for byte in data]

    def _table(self, lm: LanguageModel, texts: list[str]) -> list[bytes]:
        table = [b""] * self.size
        for token, text in zip(self._written, texts, strict=True):
            table[token] = text.encode()
            if "\ufffd" in text:  # Part of a character, which only the token's name can tell.
                name = lm.tokenizer.convert_ids_to_tokens(token)
                if re.fullmatch("<0x[0-9A-F]{2}>", name):
                    table[token] = bytes.fromhex(name[3:5])
                elif {*name} <= _BYTE_OF.keys():
                    table[token] = bytes(map(_BYTE_OF.__getitem__, name))
        return table


class _Bytewise:
    """What llguidance wants of a tokenizer."""

    def __init__(self, tokens: list[bytes], size: int) -> None:
        self.tokens, self.size, self.eos_token_id, self.bos_token_id = tokens, size, len(tokens) - 1, None

    def __call__(self, data: bytes) -> list[int]:
        return [self.size + byte for byte in data]


@dataclass(frozen=True)
class _Start:
    """How a completion begins, where its first token is not spelled as in the middle of a text.

    Attributes:
        skipped: The tokens after which the next is still the first.
    """

    table: list[bytes]
    skipped: set[int]
    mask: np.ndarray


@dataclass(frozen=True)
class _State:
    matchers: list[Any]
    start: _Start | None


class Masks:
    """Follows the prefixes of one batch at a time. A grammar is compiled once."""

    def __init__(self, lm: LanguageModel, grammars: Sequence[Grammar]) -> None:
        if not lm.stop_ids:
            raise ValueError("A Grammar holds only for completions that end, so eos_token_id cannot be empty.")
        self.lm, self.grammars, self.spelling, self.texts = lm, grammars, Spelling.of(lm), Texts(lm)
        self._stops, self._silent = self._packed(lm.stop_ids), self._packed(self.spelling.silent)
        self._real = self._packed(range(self.spelling.size))
        self._roots: dict[tuple, _State] = {}
        self._states: list[_State] = []

    def __call__(self, prefixes: Prefixes) -> Tensor:
        """One bit for each token, lowest first, as `(prefixes, bytes)`."""
        if prefixes.parents is None:
            self._states = [_copy(self._root(prompt)) for prompt in prefixes.prompts]
        else:
            parents = prefixes.parents.tolist()
            heir = {parent: child for child, parent in enumerate(parents)}
            states = [
                self._states[p] if heir[p] == child else _copy(self._states[p]) for child, p in enumerate(parents)
            ]
            self._states = list(map(self._extended, states, prefixes.ids[:, -1].tolist(), strict=True))
        last = prefixes.ids.shape[1] + 1 == self.lm.max_new_tokens
        return torch.from_numpy(np.stack([self._mask(state, last) for state in self._states]))

    def _mask(self, state: _State, last: bool) -> np.ndarray:
        ends = self._stops * all(matcher.is_accepting() for matcher in state.matchers)
        if last:
            return ends
        if state.start:
            return state.start.mask | ends
        allowed = self._real
        for matcher in state.matchers:
            allowed = allowed & np.frombuffer(matcher.compute_bitmask(), np.uint8, len(allowed))
            if is_stuck(matcher):
                return ends
        return allowed | self._silent | ends

    def _extended(self, state: _State, token: int) -> _State:
        if token in (state.start.skipped if state.start else self.spelling.silent):
            return state
        for matcher in state.matchers:
            matcher.consume_tokens(self.spelling.spelled(state.start.table[token]) if state.start else [token])
        return _State(state.matchers, None)

    def _root(self, prompt: Prompt) -> _State:
        spelling, continues = self.spelling, self.texts.continues(prompt)
        key = prompt.opening, prompt.unfinished, prompt.spaced, continues
        if key not in self._roots:
            begun = spelling.spelled(prompt.opening.encode() + b"".join(spelling.middle[t] for t in prompt.unfinished))
            matchers = [grammar.matcher(spelling.tokenizer) for grammar in self.grammars]
            for matcher in matchers:
                if is_stuck(matcher) or matcher.try_consume_tokens(begun) < len(begun):
                    raise ValueError(
                        f"The prompt already begins the completion with {prompt.opening[:60]!r}, which the Grammar "
                        "forbids. Allow that in the grammar, or change the prompt or chat_template_kwargs."
                    )
            table = spelling.middle if continues else spelling.first(self.lm)
            if continues and prompt.spaced and not prompt.unfinished:
                table = [data.removeprefix(b" ") for data in table]
            plain = table == spelling.middle and not self.texts.lead
            self._roots = self._roots if len(self._roots) < 64 else {}
            self._roots[key] = _State(matchers, None if plain else self._start(matchers, table))
        return self._roots[key]

    def _start(self, matchers: list[Any], table: list[bytes]) -> _Start:
        def fits(data: bytes) -> bool:
            return all(matcher.validate_tokens(self.spelling.spelled(data)) == len(data) for matcher in matchers)

        opens = {bytes([byte]) for byte in range(255) if fits(bytes([byte]))} | {b""}
        skipped = self.spelling.silent | {*self.texts.lead}
        allowed = {token for token, data in enumerate(table) if data[:1] in opens and fits(data)}
        return _Start(table, skipped, self._packed((allowed | skipped) - {*self.lm.stop_ids}))

    def _packed(self, tokens: Any) -> np.ndarray:
        bits = np.zeros(self.spelling.size, bool)
        bits[[token for token in tokens if token < len(bits)]] = True
        return np.packbits(bits, bitorder="little")


def _copy(state: _State) -> _State:
    return _State([matcher.deep_copy() for matcher in state.matchers], state.start)
