"""Reads text that arrives in chunks. A reader that needs more text yields, so a parser is written as plain loops."""

import re
from collections.abc import Callable, Container, Generator, Iterable
from typing import TypeVar

from rabbet._dialects.symbols import TOKEN, Symbols, rest_of, typed

T = TypeVar("T")
Reading = Generator[None, None, T]


_RECENT = 256


class Cut(Exception):
    """The text ended, or went on in another way, where something had to follow."""


class Delimiters:
    """The earliest one wins, and of those that begin together, the longest.

    Each special token in one may also be typed, except in those of `as_tokens`.
    """

    def __init__(self, delimiters: Iterable[str], as_tokens: Container[str] = ()) -> None:
        self._by_text = {typed(delimiter): delimiter for delimiter in delimiters}
        ordered = [self._by_text[text] for text in sorted(self._by_text, key=len, reverse=True)]
        self._as_tokens = [delimiter for delimiter in ordered if delimiter in as_tokens]
        self._texts = [typed(delimiter) for delimiter in ordered if delimiter not in as_tokens]
        self._firsts = {delimiter[0] for delimiter in (*ordered, *self._texts)}
        self._longest = max(map(len, ordered), default=0)
        patterns = (re.escape(each) if each in as_tokens else _in_any_spelling(each) for each in ordered)
        self.pattern = re.compile("|".join(patterns) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self._by_text)

    def meant(self, written: str) -> str:
        """The delimiter that a match of `pattern` spells."""
        return self._by_text[typed(written)]

    def begins(self, text: str) -> bool:
        """Whether the text is the first part of a delimiter."""
        return self.unfinished(text, 0, 0) is not None

    def unfinished(self, text: str, start: int, end: int) -> int | None:
        """The first index from `start` to `end` where a delimiter may have begun that `text` ends inside of."""
        for index in range(max(start, len(text) - self._longest + 1), min(end + 1, len(text))):
            if text[index] in self._firsts and (
                _any_goes_on(self._as_tokens, text[index:]) or _any_goes_on(self._texts, typed(text[index:]))
            ):
                return index
        return None

    def rest(self, begun: str) -> str:
        """What follows `begun` in all of the delimiters that begin so."""
        start = typed(begun)
        rests = [rest_of(each, len(start)) for text, each in self._by_text.items() if text.startswith(start)]
        shortest = min(rests, key=len, default="")
        return shortest if all(rest.startswith(shortest) for rest in rests) else ""


def marks_of(symbols: Symbols, *markups: str) -> Delimiters:
    return Delimiters(symbols.delimiter(markup) for markup in markups if markup)


def _in_any_spelling(delimiter: str) -> str:
    parts = enumerate(TOKEN.split(delimiter))
    return "".join(f"(?:{part}|{re.escape(typed(part))})" if index % 2 else re.escape(part) for index, part in parts)


def _any_goes_on(delimiters: list[str], start: str) -> bool:
    return any(len(delimiter) > len(start) and delimiter.startswith(start) for delimiter in delimiters)


class Scanner:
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
    def due(self) -> str:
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

    def until(self, delimiters: Delimiters, emit: Callable[[str], None]) -> Reading[str | None]:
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

    def take(self, delimiters: Delimiters) -> Reading[str | None]:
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

    def sees(self, delimiters: Delimiters) -> Reading[bool]:
        """Whether a delimiter comes next, as soon as one is whole. Takes nothing."""
        self._awaited = delimiters
        while not (found := delimiters.pattern.match(self._text, self._at)) and not self.ended:
            if self._at < len(self._text) and delimiters.unfinished(self._text, self._at, self._at) is None:
                break
            yield
        return bool(found)

    def through(self, delimiters: Delimiters, emit: Callable[[str], None]) -> Reading[str]:
        return _required((yield from self.until(delimiters, emit)))

    def expect(self, delimiters: Delimiters) -> Reading[str]:
        self._required = True
        found = yield from self.take(delimiters)
        self._required = False
        return _required(found)

    def run(self, characters: re.Pattern[str], emit: Callable[[str], None] | None = None) -> Reading[str]:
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

    def characters(self, count: int) -> Reading[str]:
        while len(self._text) < self._at + count:
            if self.ended:
                raise Cut
            yield
        self._at += count
        return self._text[self._at - count : self._at]

    def _take(self, delimiters: Delimiters, found: re.Match[str]) -> str:
        self._at, self.taken, meant = found.end(), found[0], delimiters.meant(found[0])
        if TOKEN.search(meant):
            self.types_tokens = meant != self.taken
        return meant


def _required(found: str | None) -> str:
    if found is None:
        raise Cut
    return found
