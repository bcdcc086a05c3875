"""Finds delimiters in a reply while it arrives. A parser that needs more text yields, so it is written as plain loops.

The lexer works on a string of *symbols*: text, in which each special token of a delimiter is encoded as a run of
surrogates. Decoding UTF-8 never gives those, so a token cannot be confused with the same text typed in ordinary tokens.
"""

import codecs
import re
from bisect import bisect_right
from collections.abc import Callable, Container, Generator, Iterable
from typing import TypeVar

from rabbet._core.vocabulary import Piece, Special, Vocabulary

T = TypeVar("T")
Parse = Generator[None, None, T]
"""A parsing step, which yields whenever it needs more text."""

_OPEN, _CLOSE, _FIRST_BYTE = "\ud800", "\ud801", 0xDC00
TOKEN = re.compile(f"({_OPEN}[^{_CLOSE}]*{_CLOSE})")
_RECENT = 256


class ParseError(Exception):
    """The text ended, or did not match, where something had to follow."""


class Delimiters:
    """The earliest one wins, and of those that begin together, the longest.

    Each special token in one may also be typed, except in those of `as_tokens`.
    """

    def __init__(self, delimiters: Iterable[str], as_tokens: Container[str] = ()) -> None:
        self._by_text = {typed(delimiter): delimiter for delimiter in delimiters}
        ordered = [self._by_text[text] for text in sorted(self._by_text, key=len, reverse=True)]
        self._as_tokens = sorted(delimiter for delimiter in ordered if delimiter in as_tokens)
        self._texts = sorted(typed(delimiter) for delimiter in ordered if delimiter not in as_tokens)
        self._firsts = {delimiter[0] for delimiter in (*ordered, *self._texts)}
        self._longest = max(map(len, ordered), default=0)
        patterns = (re.escape(each) if each in as_tokens else _token_or_typed(each) for each in ordered)
        self.pattern = re.compile("|".join(patterns) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self._by_text)

    def matched(self, written: str) -> str:
        """The delimiter that a match of `pattern` stands for."""
        return self._by_text[typed(written)]

    def begins(self, text: str) -> bool:
        """Whether the text is the first part of a delimiter."""
        return self.unfinished(text, 0, 0) is not None

    def unfinished(self, text: str, start: int, end: int) -> int | None:
        """The first index from `start` to `end` where a delimiter may have begun that `text` ends inside of."""
        for index in range(max(start, len(text) - self._longest + 1), min(end + 1, len(text))):
            if text[index] in self._firsts and (
                _any_continues(self._as_tokens, text[index:]) or _any_continues(self._texts, typed(text[index:]))
            ):
                return index
        return None

    def rest(self, begun: str) -> str:
        """What follows `begun` in all of the delimiters that begin so."""
        start = typed(begun)
        rests = [rest_of(each, len(start)) for text, each in self._by_text.items() if text.startswith(start)]
        shortest = min(rests, key=len, default="")
        return shortest if all(rest.startswith(shortest) for rest in rests) else ""


def _token_or_typed(delimiter: str) -> str:
    parts = enumerate(TOKEN.split(delimiter))
    return "".join(f"(?:{part}|{re.escape(typed(part))})" if index % 2 else re.escape(part) for index, part in parts)


def _any_continues(delimiters: list[str], start: str) -> bool:
    """Whether one of the sorted delimiters begins with `start` and is longer."""
    index = bisect_right(delimiters, start)
    return index < len(delimiters) and delimiters[index].startswith(start)


