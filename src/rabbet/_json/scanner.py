"""The incremental JSON scanner, on which guards, completion, partial values and extraction are built."""

import json
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal, Self, TypeVar

from rabbet._json.strings import CHARACTERS, CUT_ESCAPE, decode_character
from rabbet._json.values import Kind

C = TypeVar("C")
Path = tuple[str | int, ...]
Expects = Literal["value", "key", "colon", "quote", "delimiter", "nothing"]
"""A "quote" ends a quoted number or boolean, and a "delimiter" is a comma or a closing bracket."""
_Pieces = tuple["_Pieces", bytes] | None  # a linked list, so that adding a piece copies nothing

_WHITESPACE = re.compile(rb"[ \t\r\n]+")
_DIGITS = re.compile(rb"[0-9.eE+-]+")
_DIGITS_AND_COMMAS = re.compile(rb"(?:[0-9.eE+-]|,(?![^0-9]))+")  # a last comma may yet be followed by a digit
_LITERALS = {b"t": b"rue", b"f": b"alse", b"n": b"ull"}
_SCALARS: dict[bytes, Kind] = {b'"': "string", b"t": "boolean", b"f": "boolean", b"n": "null"}
_SCALARS |= {bytes([byte]): "number" for byte in b"-0123456789"}


@dataclass(slots=True)
class PersistentList:
    """An immutable list that appends, and finds an item, in constant time.

    Longer versions share its storage. That is copied only when an old version grows in a new way, after a rollback.
    """

    size: int = 0
    _items: list[Hashable] = field(default_factory=list)
    _first_seen: dict[Hashable, int] = field(default_factory=dict)

    def __contains__(self, item: Hashable) -> bool:
        return self._first_seen.get(item, self.size) < self.size

    def items(self) -> list[Hashable]:
        return self._items[: self.size]

    def plus(self, item: Hashable) -> "PersistentList":
        items, first_seen, size = self._items, self._first_seen, self.size
        if size < len(items) and items[size] != item:
            items, first_seen = items[:size], first_seen.copy()
            for dropped in self._items[size:]:
                if first_seen.get(dropped, -1) >= size:
                    del first_seen[dropped]
        if size == len(items):
            items.append(item)
            first_seen.setdefault(item, size)
        return PersistentList(size + 1, items, first_seen)


@dataclass(slots=True, eq=False)
class Frame(Generic[C]):
    """An open array or object. Copies of a scanner share it, so it is replaced and never changed."""

    parent: "Frame[C] | None"
    context: C  # what `Scanner._on_open` returned
    keys: PersistentList | None  # None in an array
    start: int = 0
    depth: int = 1
    step: str | int = 0  # the key or index of the latest member
    member: int | None = None  # the offset of that member, or of its comma; None before the first
    lead: bytes | None = None  # the whitespace before the first member

    def at(self, step: str | int, member: int | None, keys: PersistentList | None, lead: bytes | None) -> "Frame[C]":
        """Several times as fast as `dataclasses.replace`."""
        return Frame(self.parent, self.context, keys, self.start, self.depth, step, member, lead)


def outward(frame: Frame[C] | None) -> Iterator[Frame[C]]:
    """The frame and all those around it."""
    while frame:
        yield frame
        frame = frame.parent


