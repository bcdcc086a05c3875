"""Follows well-formed JSON through its schema, in pieces that are cut anywhere, and puts its near misses right."""

import json
import re
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

from rabbet._constraints.guard import Restriction, Violation
from rabbet._schemas.compiler.rules import MAX_TRACKED
from rabbet._schemas.guards import characters, numbers, overruling, prediction, quoting
from rabbet._schemas.guards.log import Log
from rabbet._schemas.guards.position import Expects, Frame
from rabbet._schemas.guards.values import Invented, comparable
from rabbet._schemas.quotes.cursor import Cursor
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.shapes import Shape

MAX_NESTING = 128  # the libraries that parse and validate a reply give up at about 200

_GAP = re.compile(rb"[ \t\r\n]+")
_LITERALS = {b"t": (b"true", "boolean", True), b"f": (b"false", "boolean", False), b"n": (b"null", "null", None)}

_NO_PASSAGE = "a quote is no passage of the user's text"


class Edit(NamedTuple):
    start: int
    end: int
    text: bytes


class ObjectedError(Exception):
    def __init__(self, start: int, message: str, last_byte: bool = False, narrow: Restriction | None = None) -> None:
        self.objection = Violation(start, message, last_byte, narrow)


class Tracker:
    """A `Guard` for what holds under every schema. `feed` changes only the copy that it returns."""

    def __init__(self, shape: Shape) -> None:
        self.offset = self.settled = self.content = 0
        self.lexemes = 0  # how many keys and scalars have ended, and containers begun
        self.edits: tuple[Edit, ...] = ()  # that the last piece called for, in order
        self.frame: Frame | None = None
        self.shape = shape  # of the value that is being written, is next, or was last
        self.expects: Expects = "value"
        self.gap = b""  # the whitespace since the last mark
        self.after_colon, self.indent = b" ", b"  "  # as this text has them
        # The key or scalar that is being written:
        self.lexeme: Literal["", "key", "string", "number", "literal"] = ""
        self.rest = b""  # of a literal
        self.tail = b""  # a number, or an escape that is cut
        self.cursor: Cursor | None = None  # in the user's text, while a quote follows that
        self.quoted = False  # a number or a boolean stands in quotes
        self._separable = False  # whether a comma may stand inside the number
        self._own = numbers.MAX_LENGTH  # how many of its bytes came before the model was refused anything
        self._start = 0
        self._pieces: characters.Pieces = None
        self._passages: Passages | None = None  # without them, any string is a quote
        self._imposed: overruling.Imposed = ""
        self._flagged: tuple[str, ...] = ()

    @property
    def complete(self) -> bool:
        return self.expects == "nothing"

    @property
    def in_string(self) -> bool:
        return self.lexeme == "string"

    @property
    def overruled(self) -> tuple[str, ...]:
        """A bare number may be the whole answer as it stands."""
        return ("",) if self.lexeme == "number" and not self.frame and self._is_guess(self.tail) else self._flagged

    @cached_property
    def likely(self) -> bytes:
        at = self._past_comma() if self._at_comma else self
        return b"" if isinstance(at, Violation) else prediction.likely(at)

    @property
    def certain(self) -> bytes:
        return prediction.certain(self)

    def quoting(self, passages: Passages | None) -> Self:
        after = self._copy()
        after._passages = passages
        return after

    def begun(self) -> str | None:
        """The string so far. None if it ends inside a character."""
        try:
            return None if self.tail else characters.decoded(self._pieces)
        except UnicodeDecodeError:
            return None

    def feed(self, text: bytes) -> "Self | Violation":
        after = self._copy()
        after.edits = ()
        try:
            after._read(text)
        except ObjectedError as error:
            late = self._at_comma and error.objection.start == self.offset - 1
            return replace(error.objection, last_byte=False) if late else error.objection
        after.settled = max(after.settled, after._open_from())
        return after

    def end(self) -> Violation | None:
        after = self.feed(b" ") if self.lexeme == "number" else None
        return after if isinstance(after, Violation) else None

    def overrule(self, wanted: bytes, *, lagging: bool) -> Self:
        after, at = self._copy(), self._past_comma() if self._at_comma else self
        if self.lexeme == "number" and not self.quoted:
            after._own = min(self._own, len(self.tail.rstrip(b",")))
        path, imposed = overruling.effect(self if isinstance(at, Violation) else at, wanted, lagging=lagging)
        after._imposed = "member" if self._imposed == "member" else imposed or self._imposed
        after._flag(path is not None, path)
        return after

    # What a subclass hears of the value as it is meant, without its near misses.

    def _on_member(self, offset: int, *, comma: bool) -> None:
        """Another is coming."""

    def _on_key(self, key: str) -> None:
        """It has ended."""

    def _on_drop(self) -> None:
        """The member is left out after all."""

    def _on_value(self, kind: str) -> None:
        """It begins."""

    def _on_scalar(self, value: Hashable) -> None:
        """It has ended, or for a literal is known."""

    def _on_close(self, offset: int) -> None:
        """Of a container."""

    def _copy(self) -> Self:
        after = object.__new__(type(self))
        after.__dict__ = self.__dict__.copy()
        after.__dict__.pop("likely", None)
        return after

    @property
    def _at_comma(self) -> bool:
        """Whether only the next byte can tell if a comma ends a number."""
        return self.lexeme == "number" and self.tail.endswith(b",") and not self.quoted

    def _past_comma(self) -> "Self | Violation":
        after = self._copy()
        after._own = len(self.tail) - 1
        return after.feed(b"")

    def _flag(self, wanted: bool = True, path: str | None = None) -> None:
        path = (self.frame.path if self.frame else "") if path is None else path
        if wanted and path not in self._flagged:
            self._flagged += (path,)

    def _open_from(self) -> int:
        """The earliest offset that may yet be edited or objected to."""
        frame = self.frame
        if frame and frame.keys and frame.member is not None:
            droppable = (
                self.expects in ("colon", "value") and not self.lexeme and frame.shape.drops_null(str(frame.step))
            )
            if self.expects == "key" or droppable:
                return frame.member
        shape = self.shape
        if self.in_string:
            return self._start if shape.near_texts or shape.quotes else self.offset
        return self._start if self.lexeme == "number" and (shape.whole or shape.takes_separators) else self.offset

    def _read(self, text: bytes) -> None:
        base, at = self.offset - len(self.tail), 0
        self.offset += len(text)
        self.content += len(text) if self.lexeme and not (self._at_comma and text.isspace()) else 0
        text, self.tail = self.tail + text, b""
        while at < len(text) and not self.complete:
            if self.lexeme == "number":
                at = self._read_number(text, at)
            elif self.lexeme == "literal":
                at, self.rest = at + len(self.rest), self.rest[len(text) - at :]
                if not self.rest:
                    self._end_scalar()
            elif self.lexeme:
                at = self._read_string(text, at, base)
            else:
                end = gap.end() if (gap := _GAP.match(text, at)) else at
                self.gap += text[at:end]
                at = end if end == len(text) else end + self._read_mark(text[end : end + 1], base + end)

    def _read_mark(self, mark: bytes, offset: int) -> int:
        """Returns 0 if the mark is also the first byte of a number or a literal."""
        frame, gap, self.gap = self.frame, self.gap, b""
        self.content += mark not in b':"'
        if self.expects == "colon":
            self.expects = "value"
        elif self.expects == "quote":
            self.edits, self.quoted = (*self.edits, Edit(offset, offset + 1, b"")), False
            self._end_scalar()
        elif frame and mark in b"]}":
            self._on_close(offset)
            self.frame, self.shape, self._imposed = frame.parent, frame.shape, ""
            self._end_scalar()
        elif frame and mark == b",":
            self._next_member(frame, offset, comma=True)
        else:
            if frame and frame.member is None:
                self.indent = gap.lstrip(b"\r\n") if b"\n" in gap and not frame.parent else self.indent
                self._next_member(frame._replace(lead=gap), offset, comma=False)
            elif frame and frame.keys and self.expects == "value" and not self.quoted and b"\n" not in gap:
                self.after_colon = gap
            if self.expects == "key" and mark.isdigit():
                raise ObjectedError(offset, "the number has ended", last_byte=True)
            self._start = offset
            return self._begin_key() if self.expects == "key" else self._begin_value(mark)
        return 1

    def _next_member(self, frame: Frame, offset: int, *, comma: bool) -> None:
        if frame.keys:
            if frame.shape.closed and frame.keys.size == len(frame.shape.keys):
                raise ObjectedError(offset, "no key is left", last_byte=True)
            self.frame, self.expects = frame._replace(member=offset), "key"
        else:
            index = int(frame.step) + 1
            self.frame, self.expects, self.shape = (
                frame._replace(member=offset, step=index),
                "value",
                frame.shape.item(index),
            )
        self._on_member(offset, comma=comma)

    def _begin_key(self) -> int:
        frame = self.frame
        assert frame and frame.member is not None
        if not frame.kept and frame.member < self._start:  # the comma after a first member that was left out
            self.edits += (Edit(frame.member, self._start, b""),)
            self.frame = frame._replace(member=self._start)
        self.lexeme, self._pieces = "key", None
        return 1

    def _end_key(self, key: str) -> None:
        frame = self.frame
        assert frame and frame.keys
        if key in frame.keys:
            raise ObjectedError(self._start, f"the key {key!r:.80} is repeated")
        self._on_key(key)
        self.frame, self.shape = frame._replace(keys=frame.keys.plus(key), step=key), frame.shape.member(key)
        self.lexeme, self.expects, self.lexemes = "", "colon", self.lexemes + 1

    def _begin_value(self, mark: bytes) -> int:
        if (frame := self.frame) and frame.keys and frame.member is not None:
            imposed, self._imposed = self._imposed, ""
            if mark == b"n" and frame.shape.drops_null(str(frame.step)):
                self.edits += (Edit(frame.member, self._start + len(b"null"), b""),)
                self.lexeme, self.rest = "literal", b"null"
                self._on_drop()
                return 0
            self.frame = frame if frame.kept else frame._replace(kept=True)
            if imposed and mark != b"n":
                self._flag(imposed == "member" or frame.step not in frame.shape.required)
        if mark in b"[{":
            self._begin_container(is_array=mark == b"[")
        elif mark == b'"' and self.shape.takes_quoted:
            self.edits, self.quoted = (*self.edits, Edit(self._start, self._start + 1, b"")), True
        elif mark == b'"':
            self.lexeme, self._pieces, self.content = "string", None, self.content + (len(self.shape.kinds) > 1)
            self.cursor = Cursor.start(self._passages.folded) if self._passages and self.shape.quotes else None
            self._on_value("string")
        elif mark in _LITERALS:
            (self.rest, kind, value), self.lexeme = _LITERALS[mark], "literal"
            self._on_value(kind)
            self._on_scalar(comparable(value))
        else:
            self._separable = self.shape.takes_separators and bool(self.quoted or not frame or frame.keys)
            self.lexeme, self._own = "number", numbers.MAX_LENGTH
            self._on_value("number")
        return mark in b'[{"'

    def _begin_container(self, *, is_array: bool) -> None:
        depth = self.frame.depth + 1 if self.frame else 1
        if depth > MAX_NESTING:
            raise ObjectedError(self._start, f"the value is nested deeper than {MAX_NESTING} levels", last_byte=True)
        self._on_value("array" if is_array else "object")
        self.frame, self.lexemes = Frame(self.frame, depth, self.shape, None if is_array else Log()), self.lexemes + 1
        self.expects, self.shape = ("value", self.shape.item(0)) if is_array else ("key", self.shape)

    def _read_number(self, text: bytes, at: int) -> int:
        end = numbers.end_of(text, at, self._own if self._separable else 0)
        number, plain = text[at:end], numbers.PlainNumber(tuple(self.shape.numbers), self.lexemes)
        if (excess := numbers.excess(number)) is not None:
            raise ObjectedError(self._start + excess, "a number is too long or too large", last_byte=True)
        if numbers.has_stray_comma(number, whole=end < len(text)):
            raise ObjectedError(self._start, "a number's commas make no sense", narrow=plain)
        if end == len(text):
            if self.shape.generating and numbers.runs_away(number, plain.options):
                raise ObjectedError(self._start, "a number is out of its bounds", narrow=plain)
            self.tail = number
            return end
        if not self.frame and text.startswith(b",", end):
            raise ObjectedError(self._start + len(number), "a comma follows the answer", last_byte=True)
        self._end_number(number, plain)
        return end

    def _end_number(self, written: bytes, plain: Restriction) -> None:
        value = numbers.exact(number := numbers.meaning(written))
        self._judge(value, plain)
        number = b"%d" % value if self.shape.whole and isinstance(value, int) else number
        if number != written:
            self.edits += (Edit(self._start, self._start + len(written), number),)
        self._flag(self._is_guess(written))
        self._end_scalar()

    def _is_guess(self, number: bytes) -> bool:
        """Whether it went on where the model wanted to end it, or its commas could mean something else."""
        return len(number) > self._own or numbers.is_ambiguous(number, self.shape)

    def _read_string(self, text: bytes, at: int, base: int) -> int:
        end = characters.end_of(text, at)
        self._pieces = (self._pieces, text[at:end])
        ends = text[end : end + 1] == b'"'
        if self.cursor:
            self._follow_quote(self.cursor, text[at:end], b"" if ends else text[end:], base + at)
        if not ends:
            if end < len(text) and (bad := characters.end_of_escape(text, end)) < len(text):
                raise ObjectedError(base + bad, "a string holds half of a surrogate pair", last_byte=True)
            self.tail = text[end:]
            self._check_key_begun()
            return len(text)
        string, self._pieces = characters.decoded(self._pieces, "replace"), None
        if self.lexeme == "key":
            self._end_key(string)
        else:
            self._end_string(string, base + end + 1)
        return end + 1

    def _follow_quote(self, cursor: Cursor, text: bytes, tail: bytes, offset: int) -> None:
        self.cursor = cursor.feed(text)
        if self.shape.only_quotes and not self.shape.words and not (self.cursor and self.cursor.feed(tail)):
            raise ObjectedError(offset, _NO_PASSAGE, last_byte=True, narrow=self._copying())

    def _end_string(self, written: str, end: int) -> None:
        string, guessed = self.shape.completed(written) or (written, False)
        if self.shape.spells_number and not self.shape.fits_text(string):
            raise ObjectedError(self._start, "a number does not fit its pattern")
        if self._passages and self.shape.quotes:
            string, self.cursor = quoting.passage(string, self.shape, self._passages), None
        if isinstance(string, Invented) and self.shape.only_quotes:
            raise ObjectedError(self._start, _NO_PASSAGE, narrow=self._copying())
        if string != written:
            self.edits += (Edit(self._start, end, json.dumps(string, ensure_ascii=False).encode()),)
        self._flag(guessed)
        self._judge(string, self._copying() if isinstance(string, Invented) else None)
        self._end_scalar()

    def _copying(self) -> Restriction | None:
        return quoting.Copying(self._passages, self.lexemes) if self._passages else None

    def _judge(self, value: Hashable, narrow: Restriction | None) -> None:
        """`narrow` is for writing it again, if it is at fault."""
        try:
            self._on_scalar(value)
        except ObjectedError as error:
            if error.objection.start != self._start or not narrow:
                raise
            raise ObjectedError(self._start, error.objection.message, narrow=narrow) from None

    def _check_key_begun(self) -> None:
        """Where the grammar has lost count of the keys, the model is kept off those that it has written."""
        frame = self.frame
        if self.lexeme == "key" and frame and len(frame.shape.keys) > MAX_TRACKED and frame.shape.closed:
            begun = self.begun()
            if begun is not None and next(frame.unwritten(begun), None) is None:
                raise ObjectedError(self.offset - 1, "a key is repeated", last_byte=True)

    def _end_scalar(self) -> None:
        self.lexeme, self.lexemes = "", self.lexemes + 1
        self.expects = "quote" if self.quoted else "mark" if self.frame else "nothing"
