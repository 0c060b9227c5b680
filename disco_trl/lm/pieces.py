"""A tokenizer's pieces as the middle of a text.

SentencePiece and WordPiece keep a word's space in its first token, add that space when they encode a text's start, and
drop it when they decode one. So the middle of a text is encoded and decoded after a token that is then taken off.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

# Characters that a tokenizer seldom merges with what follows. Each kind of tokenizer leaves some of them alone.
_SEPARATORS = "\nq1§."


class Pieces:
    """Encodes and decodes without adding, dropping or tidying anything."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        # Unless a subclass changes them, these only check each id, which takes as long as decoding it.
        kept = (getattr(type(tokenizer), n, 0) is getattr(PreTrainedTokenizerFast, n, 1) for n in ("decode", "_decode"))
        self._backend = tokenizer.backend_tokenizer if all(kept) else None

    def ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def text(self, ids: Sequence[int]) -> str:
        if self._backend is not None:
            return self._backend.decode(ids, skip_special_tokens=False)
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def texts(self, rows: list[list[int]]) -> list[str]:
        """`text` of many rows, which a fast tokenizer decodes in one call."""
        if self._backend is not None:
            return self._backend.decode_batch(rows, skip_special_tokens=False)
        return list(map(self.text, rows))

    @cached_property
    def _anchor(self) -> tuple[tuple[int, ...], str]:
        """Not the prompt's own end: byte fallback blanks a whole run of bytes if a later one is invalid."""
        ids = self.ids("a")
        return ids, self.text(ids)

    def continuation(self, ids: Sequence[int]) -> str:
        """What these ids add to a text."""
        anchor, start = self._anchor
        return self.text([*anchor, *ids])[len(start) :]

    def continuations(self, tokens: Sequence[int]) -> list[str]:
        """What each of these tokens alone adds to a text."""
        anchor, start = self._anchor
        return [text[len(start) :] for text in self.texts([[*anchor, token] for token in tokens])]

    def continuation_ids(self, text: str) -> tuple[int, ...]:
        """The ids that add this to a text. Where none have its first space, or lack it, the tokenizer's own."""
        plain = self.ids(text)
        words = self.continuation(plain).lstrip(" ")
        wanted = " " * (len(text) - len(text.lstrip(" "))) + words
        return next((ids for ids in self._spellings(text, plain) if self.continuation(ids) == wanted), plain)

    def _spellings(self, text: str, plain: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        yield plain
        if text.startswith(" "):
            yield self.ids(text[1:])
        for separator in _SEPARATORS:
            start, ids = self.ids(separator), self.ids(separator + text)
            if ids[: len(start)] == start:
                yield ids[len(start) :]

    def end_in_space(self, ids: Sequence[int]) -> bool:
        return self.continuation(ids[-1:])[-1:].isspace()

    def space_follows(self, text: str) -> bool:
        """Whether a word put right after this text is read with a space before it."""
        return self.text(self.ids(text[-64:] + "a")).endswith(" " + self._anchor[1].strip())