class Scanner(Generic[C]):
    """Scans one value from bytes that are cut anywhere, and reports to the `_on_*` methods of a subclass.

    It does not validate: brackets and quotes count wherever they stand, and a byte that begins nothing is skipped.
    Its attributes are immutable values, so `copy` is cheap. Offsets count bytes.
    """

    def __init__(self) -> None:
        self.offset = 0
        self.frame: Frame[C] | None = None
        self.expects: Expects = "value"
        self.gap = b""  # the whitespace that has just been scanned
        # The open key or scalar:
        self.lexeme: Literal["", "key", "string", "number", "literal"] = ""
        self.start = 0
        self.rest = b""  # of a literal
        self.tail = b""  # a number so far, or an escape that is cut
        self._pieces: _Pieces = None
        # Models write two things that JSON does not allow. `_on_scalar` may set these to have them scanned:
        self.quoted = False  # the string holds a number or a boolean, as in "36"
        self.comma_limit = 0  # commas within so many bytes belong to the number, as in 1,250

    @property
    def complete(self) -> bool:
        return self.expects == "nothing"

    def string(self, errors: str = "strict") -> str:
        """The open key or string, decoded, without its `tail`."""
        pieces, parts = self._pieces, []
        while pieces:
            pieces, part = pieces
            parts.append(part)
        text = b"".join(reversed(parts)).decode(errors=errors)
        try:
            return str(json.loads(f'"{text}"', strict=False)) if "\\" in text else text
        except json.JSONDecodeError:  # an unknown escape
            return text

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def scan(self, data: bytes) -> None:
        base, at = self.offset - len(self.tail), 0
        self.offset += len(data)
        data, self.tail = self.tail + data, b""
        while at < len(data) and self.expects != "nothing":
            if self.lexeme == "number":
                at = self._scan_number(data, at, base)
            elif self.lexeme == "literal":
                at = self._scan_literal(data, at, base)
            elif self.lexeme:
                at = self._scan_string(data, at, base)
            elif data[at] <= 0x20 and (gap := _WHITESPACE.match(data, at)):
                self.gap, at = self.gap + gap[0], gap.end()
            else:
                at = self._scan_mark(data, at, base)

    def _on_mark(self, mark: bytes, offset: int) -> None:
        """Punctuation, or the first byte of a key or scalar, is about to be scanned."""

    def _on_open(self, kind: Kind) -> C:
        """An array or object begins at `start`. Returns what the subclass wants to keep in its frame."""
        raise NotImplementedError

    def _on_member(self, frame: Frame[C], offset: int, *, comma: bool) -> None:
        """A member begins: at its comma, unless it is the first."""

    def _on_key(self, frame: Frame[C], key: str) -> None:
        """A key has ended, and is not yet in the frame."""

    def _on_close(self, frame: Frame[C], offset: int) -> None:
        """This frame's closing bracket is at the offset. `self.frame` is already its parent."""

    def _on_scalar(self, kind: Kind, mark: bytes) -> None:
        """A scalar begins at `start`."""

    def _on_characters(self, data: bytes, offset: int, *, closes: bool) -> None:
        """A key or string has grown by these bytes, which `tail` or the closing quote follows."""

    def _on_bad_escape(self, offset: int) -> None:
        """The byte at the offset shows that a `\\u` escape is no character."""

    def _on_digits(self, following: bytes) -> None:
        """The number in `tail` has grown. It has ended if a byte follows."""

    def _on_scalar_end(self, end: int) -> None:
        """The scalar from `start` has ended. `lexeme` still says what it was."""

    def _scan_mark(self, data: bytes, at: int, base: int) -> int:
        mark, offset = data[at : at + 1], base + at
        self._on_mark(mark, offset)
        frame = self.frame
        if mark == b":":
            self.expects = "value"
        elif self.expects == "quote":
            self.quoted, self.expects = False, "delimiter" if frame else "nothing"
        elif frame and mark in b"]}":
            self.frame, self.expects = frame.parent, "delimiter" if frame.parent else "nothing"
            self._on_close(frame, offset)
        elif frame and mark == b",":
            step = frame.step if frame.keys else int(frame.step) + 1
            self.frame, self.expects = frame.at(step, offset, frame.keys, frame.lead), "key" if frame.keys else "value"
            self._on_member(self.frame, offset, comma=True)
        else:
            if frame and frame.member is None:
                self.frame = frame.at(frame.step, offset, frame.keys, self.gap)
                self._on_member(self.frame, offset, comma=False)
            self.start = offset
            self._begin(mark)
        self.gap = b""
        return at if self.lexeme == "number" else at + 1  # a number is scanned from its first byte

    def _begin(self, mark: bytes) -> None:
        if mark == b'"' and self.expects == "key":
            self.lexeme = "key"
        elif kind := _SCALARS.get(mark):
            self._on_scalar(kind, mark)
            if mark in _LITERALS:
                self.lexeme, self.rest = "literal", _LITERALS[mark]
            else:
                self.lexeme = "number" if kind == "number" else "" if self.quoted else "string"
        elif mark in b"[{":
            parent, keys = self.frame, PersistentList() if mark == b"{" else None
            self.expects = "key" if keys else "value"
            context = self._on_open("object" if keys else "array")
            self.frame = Frame(parent, context, keys, self.start, parent.depth + 1 if parent else 1)

    def _scan_number(self, data: bytes, at: int, base: int) -> int:
        found = (_DIGITS_AND_COMMAS if self.comma_limit else _DIGITS).match(data, at)
        assert found
        comma = data.find(b",", at + self.comma_limit, found.end())
        end = found.end() if comma < 0 else comma
        self.tail = data[at:end]
        self._on_digits(data[end : end + 1])
        if end < len(data):
            self._end_scalar(base + end)
        return end

    def _scan_literal(self, data: bytes, at: int, base: int) -> int:
        part = data[at : at + len(self.rest)]
        if not self.rest.startswith(part):
            self.lexeme = ""
            return at
        self.rest = self.rest[len(part) :]
        if not self.rest:
            self._end_scalar(base + at + len(part))
        return at + len(part)

    def _scan_string(self, data: bytes, at: int, base: int) -> int:
        found = CHARACTERS.match(data, at)
        assert found
        end = found.end()
        closes = data[end : end + 1] == b'"'
        self._pieces, self.tail = (self._pieces, found[0]), b"" if closes else data[end:]
        self._on_characters(found[0], base + at, closes=closes)
        if not closes:
            return self._scan_escape(data, end, base) if self.tail else end
        if self.lexeme == "key" and (frame := self.frame) and frame.keys:
            self._on_key(frame, key := self.string("replace"))
            self.frame = frame.at(key, frame.member, frame.keys.plus(key), frame.lead)
            self.lexeme, self._pieces, self.expects = "", None, "colon"
        else:
            self._end_scalar(base + end + 1)
        return end + 1

    def _scan_escape(self, data: bytes, at: int, base: int) -> int:
        """An escape that is cut waits in `tail`. A bad one, such as half of a surrogate pair, is kept as it is."""
        bad = next((end for end in range(at, len(data)) if not decode_character(data[at : end + 1])), None)
        if bad is not None:
            self._on_bad_escape(base + bad)
        if bad is None or CUT_ESCAPE.match(data, at):
            return len(data)
        self._pieces, self.tail = (self._pieces, data[at : at + 2]), b""
        return at + 2

    def _end_scalar(self, end: int) -> None:
        self._on_scalar_end(end)
        self.lexeme, self.tail, self._pieces = "", b"", None
        self.expects = "quote" if self.quoted else "delimiter" if self.frame else "nothing"
