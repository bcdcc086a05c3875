"""Partial values of a JSON text as it streams. Each byte is scanned once, and no value is built until it is read."""

import json
import sys
from functools import partial
from typing import Any, NamedTuple

from rabbet._core.events import ValueUpdate
from rabbet._json.pointers import step
from rabbet._json.scanner import Frame, Scanner, outward
from rabbet._json.values import Kind

MAX_DEPTH = 256  # Python's own parser recurses, so deeper values could not be built


class Span(NamedTuple):
    """Where a value lies in the text, in bytes."""

    path: str
    start: int
    end: int
    complete: bool
    frame: Frame[str] | None  # the container around it


class PartialParser(Scanner[str]):
    """The text must be the beginning of valid JSON, except that outside an array a number may be like `1,250`."""

    def __init__(self) -> None:
        super().__init__()
        self._text = bytearray()  # only ever extended, so that an update can read its part later
        self._spans: list[Span] = []
        self._literal: Span | None = None  # like a number, it is reported once a byte follows it
        self._path = ""  # of the latest value that began

    def feed(self, text: str) -> list[Span]:
        """The values that this piece completes, innermost first, and then the string that it extends."""
        self._text += (data := text.encode(errors="replace"))
        self._spans = spans = []
        if self._literal and data:
            spans.append(self._literal)
            self._literal = None
        self.scan(data)
        if self.lexeme == "number" and self.tail.endswith(b","):  # no digit follows, so the comma is a delimiter
            self.comma_limit = len(self.tail) - 1
            self.scan(b"")
        if self.lexeme == "string":
            spans.append(Span(self._path, self.start, self.offset - len(self.tail), False, self.frame))
        return spans

    def finish(self) -> list[Span]:
        """Only the end of the text shows that a bare number is over."""
        return self.feed(" ") if not self.frame and (self.lexeme == "number" or self._literal) else []

    def update(self, span: Span) -> ValueUpdate:
        value, whole = partial(self._load, span, span.start, None), partial(self._load, span, 0, span.frame)
        return ValueUpdate(span.path, span.complete, value, whole)

    def _load(self, span: Span, start: int, frame: Frame[str] | None) -> Any:
        text = self._text[start : span.end] + (b"" if span.complete else b'"')
        return json.loads(text.decode() + "".join("}" if each.keys else "]" for each in outward(frame)))

    def _on_open(self, kind: Kind) -> str:
        frame = self.frame
        if frame and frame.depth >= MAX_DEPTH:
            self.expects = "nothing"
        return frame.context + step(frame.step) if frame else ""

    def _on_close(self, frame: Frame[str], offset: int) -> None:
        self._spans.append(Span(frame.context, frame.start, offset + 1, True, frame.parent))

    def _on_scalar(self, kind: Kind, mark: bytes) -> None:
        frame = self.frame
        self._path = frame.context + step(frame.step) if frame else ""
        self.comma_limit = sys.maxsize if not frame or frame.keys else 0

    def _on_scalar_end(self, end: int) -> None:
        span = Span(self._path, self.start, end, True, self.frame)
        if self.lexeme == "literal" and end == self.offset:
            self._literal = span
        else:
            self._spans.append(span)


def spans(text: str) -> list[Span]:
    """Every value in a whole text."""
    parser = PartialParser()
    return parser.feed(text) + parser.finish()
