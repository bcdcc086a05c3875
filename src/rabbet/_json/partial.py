"""Follows a JSON text as it grows. Each byte is read once, and no value is built until somebody asks for it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from rabbet._core.events import ValueUpdate
from rabbet._json.pointers import pointer

MAX_DEPTH = 256  # Python's own parser recurses, so deeper values could not be built
_BETWEEN = re.compile(rb"[\s,:]*")
_ITEM = re.compile(rb"[^\s,\]}]*")
_WORD = re.compile(rb"(?:[^\s,\]}]|,(?=[0-9]))*")  # outside an array, a model may write `1,250`
# Whole characters only: neither half an escape, nor half a surrogate pair that may yet get its other half.
_CHARACTERS = re.compile(rb'(?:[^"\\]+|\\[^u]|\\u(?!d[89ab])....|\\ud...(?:\\u....|(?=[^\\]|\\[^u])))*+', re.IGNORECASE)


class Span(NamedTuple):
    """Where a value lies in the text, in bytes."""

    path: str
    start: int
    end: int
    complete: bool
    closers: bytes  # of the containers around it


@dataclass(slots=True)
class _Container:
    path: str
    start: int
    closers: bytes  # its own first
    key: str | None = None  # of the member that is being read
    items: int = 0


class PartialParser:
    """The text must be the beginning of valid JSON."""

    def __init__(self) -> None:
        self._text = bytearray()  # only ever extended, so that an update can read its part later
        self._open: list[_Container] = []
        self._inside: Literal["string", "key", "word", None] = None
        self._start = self._at = 0
        self._path = ""

    def feed(self, text: str) -> list[Span]:
        """The values that this piece completes, innermost first, and then the string that it extends."""
        self._text += text.encode(errors="replace")
        spans: list[Span] = []
        while self._at < len(self._text) and len(self._open) <= MAX_DEPTH:
            before = self._at, self._inside
            spans += self._step()
            if (self._at, self._inside) == before:
                break
        return [*spans, self._span(complete=False)] if self._inside == "string" else spans

    def finish(self) -> list[Span]:
        """Only the end of the text shows that a bare number is over."""
        return [self._span(complete=True)] if self._inside == "word" and not self._open else []

    def update(self, span: Span) -> ValueUpdate:
        quote = b"" if span.complete else b'"'
        value = partial(self._load, span.start, span.end, quote)
        return ValueUpdate(span.path, span.complete, value, partial(self._load, 0, span.end, quote + span.closers))

    def _load(self, start: int, end: int, closers: bytes) -> Any:
        return json.loads((self._text[start:end] + closers).decode())

    def _step(self) -> Iterator[Span]:
        word = _ITEM if self._closers.startswith(b"]") else _WORD
        pattern = _BETWEEN if not self._inside else word if self._inside == "word" else _CHARACTERS
        found = pattern.match(self._text, self._at)
        assert found
        self._at = found.end()
        if not (byte := bytes(self._text[self._at : self._at + 1])):
            return
        if not self._inside:
            yield from self._mark(byte)
        elif self._inside == "word" or byte == b'"':
            self._at += self._inside != "word"
            if self._inside == "key":
                self._open[-1].key = self._load(self._start, self._at, b"")
            else:
                yield self._span(complete=True)
            self._inside = None

    def _mark(self, byte: bytes) -> Iterator[Span]:
        self._start, self._at = self._at, self._at + 1
        parent = self._open[-1] if self._open else None
        if parent and byte in b"]}":
            self._open.pop()
            yield Span(parent.path, parent.start, self._at, True, self._closers)
        elif parent and parent.closers.startswith(b"}") and parent.key is None and byte == b'"':
            self._inside = "key"
        else:
            self._path = _next_path(parent) if parent else ""
            if byte in b"[{":
                self._open.append(_Container(self._path, self._start, (b"]" if byte == b"[" else b"}") + self._closers))
            else:
                self._inside = "string" if byte == b'"' else "word"

    @property
    def _closers(self) -> bytes:
        return self._open[-1].closers if self._open else b""

    def _span(self, *, complete: bool) -> Span:
        return Span(self._path, self._start, self._at, complete, self._closers)


def _next_path(parent: _Container) -> str:
    step = parent.items if parent.key is None else parent.key
    parent.key, parent.items = None, parent.items + 1
    return parent.path + pointer([step])