class Lexer:
    """The text that has arrived, and a position in it. Each step takes text from there, or waits for more."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self.ended = False
        self.recent = ""  # the end of all the text so far
        self.taken = ""  # the last delimiter, as it was written
        self.types_tokens = False  # whether the last delimiter with a special token had it typed
        self._awaited = Delimiters(())
        self._required = False

    @property
    def expected(self) -> str:
        """The rest of a delimiter that must come or that a special token has begun, if that holds a special token."""
        pending = self.pending
        rest = self._awaited.rest(pending) if self._required or TOKEN.search(pending) else ""
        return rest if TOKEN.search(rest) else ""

    @property
    def pending(self) -> str:
        """What has arrived and has not been read."""
        return self._text[self._at :]

    def push(self, text: str, *, last: bool = False) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last
        self.recent = (self.recent + text)[-_RECENT:]

    def put_back(self, taken: str) -> None:
        """The last delimiter goes back as it was written."""
        taken = self.taken if typed(taken) == typed(self.taken) else taken
        if self._text.endswith(taken, 0, self._at):
            self._at -= len(taken)
        else:
            self._text, self._at = taken + self.pending, 0

    def until(self, delimiters: Delimiters, emit: Callable[[str], None]) -> Parse[str | None]:
        """Emits text as soon as it cannot be a delimiter. Takes and returns the delimiter, or None at the end."""
        self._awaited = delimiters
        while True:
            found = delimiters.pattern.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            held = None if self.ended else delimiters.unfinished(self._text, self._at, end)
            if text := self._text[self._at : end if held is None else held]:
                self._at += len(text)
                emit(text)
            if found and held is None:
                return self._take(delimiters, found)
            if self.ended:
                return None
            yield

    def take(self, delimiters: Delimiters) -> Parse[str | None]:
        """Takes and returns a delimiter if one comes next."""
        self._awaited = delimiters
        while (
            delimiters
            and not self.ended
            and (self._at == len(self._text) or delimiters.unfinished(self._text, self._at, self._at) is not None)
        ):
            yield
        found = delimiters.pattern.match(self._text, self._at)
        return self._take(delimiters, found) if found else None

    def sees(self, delimiters: Delimiters) -> Parse[bool]:
        """Whether a delimiter comes next, as soon as one is complete. Takes nothing."""
        self._awaited = delimiters
        while not (found := delimiters.pattern.match(self._text, self._at)) and not self.ended:
            if self._at < len(self._text) and delimiters.unfinished(self._text, self._at, self._at) is None:
                break
            yield
        return bool(found)

    def through(self, delimiters: Delimiters, emit: Callable[[str], None]) -> Parse[str]:
        """As `until`, but the delimiter must come."""
        return _required((yield from self.until(delimiters, emit)))

    def expect(self, delimiters: Delimiters) -> Parse[str]:
        """As `take`, but the delimiter must come."""
        self._required = True
        found = yield from self.take(delimiters)
        self._required = False
        return _required(found)

    def run(self, characters: re.Pattern[str], emit: Callable[[str], None] | None = None) -> Parse[str]:
        """Takes characters for as long as they match, which may be none. `emit` gets them as they come."""
        parts = []
        while found := characters.match(self._text, self._at):
            parts.append(found[0])
            if emit:
                emit(found[0])
            self._at = found.end()
            if self._at < len(self._text) or self.ended:
                break
            yield
        return "".join(parts)

    def characters(self, count: int) -> Parse[str]:
        while len(self._text) < self._at + count:
            if self.ended:
                raise ParseError
            yield
        self._at += count
        return self._text[self._at - count : self._at]

    def _take(self, delimiters: Delimiters, found: re.Match[str]) -> str:
        self._at, self.taken, delimiter = found.end(), found[0], delimiters.matched(found[0])
        if TOKEN.search(delimiter):
            self.types_tokens = delimiter != self.taken
        return delimiter


def _required(found: str | None) -> str:
    if found is None:
        raise ParseError
    return found


class Symbols:
    """Detokenizes pieces into symbols, and turns symbols back into text or pieces."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._symbols: dict[int, str] = {}
        self._specials: dict[str, Special] = {}

    def delimiter(self, markup: str) -> str:
        """Markup as `Delimiters` takes and returns it. Declare all of it before the first piece is decoded."""
        return "".join(self._declare(piece) for piece in self.vocabulary.parse(markup))

    def delimiters(self, *markups: str | None) -> Delimiters:
        return Delimiters(self.delimiter(markup) for markup in markups if markup)

    def decode(self, pieces: Iterable[Piece]) -> str:
        """Holds back the bytes of an unfinished character."""
        return "".join(self._decode(piece) for piece in pieces)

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

    def _decode(self, piece: Piece) -> str:
        if isinstance(piece, bytes):
            return self._decoder.decode(piece)
        return self.flush() + self._symbols.get(piece.id, _as_text(piece))


def typed(symbols: str) -> str:
    """With the text of each special token in its place."""
    return TOKEN.sub(lambda token: bytes(ord(c) - _FIRST_BYTE for c in token[0][1:-1]).decode(), symbols)


def rest_of(delimiter: str, written: int) -> str:
    """What follows that many characters of its typed form. A token that is partly typed is finished typed."""
    parts = TOKEN.split(delimiter)
    for index, part in enumerate(map(typed, parts)):
        if written < len(part):
            return (part[written:] if written else parts[index]) + "".join(parts[index + 1 :])
        written -= len(part)
    return ""


def _as_text(special: Special) -> str:
    return "" if special.control else special.text
