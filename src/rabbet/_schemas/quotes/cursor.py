"""Matches a JSON string against the user's text while it is written, and masks the tokens that would not match.

The text is folded, so a model that copies a line break as a space can still finish its quote.
`Passages.nearest` then gives the passage as it stands.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rabbet._constraints.guard import Guard
from rabbet._constraints.matcher import Mask, Matchers
from rabbet._core.vocabulary import Vocabulary
from rabbet._json.strings import decode_character
from rabbet._schemas.quotes.folding import FoldedText, fold_after
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.quotes.suffixes import Match

if TYPE_CHECKING:
    from rabbet._schemas.guards.tracker import Tracker

_QUOTATION_MARK = ord('"')
_EXTRA_SPACES = 2  # that a copy may have in a row, beyond the most that the text has
_SORTED: WeakKeyDictionary[Vocabulary, tuple[list[bytes], NDArray[np.int64]]] = WeakKeyDictionary()
_DELIMITERS: WeakKeyDictionary[Vocabulary, Mask] = WeakKeyDictionary()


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
            cursor = cursor and cursor.feed_byte(byte)
        return cursor

    def without_padding(self) -> "Cursor":
        """Refuses a next character that folds to nothing, with which a model could postpone its choice."""
        return self._replace(dropped=self.text.longest_gap + _EXTRA_SPACES)

    def mask(self, vocabulary: Vocabulary) -> Mask:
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
                if after := cursor.feed_byte(byte):
                    waiting.append((after, first, last, depth + 1))
        return allowed

    def feed_byte(self, byte: int) -> "Cursor | None":
        if byte == _QUOTATION_MARK and self.marks and not self.tail:
            return self._replace(marks=self.marks - 1)
        if self.marks != 1:
            return self
        decoded = decode_character(tail := self.tail + bytes([byte]))
        if isinstance(decoded, str):
            return self._take_character(decoded)
        candidates = self.text.candidates(self.match) if decoded else []
        within = (
            candidates[index]
            for codes in decoded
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


@dataclass(frozen=True)
class QuoteRestriction:
    """A `Restriction` to the tokens that continue a passage, or end it."""

    passages: Passages
    lexemes: int  # before the string

    def mask(self, matchers: Matchers, guard: Guard, *, first: bool, verbatim: bool) -> Mask | None:
        at = cast("Tracker", guard)
        if at.lexemes > self.lexemes or (at.in_string and at.lexemes < self.lexemes):
            return None
        if not verbatim and not (first and at.in_string):  # the guard may lag behind the tokens
            return None
        marks = 3 if at.lexeme == "key" else 2
        cursor = at.cursor and at.cursor.feed(at.tail) if at.in_string else Cursor.start(self.passages.folded, marks)
        if not cursor:
            return None
        allowed = cursor.without_padding().mask(matchers.vocabulary)
        return allowed if verbatim else allowed | _delimiters(matchers.vocabulary)


def _delimiters(vocabulary: Vocabulary) -> Mask:
    """The tokens that may end a string in some notation."""
    if vocabulary not in _DELIMITERS:
        ends = [not isinstance(piece, bytes) or piece[:1] in b"\n\"'<[" for piece in vocabulary.pieces]
        _DELIMITERS[vocabulary] = np.array(ends)
    return _DELIMITERS[vocabulary]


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
