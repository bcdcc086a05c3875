"""Turns pieces into one string, in which a special token is a character that no text can hold."""

import codecs
import re
from collections.abc import Iterable

from rabbet._prompt import Piece, Special
from rabbet._vocabulary import Vocabulary

_FIRST_SURROGATE = 0xD800  # decoding UTF-8 never gives a surrogate
_SYMBOL = re.compile("([\ud800-\udfff])")


class Symbols:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._symbols: dict[int, str] = {}
        self._spellings: dict[int, str] = {}
        self._specials: dict[str, Special] = {}

    def delimiter(self, markup: str) -> str:
        """Markup as it will appear in the stream. Declare all of it before the first piece is read."""
        return "".join(self._declare(piece) for piece in self._vocabulary.parse(markup))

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
        return symbols.translate(self._spellings) if self._spellings else symbols

    def pieces(self, symbols: str) -> list[Piece]:
        return [self._specials.get(part) or part.encode() for part in _SYMBOL.split(symbols) if part]

    def _declare(self, piece: Piece) -> str:
        if isinstance(piece, bytes):
            return piece.decode()
        symbol = self._symbols.setdefault(piece.id, chr(_FIRST_SURROGATE + len(self._symbols)))
        self._spellings[ord(symbol)], self._specials[symbol] = _as_text(piece), piece
        return symbol

    def _read(self, piece: Piece) -> str:
        if isinstance(piece, bytes):
            return self._decoder.decode(piece)
        return self.flush() + self._symbols.get(piece.id, _as_text(piece))


def _as_text(special: Special) -> str:
    return "" if special.control else special.text
