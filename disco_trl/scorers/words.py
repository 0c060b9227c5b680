"""Scorers that count whole words."""

import unicodedata
from collections.abc import Iterable

import regex

from .base import Scorer

# These scripts put no space between words, and Korean attaches its particles, so a word may start or end anywhere.
_UNSPACED = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LETTER = rf"[\w--{_UNSPACED}]"
_BOUNDARY = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"


class _Words:
    """Finds words and phrases whatever their Unicode form, spacing or apostrophes."""

    def __init__(self, words: list[str], case_sensitive: bool) -> None:
        self.case_sensitive = case_sensitive
        if not words or not all(isinstance(word, str) and word.strip() for word in words):
            raise ValueError(f"A word list must hold at least one word, and only non-blank strings. Got {words!r}.")
        folded = [self._fold(word) for word in words]
        self.pattern = regex.compile(rf"{_BOUNDARY}\L<words>{_BOUNDARY}", regex.V1, words=folded)

    def _fold(self, text: str) -> str:
        text = " ".join(unicodedata.normalize("NFKC", text).replace("’", "'").split())
        # Case folding turns Turkish İ into i with a second, combining dot.
        return text if self.case_sensitive else text.casefold().replace("i\u0307", "i")

    def count(self, text: str) -> int:
        return len(self.pattern.findall(self._fold(text)))


def _listed(words: str | Iterable[str]) -> list[str]:
    return [words] if isinstance(words, str) else sorted(words, key=str) if isinstance(words, set) else list(words)


class Keywords(Scorer):
    """Whether the completion holds any of the words or phrases, as whole words.

    Args:
        words: What to look for.
        case_sensitive: Whether letter case matters.
        count: Return the number of occurrences instead.
    """

    kind = "keywords"

    def __init__(self, words: str | Iterable[str], case_sensitive: bool = False, count: bool = False) -> None:
        self.words, self.case_sensitive, self.count = _listed(words), case_sensitive, count
        self._finder, self.settles = _Words(self.words, case_sensitive), [True] * (not count)

    def score_text(self, text: str) -> float:
        found = self._finder.count(text)
        return found if self.count else found > 0

    def settled(self, text: str, tokens: int) -> bool | None:
        whole_words = text[: max(text.rfind(" "), text.rfind("\n"), 0)]
        return True if self.settles and self._finder.count(whole_words) else None


class Majority(Scorer):
    """Whether `words` occur more often than the words in `over`. A tie, including none of either, is false."""

    kind = "majority"

    def __init__(self, words: str | Iterable[str], over: str | Iterable[str], case_sensitive: bool = False) -> None:
        self.words, self.over, self.case_sensitive = _listed(words), _listed(over), case_sensitive
        self._for, self._against = _Words(self.words, case_sensitive), _Words(self.over, case_sensitive)

    def score_text(self, text: str) -> float:
        return self._for.count(text) > self._against.count(text)
