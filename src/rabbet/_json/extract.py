"""Finds the JSON in a reply that no grammar shaped."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from rabbet._json.scanner import Frame, Scanner
from rabbet._json.values import Kind

Place = tuple[int, int]

_FENCE = re.compile(r"^[ \t]*```[\w-]*[ \t\r]*$", re.MULTILINE)
_OPENER = re.compile(r'\{\s*+["}]|\[\s*+(?:[-\d"{\[\]]|true|false|null)')
_IN_ARRAY = re.compile(r'[\s\d,:.eE+\-\[\]}]|"(?:[^\\\n]|\\.)|true|false|null')
_LINE = re.compile(r"[^\n]{0,256}\n?")  # or a part of a long one
_SCALAR = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|(?<![\w.-])(?:true|false|null|-?\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+)(?!\w)'
)


def candidates(text: str) -> list[Place]:
    """Where the value may lie, the likeliest first. A part of some larger JSON, broken or not, is never one."""
    whole = _trimmed(text, 0, len(text))
    if is_json(text[slice(*whole)]):
        return [whole]
    fences = list(_FENCE.finditer(text))
    blocks = (_trimmed(text, a.end(), b.start()) for a, b in zip(fences[::2], fences[1::2], strict=False))
    fenced = [block for block in blocks if is_json(text[slice(*block)])]
    return fenced or sorted(_containers(text), key=lambda place: place[0] - place[1]) or _lone_scalar(text) or [whole]


def is_json(text: str) -> bool:
    try:  # `int` refuses NaN and infinity
        json.loads(text, parse_constant=int, parse_float=lambda number: int(float(number)))
    except (ValueError, OverflowError, RecursionError):
        return False
    return True


def _trimmed(text: str, start: int, end: int) -> Place:
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def _containers(text: str) -> Iterator[Place]:
    at = 0
    while opener := _OPENER.search(text, at):
        at = _Container(text, opener.start()).find_end()
        yield opener.start(), at


class _End(Exception):
    """Stops the scan, with the offset at which the container ends."""


class _Container(Scanner[None]):
    """An array or object in prose, which may be broken."""

    def __init__(self, text: str, start: int) -> None:
        super().__init__()
        self._text, self.offset = text, start
        self._objects = 0  # that are open

    def find_end(self) -> int:
        """Where the brackets balance."""
        try:
            for line in _LINE.finditer(self._text, self.offset):
                self.scan(line[0].encode("ascii", "replace"))  # a byte for each character, so that offsets agree
                if line[0].endswith("\n"):  # a string whose quote is missing ends with its line
                    self.lexeme = ""
        except _End as end:
            return int(end.args[0])
        return len(self._text)

    def _on_mark(self, mark: bytes, offset: int) -> None:
        """Prose has square brackets too, as in `[0, 5)`, so outside objects a stray character ends it."""
        self._objects += (mark == b"{") - (mark == b"}")
        if not (self._objects or _IN_ARRAY.match(self._text, offset)):
            raise _End(offset + 1)

    def _on_open(self, kind: Kind) -> None:
        return None

    def _on_close(self, frame: Frame[None], offset: int) -> None:
        if not frame.parent:
            raise _End(offset + 1)


def _lone_scalar(text: str) -> list[Place]:
    """Only one that ends the text, alone on its line or after a colon: `That is not true.` does not say `true`."""
    found = list(islice(_SCALAR.finditer(text), 2))
    if len(found) != 1 or text[found[0].end() :].strip(" .*`\r\n"):
        return []
    return [found[0].span()] if text[: found[0].start()].rstrip(" *`")[-1:] in ("", "\n", ":") else []
