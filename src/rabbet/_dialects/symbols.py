"""Turns pieces into one string, in which a special token is a run of characters that no text can hold.

The run spells the token's text in surrogates, which decoding UTF-8 never gives. So a delimiter carries both of the ways
in which a model may write it: with the token, or typed, which is the same text in ordinary tokens.
"""

import codecs
import re
from collections.abc import Iterable

from rabbet._core.vocabulary import Piece, Special, Vocabulary

_OPEN, _CLOSE, _FIRST_BYTE = "\ud800", "\ud801", 0xDC00
TOKEN = re.compile(f"({_OPEN}[^{_CLOSE}]*{_CLOSE})")


class Symbols:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._symbols: dict[int, str] = {}
        self._specials: dict[str, Special] = {}

    def delimiter(self, markup: str) -> str:
        """Markup as `Delimiters` takes and returns it. Declare all of it before the first piece is read."""
        return "".join(self._declare(piece) for piece in self.vocabulary.parse(markup))

    def read(self, pieces: Iterable[Piece]) -> str:
        """Holds back the bytes of an unfinished character."""
        return "".join(self._read(piece) for piece in pieces)

    @property
    def inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)

    def text(self, symbols: str) -> str:
        """Plain text again, for special tokens that turned out not to be delimiters where they stood."""
        return TOKEN.sub(lambda token: _as_text(self._specials[token[0]]), symbols)

    def pieces(self, symbols: str) -> list[Piece]:
        return [self._specials.get(part) or part.encode() for part in TOKEN.split(symbols) if part]

    def _declare(self, piece: Piece) -> str:
        if isinstance(piece, bytes):
            return piece.decode()
        symbol = _OPEN + "".join(chr(_FIRST_BYTE + byte) for byte in piece.text.encode()) + _CLOSE
        self._symbols[piece.id], self._specials[symbol] = symbol, piece
        return symbol

    def _read(self, piece: Piece) -> str:
        if isinstance(piece, bytes):
            return self._decoder.decode(piece)
        return self.flush() + self._symbols.get(piece.id, _as_text(piece))


def typed(symbols: str) -> str:
    """With the text of each special token in its place."""
    return TOKEN.sub(lambda token: bytes(ord(c) - _FIRST_BYTE for c in token[0][1:-1]).decode(), symbols)


def rest_of(delimiter: str, written: int) -> str:
    """What follows that many characters of its typed spelling. A token that has been begun so is finished so."""
    parts = TOKEN.split(delimiter)
    for index, part in enumerate(map(typed, parts)):
        if written < len(part):
            return (part[written:] if written else parts[index]) + "".join(parts[index + 1 :])
        written -= len(part)
    return ""


def _as_text(special: Special) -> str:
    return "" if special.control else special.text
