"""Prompt lookup: finds the text that a reply is copying. By bytes, since a copy is often split into other tokens."""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from rabbet._engine.token_buffer import NOT_TEXT, TokenBuffer

_MAX_NGRAM = 4  # tokens that are searched for; a longer match says little more
_ANCHOR = 12  # bytes
_SEARCHED = 1 << 15  # bytes, so that a step costs the same however long the history is
_TRIES = 16  # occurrences inside words that are passed over
_TOKENIZED = 24  # bytes, to find their first token
_WORD = re.compile(rb"[a-z0-9\x80-\xfe]+")


class Anchor(NamedTuple):
    """Where in its prompt a value was found."""

    before: bytes  # the text that led up to it
    ahead: bool  # of where the value before it was found
    capitalised: bool  # the value has a capital where the prompt has none


class TextSearch:
    """Places are byte offsets into the tokens' text."""

    def __init__(
        self, tokens: TokenBuffer, encode: Callable[[bytes], list[int]], prompt_end: int, own_start: int = 0
    ) -> None:
        self.text = tokens.text
        self.prompt_end = prompt_end
        self.own_start = own_start  # what the cache lacked is the request's own text, where its values are likeliest
        self.first_token = lru_cache(4)(partial(_first_token, encode))
        self._tokens = tokens

    def token_at(self, place: int, *, capitalised: bool = False) -> int | None:
        """None where there is no text."""
        offsets = self._tokens.offsets
        index = bisect_right(offsets, place) - 1
        if place >= len(self.text) or self.text[offsets[index]] == NOT_TEXT[0]:
            return None
        if offsets[index] == place and not capitalised:
            return self._tokens.ids[index]
        following = bytes(self.text[place : place + _TOKENIZED])
        if following[0] & 0xC0 == 0x80:  # inside a character
            return None
        return self.first_token(following[:2].title() + following[2:] if capitalised else following)

    def find_suffix(self, tokens: int, size: int, cursor: int) -> tuple[int, int] | None:
        """The end of an earlier match for the last n-gram, and its n. It lies in the last `tokens`, of `size` bytes."""
        offsets = self._tokens.offsets
        for length in range(min(tokens, _MAX_NGRAM), 0, -1):
            tail = self.text[max(offsets[-1 - length], len(self.text) - size) :]
            if (found := self._nearest_word(tail, cursor, len(self.text) - size if length == tokens else 0)) >= 0:
                return found + len(tail), length
        return None

    def anchor_of(self, value: bytes, cursor: int) -> tuple[Anchor, int] | None:
        """For a value that stands in the prompt, with the place where it ends there."""
        for spelling in dict.fromkeys([value, value.lower()]):
            if (found := self._nearest_word(spelling, cursor, self.prompt_end, whole=True)) >= 0:
                before = bytes(self.text[max(0, found - _ANCHOR) : found])
                return Anchor(before, found >= cursor, spelling != value), found + len(value)
        return None

    def locate(self, anchor: Anchor, cursor: int) -> tuple[int, int] | None:
        """The place in this prompt that is most like the anchor's, and how many bytes before it are alike."""
        for size in (_ANCHOR, 6, 4, 2):
            before = anchor.before[-size:]
            if anchor.ahead:
                found = self.text.find(before, max(0, cursor - size), min(self.prompt_end, cursor + _SEARCHED))
            else:
                found = self.text.rfind(before, max(0, cursor - _SEARCHED), cursor)
            if found >= 0:
                return found + len(before), size
        return None

    def mentions(self, value: bytes) -> bool:
        """Whether the request's own text has those words, in any letter case."""
        return _words(value) in self._own_words

    @cached_property
    def _own_words(self) -> bytes:
        return _words(self.text[max(self.own_start, self.prompt_end - _SEARCHED) : self.prompt_end])

    def nearest(self, wanted: bytes, cursor: int) -> int | None:
        """The first occurrence from the cursor on, or else the last before it."""
        if (found := self.text.find(wanted, cursor, cursor + _SEARCHED)) < 0:
            found = self.text.rfind(wanted, max(0, cursor - _SEARCHED), cursor + len(wanted))
        return None if found < 0 else found

    def _nearest_word(self, wanted: bytes | bytearray, cursor: int, words_end: int, *, whole: bool = False) -> int:
        """The first occurrence from the cursor on, or else the last before it.

        With a `words_end`, only the start of a word will do, or a `whole` one, and only before there.
        """
        text, end = self.text, words_end or len(self.text) - 1
        cursor = min(cursor, end)

        def fits(found: int) -> bool:
            edges = (found, found + len(wanted)) if whole else (found,)
            return not words_end or not any(text[edge - 1 : edge + 1].isalnum() for edge in edges)

        found = text.find(wanted, cursor, min(end, cursor + _SEARCHED))
        for _ in range(_TRIES):
            if found < 0 or fits(found):
                break
            found = text.find(wanted, found + 1, min(end, cursor + _SEARCHED))
        if found >= 0:
            return found
        for _ in range(_TRIES):
            found = text.rfind(wanted, max(0, end - _SEARCHED), end)
            if found < 0 or fits(found):
                break
            end = found + len(wanted) - 1
        return found


def _words(text: bytes | bytearray) -> bytes:
    """With a space on both sides of each, so that only whole ones match."""
    return b" ".join([b"", *_WORD.findall(text.lower()), b""])


def _first_token(encode: Callable[[bytes], list[int]], text: bytes) -> int | None:
    text = text.partition(NOT_TEXT)[0].decode(errors="ignore").encode()
    return next(iter(encode(text)), None) if text else None
