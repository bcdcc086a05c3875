"""Predicted outputs: follows a reply through the text that the caller expects, and realigns after it departs."""

import re
from typing import NamedTuple

from rabbet._engine.speculative.acceptance import AcceptanceRates
from rabbet._engine.speculative.search import TextSearch

_PRIORS = {0: 0.2, 4: 0.4, 8: 0.7, 16: 0.9, 32: 0.97}  # acceptance rates to start from, by the bytes that have matched
_TAILS = (32, 24, 16, 12, 8, 6, 4, 3, 2)  # bytes of the reply's end to search for
_SURE = 16  # bytes, after which a match is no accident
_SPACE = re.compile(rb"\s*")


class Alignment(NamedTuple):
    at: int | None = 0  # where the prediction goes on, if the reply is following it
    matched: int = _SURE  # bytes
    left: int = 0  # where the reply last followed it surely
    tail: bytes = b""  # the reply's end


class Prediction:
    def __init__(self, search: TextSearch) -> None:
        self._search = search
        self._rates = AcceptanceRates()  # its own, since a good prediction says nothing of the next request's

    def candidate(self, alignment: Alignment) -> tuple[float, int] | None:
        """The chance of the next predicted token, and that token."""
        if alignment.at is None or (token := self._search.token_at(alignment.at)) is None:
            return None
        strength = _strength(alignment)
        return self._rates.chance(_PRIORS[strength], [strength]), token

    def record(self, alignment: Alignment, token: int) -> None:
        if candidate := self.candidate(alignment):
            self._rates.record([_strength(alignment)], candidate[1] == token)

    def after(self, alignment: Alignment, piece: bytes) -> Alignment:
        tail, left = (alignment.tail + piece)[-_TAILS[0] :], alignment.left
        if alignment.at is not None and (at := self._past(piece, alignment.at)) is not None:
            matched = alignment.matched + len(piece)
            return Alignment(at, matched, at if matched >= _SURE else left, tail)
        for size in _TAILS:
            if size <= len(tail) and (found := self._search.nearest(tail[-size:], left)) is not None:
                return Alignment(found + size, size, left, tail)
        return Alignment(None, 0, left, tail)

    def _past(self, piece: bytes, at: int) -> int | None:
        """Whitespace may differ, as it does when JSON is laid out in another way."""
        text = self._search.text
        if text.startswith(piece, at):
            return at + len(piece)
        for word in piece.split():
            at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
            if not text.startswith(word, at):
                return None
            at += len(word)
        return at


def _strength(alignment: Alignment) -> int:
    return max(size for size in _PRIORS if size <= alignment.matched)
