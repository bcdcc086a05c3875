"""Reads text that arrives in chunks. A reader that needs more text yields, so a parser is written as plain loops."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]


_RECENT = 256


class Cut(Exception):
    """The text ended, or went on in another way, where something had to follow."""


class Delimiters:
    """The earliest one wins, and of those that begin together, the longest."""

    def __init__(self, delimiters: Iterable[str]) -> None:
        self._all = sorted(set(delimiters), key=len, reverse=True)
        self._firsts = {delimiter[0] for delimiter in self._all}
        self.pattern = re.compile("|".join(map(re.escape, self._all)) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self._all)

    def begins(self, text: str) -> bool:
        """Whether the text is the first part of a delimiter."""
        return self.unfinished(text, 0, 0) is not None

    def unfinished(self, text: str, start: int, end: int) -> int | None:
        """The first index from `start` to `end` where a delimiter may have begun that `text` ends inside of."""
        longest = len(self._all[0]) if self._all else 0
        for index in range(max(start, len(text) - longest + 1), min(end + 1, len(text))):
            if text[index] in self._firsts:
                tail = text[index:]
                if any(len(delimiter) > len(tail) and delimiter.startswith(tail) for delimiter in self._all):
                    return index
        return None


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self.ended = False
        self.recent = ""  # the end of all the text so far

    @property
    def pending(self) -> str:
        """What has arrived and has not been read."""
        return self._text[self._at :]

    def push(self, text: str, *, last: bool = False) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last
        self.recent = (self.recent + text)[-_RECENT:]

    def put_back(self, taken: str) -> None:
        if self._text.endswith(taken, 0, self._at):
            self._at -= len(taken)
        else:
            self._text, self._at = taken + self.pending, 0

    def until(self, delimiters: Delimiters, emit: Callable[[str], None]) -> Reading[str | None]:
        """Emits text as soon as it cannot be a delimiter. Takes and returns the delimiter, or None at the end."""
        while True:
            found = delimiters.pattern.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            held = None if self.ended else delimiters.unfinished(self._text, self._at, end)
            if text := self._text[self._at : end if held is None else held]:
                self._at += len(text)
                emit(text)
            if found and held is None:
                self._at = found.end()
                return found[0]
            if self.ended:
                return None
            yield

    def take(self, delimiters: Delimiters) -> Reading[str | None]:
        """Takes and returns a delimiter if one comes next."""
        while (
            delimiters
            and not self.ended
            and (self._at == len(self._text) or delimiters.unfinished(self._text, self._at, self._at) is not None)
        ):
            yield
        if found := delimiters.pattern.match(self._text, self._at):
            self._at = found.end()
            return found[0]
        return None

    def through(self, delimiters: Delimiters, emit: Callable[[str], None]) -> Reading[str]:
        return _required((yield from self.until(delimiters, emit)))

    def expect(self, delimiters: Delimiters) -> Reading[str]:
        return _required((yield from self.take(delimiters)))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes characters for as long as they match, which may be none."""
        parts = []
        while found := characters.match(self._text, self._at):
            parts.append(found[0])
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


def _required(found: str | None) -> str:
    if found is None:
        raise Cut
    return found
