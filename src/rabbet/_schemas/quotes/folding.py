"""Text without what a model changes as it copies: spacing, typography, accents and letter case."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from rabbet._schemas.quotes.suffixes import Match, SuffixArray, by_character, code_points

_QUOTATION_MARKS = "\"'`\xab\xb4\xbb\u2018\u2019\u201a\u201b\u201c\u201d\u201e\u201f\u2032\u2033\u2039\u203a"
_TYPOGRAPHY = _QUOTATION_MARKS + "\xa0\u2010\u2011\u2013\u2014\u2026\u202f\u2212"
_ACCENTS = re.compile("[\u0300-\u036f\ufe00-\ufe0f]")  # and variation selectors
_BOUNDARY = "\n"  # between two texts: nothing folds to it


@lru_cache(maxsize=1 << 16)
def fold(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if character in _QUOTATION_MARKS:
        return "'"
    if category == "Pd" or character == "\u2212":
        return "-"
    if category == "Cf":
        return ""
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", character).casefold()))


@lru_cache(maxsize=1 << 16)
def absorbs_space(character: str) -> bool:
    """Whether a space after this folded character is dropped. In Chinese a line break stands for no space."""
    return character in ("", " ", _BOUNDARY) or is_wide(character)


def is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) == "W"


def fold_after(last: str, text: str) -> str:
    """What the text adds to a folded one that ends in the character `last`."""
    added = []
    for character in "".join(map(fold, text)):
        if character != " " or not absorbs_space(last):
            added.append(last := character)
    return "".join(added)


class FoldedText:
    """Texts that were joined, folded and indexed. `boundaries` are the offsets of the characters that join them."""

    def __init__(self, text: str, boundaries: Sequence[int]) -> None:
        self._text = text
        mapped = text.translate({ord(character): fold(character) for character in set(text)})
        origins = np.repeat(np.arange(len(text)), by_character(text, lambda character: len(fold(character))))
        codes, is_boundary = code_points(mapped), np.isin(origins, boundaries)
        codes[is_boundary] = ord(_BOUNDARY)
        kept = (codes != ord(" ")) | (np.append(1, by_character(mapped, absorbs_space))[:-1] == 0)
        self.index = SuffixArray(codes[kept].astype("<u4").tobytes().decode("utf-32-le", "surrogatepass"))
        self._origins = np.append(origins[kept], len(text))
        self.longest_gap = int(np.diff(self._origins, prepend=0).max())  # of characters that fold to nothing
        self._candidates: dict[Match, list[int]] = {}

    def find_all(self, string: str) -> list[tuple[int, int]]:
        """Where in the unfolded text the string stands, but for what folding takes away."""
        if not (folded := fold_after("", string)):
            return []
        starts = self.index.find_all(folded)
        ends = np.maximum(self._origins[starts + len(folded)], self._origins[starts + len(folded) - 1] + 1)
        return list(zip(self._origins[starts].tolist(), ends.tolist(), strict=True))

    def candidates(self, match: Match) -> list[int]:
        """The code points, in order, of the characters that could come next, and of a few more."""
        if match not in self._candidates:
            firsts = {"", " ", *self.index.following(match)}
            self._candidates[match] = sorted(ord(each) for first in firsts for each in self._alphabet.get(first, ()))
        return self._candidates[match]

    @cached_property
    def _alphabet(self) -> dict[str, list[str]]:
        """The characters that a copy may hold, by the first character that each folds to."""
        own = "".join({*self._text, *unicodedata.normalize("NFC", self._text), *self.index.text})
        own += unicodedata.normalize("NFD", own)
        found: dict[str, list[str]] = {}
        for character in {*own, *own.lower(), *own.upper(), *_TYPOGRAPHY, *map(chr, range(128))}:
            if unicodedata.category(character) != "Cs":  # JSON text cannot hold half of a surrogate pair
                found.setdefault(fold(character)[:1], []).append(character)
        return found
