"""Follows a JSON string through the user's text as it is written, and tells the tokens that may come next.

It follows the folded text, so a model that copies a line break as a space goes on to the end of what it meant.
`Passages.nearest` then gives the passage as it stands.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rabbet._core.vocabulary import Vocabulary
from rabbet._schemas.quotes.folding import FoldedText, fold_after
from rabbet._schemas.quotes.suffixes import Match

_QUOTATION_MARK = ord('"')
_EXTRA_SPACES = 2  # that a copy may have in a row, beyond the most that the text has
_HIGH, _LOW, _ASTRAL = range(0xD800, 0xDC00), range(0xDC00, 0xE000), 0x10000
_SORTED: WeakKeyDictionary[Vocabulary, tuple[list[bytes], NDArray[np.int64]]] = WeakKeyDictionary()


class Cursor(NamedTuple):
    """Immutable. `marks` counts the quotation marks to come: 2 before the string, 1 inside it, 0 after it."""

    text: FoldedText
    match: Match
    marks: int
    tail: bytes = b""  # of a character or an escape that is cut
    dropped: int = 0  # characters in a row that folded to nothing

    @classmethod
    def start(cls, text: FoldedText, marks: int = 1) -> "Cursor":
        return cls(text, text.index.everywhere, marks)

    def feed(self, written: bytes) -> "Cursor | None":
        """None if no passage begins so."""
        cursor: Cursor | None = self
        for byte in written:
            cursor = cursor and cursor._take_byte(byte)
        return cursor

    def without_padding(self) -> "Cursor":
        """One that takes no character next that folds to nothing, by which a model could put off its choice."""
        return self._replace(dropped=self.text.longest_gap + _EXTRA_SPACES)

    def mask(self, vocabulary: Vocabulary) -> NDArray[np.bool_]:
        """The tokens that `feed` takes. Walks the vocabulary as a trie, so the length of the text hardly counts."""
        spellings, tokens = _SORTED.get(vocabulary) or _SORTED.setdefault(vocabulary, _sorted_tokens(vocabulary))
        allowed = np.zeros(len(vocabulary.pieces), np.bool_)
        waiting = [(self, 0, len(spellings), 0)]
        while waiting:
            cursor, low, high, depth = waiting.pop()
            end = low if cursor.marks else high
            while end < high and len(spellings[end]) == depth:
                end += 1
            allowed[tokens[low:end]] = True
            for byte, first, last in _branches(spellings, end, high, depth):
                if after := cursor._take_byte(byte):
                    waiting.append((after, first, last, depth + 1))
        return allowed

    def _take_byte(self, byte: int) -> "Cursor | None":
        if byte == _QUOTATION_MARK and self.marks and not self.tail:
            return self._replace(marks=self.marks - 1)
        if self.marks != 1:
            return self
        spelled = _spelled(tail := self.tail + bytes([byte]))
        if isinstance(spelled, str):
            return self._take_character(spelled)
        candidates = self.text.candidates(self.match) if spelled else []
        within = (
            candidates[index]
            for codes in spelled
            for index in range(bisect_left(candidates, codes.start), bisect_left(candidates, codes.stop))
        )
        return self._replace(tail=tail) if any(self._take_character(chr(code)) for code in within) else None

    def _take_character(self, character: str) -> "Cursor | None":
        text, index = self.text, self.text.index
        if not (added := fold_after(index.last(self.match), character)):
            has_room = self.dropped < text.longest_gap + _EXTRA_SPACES
            return Cursor(text, self.match, 1, dropped=self.dropped + 1) if has_room else None
        match = index.extend(self.match, added)
        return match and Cursor(text, match, 1)


def _sorted_tokens(vocabulary: Vocabulary) -> tuple[list[bytes], NDArray[np.int64]]:
    texts = sorted(
        (piece, token) for token, piece in enumerate(vocabulary.pieces) if piece and isinstance(piece, bytes)
    )
    return [piece for piece, _ in texts], np.array([token for _, token in texts], np.int64)


def _branches(spellings: list[bytes], low: int, high: int, depth: int) -> Iterator[tuple[int, int, int]]:
    """Sorted spellings that agree up to `depth`, grouped by their next byte."""
    while low < high:
        stem, byte = spellings[low][:depth], spellings[low][depth]
        end = high if byte == 0xFF else bisect_left(spellings, stem + bytes([byte + 1]), low, high)
        yield byte, low, end
        low = end


@lru_cache(maxsize=1 << 16)
def _spelled(written: bytes) -> str | tuple[range, ...]:
    """The character that these bytes spell in a JSON string, or else the code points that they may yet spell."""
    return _escaped(written) if written.startswith(b"\\") else _encoded(written)


def _encoded(written: bytes) -> str | tuple[range, ...]:
    lead, *rest = written
    if lead < 0x80:
        return chr(lead) if lead >= 0x20 else ()
    size = 8 - (lead ^ 0xFF).bit_length()
    if size not in (2, 3, 4) or any(byte & 0xC0 != 0x80 for byte in rest):
        return ()
    code, missing = lead & 0x7F >> size, 6 * (size - len(written))
    for byte in rest:
        code = code << 6 | byte & 0x3F
    if not missing:
        return written.decode(errors="ignore") or ()
    return (range(max(code << missing, (0x80, 0x800, _ASTRAL)[size - 2]), code + 1 << missing),)


def _escaped(written: bytes) -> str | tuple[range, ...]:
    if re.fullmatch(rb'\\["\\/bfnrt]', written):
        return str(json.loads(b'"%s"' % written))
    first = _code_units(written[:6])
    if len(written) == 6 and first and first.start not in _HIGH:
        return () if first.start in _LOW else chr(first.start)
    high, low = _overlap(first, _HIGH), _overlap(_code_units(written[6:]), _LOW)
    pairs = range(_paired(high[0], low[0]), _paired(high[-1], low[-1]) + 1) if high and low else range(0)
    if len(written) == 12 and pairs:
        return chr(pairs.start)
    return tuple(filter(None, (pairs, first if len(written) < 6 else None)))


def _code_units(escape: bytes) -> range:
    """Those that the beginning of a `\\uXXXX` may become."""
    if not re.fullmatch(rb"(\\(u[0-9a-fA-F]*)?)?", escape):
        return range(0)
    return range(int(escape[2:].ljust(4, b"0"), 16), int(escape[2:].ljust(4, b"f"), 16) + 1)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _paired(high: int, low: int) -> int:
    return _ASTRAL + (high - _HIGH.start << 10) + low - _LOW.start
