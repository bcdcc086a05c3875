"""The guard that every JSON value has. It tracks the text through its schema, and notes the repairs that it needs."""

import json
import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Literal, NamedTuple, Self

from rabbet._constraints.guard import Restriction, Violation
from rabbet._json.pointers import pointer
from rabbet._json.scanner import Frame, Scanner, outward
from rabbet._json.values import Kind, comparable
from rabbet._schemas.compiler.rules import MAX_TRACKED, Text
from rabbet._schemas.formats import matches
from rabbet._schemas.guards import numbers, prediction
from rabbet._schemas.guards.rules import NotAPassage
from rabbet._schemas.quotes.cursor import Cursor, QuoteRestriction
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.shapes import Shape

MAX_NESTING = 128  # the libraries that parse and validate a reply give up at about 200

_LITERALS = {b"t": True, b"f": False, b"n": None}
_NO_PASSAGE = "a quote is no passage of the user's text"
_VALUE_START = re.compile(rb'\s*(?:["\d\[{-]|null)')
_NO_DIGITS_FOLLOW = re.compile(rb"\s*(?:[\]}]|\Z)|\s+,|,\D")  # a comma by itself may be that of `1,200`

_Imposed = Literal["", "member", "key"]
"""What the model did not choose of an object's next member: that there is one, or its name."""


class Edit(NamedTuple):
    start: int
    end: int
    text: bytes


class Tracker(Scanner[Shape]):
    """A `Guard` for what holds under every schema. The methods of that protocol change only the copy that they return.

    A frame's context is the shape of its array or object.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape  # of the value that is open, is next, or was last
        self.settled = self.content = 0
        self.lexemes = 0  # how many keys and values have ended, and containers begun
        self.edits: tuple[Edit, ...] = ()  # that the last piece called for, in order
        self.after_colon, self.indent = b" ", b"  "  # as this text has them
        self.passages: Passages | None = None  # without them, any string is a quote
        self.cursor: Cursor | None = None  # in the passages, while a quote follows them
        self.has_member = False  # in the open object, not counting a `null` that is left out
        self._own_length = numbers.MAX_LENGTH  # how many bytes of a number came before the model was refused anything
        self._imposed: _Imposed = ""
        self._overruled: tuple[str, ...] = ()
        self._likely: bytes | None = None  # a cache

    @property
    def in_string(self) -> bool:
        return self.lexeme == "string"

    @property
    def overruled(self) -> tuple[str, ...]:
        """A bare number counts before it has ended, since it may be the whole answer."""
        return ("",) if self.lexeme == "number" and not self.frame and self._is_doubtful_number() else self._overruled

    @property
    def likely(self) -> bytes:
        if self._likely is None:
            at = self._past_comma() if self._at_comma else self
            self._likely = prediction.likely(at) if at else b""
        return self._likely

    @property
    def certain(self) -> bytes:
        return prediction.certain(self)

    def quoting(self, passages: Passages | None) -> Self:
        """A copy that checks quotes against these passages."""
        after = self.copy()
        after.passages = passages
        return after

    def begun(self) -> str | None:
        """The open key or string. None if it ends inside a character."""
        try:
            return None if self.tail else self.string()
        except UnicodeDecodeError:
            return None

    def feed(self, text: bytes) -> "Self | Violation":
        after: Self = self.copy()
        after.edits, after._likely = (), None
        after.content += len(text) if self.lexeme and not (text.isspace() and self._at_comma) else 0
        try:
            after.scan(text)
        except Violation as violation:
            if self._at_comma and violation.start == self.offset - 1:  # that comma was in the previous piece
                violation.last_byte = False
            return violation
        after.settled = max(after.settled, after._unsettled_from())
        return after

    def end(self) -> Violation | None:
        after = self.feed(b" ") if self.lexeme == "number" else None
        return after if isinstance(after, Violation) else None

    def note_refusal(self, wanted: bytes, *, lagging: bool) -> Self:
        after: Self = self.copy()
        if self.lexeme == "number" and not self.quoted:
            after._own_length = min(self._own_length, len(self.tail.rstrip(b",")))
            after.comma_limit = min(self.comma_limit, after._own_length)
        at = (self._at_comma and self._past_comma()) or self
        path, imposed = _effect_of_refusal(at, wanted, lagging=lagging)
        after._imposed, after._likely = "member" if self._imposed == "member" else imposed or self._imposed, None
        if path is not None:
            after._mark_overruled(path)
        return after

    def _past_comma(self) -> Self | None:
        """The state if the last comma has ended its number. None if the number may not end there."""
        before: Self = self.copy()
        before._own_length = before.comma_limit = len(self.tail) - 1
        after = before.feed(b"")
        return None if isinstance(after, Violation) else after

    def _unsettled_from(self) -> int:
        """The earliest offset that may yet be edited or rejected."""
        frame, shape = self.frame, self.shape
        if self.lexeme == "string":
            return self.start if shape.near_texts or shape.quotes else self.offset
        if frame and frame.keys and frame.member is not None:
            before_value = self.expects in ("colon", "value") and not self.lexeme
            if self.expects == "key" or (before_value and frame.context.drops_null(str(frame.step))):
                return frame.member
        return self.start if self.lexeme == "number" and (shape.whole or shape.takes_separators) else self.offset

    # `KeywordGuard` overrides these. They see the value as it will be once it is repaired.

    def _drop_member(self) -> None:
        """The member is a `null` that is left out."""

    def _check_kind(self, kind: Kind) -> None:
        """A value begins."""

    def _check_scalar(self, value: Hashable) -> None:
        """A scalar has ended, or a literal has begun."""

    # The scanner calls these.

    def _on_mark(self, mark: bytes, offset: int) -> None:
        self.content += mark not in b':"'
        if self.expects == "quote":
            self._edit(offset, offset + 1, b"")
        elif self.expects == "key":
            if mark.isdigit():
                raise Violation(offset, "the number has ended", last_byte=True)
            if not self.has_member and (frame := self.frame) and frame.member is not None:
                self._edit(frame.member, offset, b"")  # the comma after a first member that was left out
                self.frame = replace(frame, member=offset)

    def _on_open(self, kind: Kind) -> Shape:
        self._begin_value(kind)
        if self.frame and self.frame.depth >= MAX_NESTING:
            raise Violation(self.start, f"the value is nested deeper than {MAX_NESTING} levels", last_byte=True)
        self._check_kind(kind)
        shape, self.has_member, self.lexemes = self.shape, False, self.lexemes + 1
        self.shape = shape.item(0) if kind == "array" else shape
        return shape

    def _on_member(self, frame: Frame[Shape], offset: int, *, comma: bool) -> None:
        shape = frame.context
        if not (comma or frame.parent) and b"\n" in self.gap:
            self.indent = self.gap.lstrip(b"\r\n")
        if not frame.keys:
            self.shape = shape.item(int(frame.step))
        elif shape.closed and frame.keys.size == len(shape.keys):
            raise Violation(offset, "no key is left", last_byte=True)

    def _on_key(self, frame: Frame[Shape], key: str) -> None:
        if frame.keys and key in frame.keys:
            raise Violation(self.start, f"the key {key!r:.80} is repeated")
        self.shape, self.lexemes = frame.context.member(key), self.lexemes + 1

    def _on_close(self, frame: Frame[Shape], offset: int) -> None:
        self.shape, self.has_member, self._imposed, self.lexemes = frame.context, True, "", self.lexemes + 1

    def _on_scalar(self, kind: Kind, mark: bytes) -> None:
        frame, shape = self.frame, self.shape
        if not (self.quoted or self._begin_value(kind)):
            return
        if kind == "string" and shape.takes_quoted:
            self._edit(self.start, self.start + 1, b"")
            self.quoted = True
            return
        if kind == "string":
            self.content += len(shape.kinds) > 1
            self.cursor = Cursor.start(self.passages.folded) if self.passages and shape.quotes else None
        elif kind == "number":
            takes_commas = shape.takes_separators and (self.quoted or not frame or frame.keys)
            self._own_length, self.comma_limit = numbers.MAX_LENGTH, numbers.MAX_LENGTH if takes_commas else 0
        self._check_kind(kind)
        if mark in _LITERALS:
            self._check_scalar(comparable(_LITERALS[mark]))

    def _on_characters(self, data: bytes, offset: int, *, closes: bool) -> None:
        frame, shape = self.frame, self.shape
        if self.cursor:
            self.cursor = self.cursor.feed(data)
            if shape.only_quotes and not shape.words and not (self.cursor and self.cursor.feed(self.tail)):
                raise Violation(offset, _NO_PASSAGE, last_byte=True, restriction=self._quote_restriction())
        elif self.lexeme == "key" and frame and len(frame.context.keys) > MAX_TRACKED and frame.context.closed:
            # The grammar cannot track so many keys, so a repeated one is refused here, as early as possible.
            begun = None if closes else self.begun()
            if begun is not None and next(prediction.unwritten_keys(frame, begun), None) is None:
                raise Violation(self.offset - 1, "a key is repeated", last_byte=True)

    def _on_bad_escape(self, offset: int) -> None:
        raise Violation(offset, "a string holds half of a surrogate pair", last_byte=True)

    def _on_digits(self, following: bytes) -> None:
        number = self.tail
        if (overflow := numbers.overflow_at(number)) is not None:
            raise Violation(self.start + overflow, "a number is too long or too large", last_byte=True)
        if numbers.has_stray_comma(number, whole=bool(following)):
            raise Violation(self.start, "a number's commas make no sense", restriction=self._number_restriction())
        if not following and self.shape.generating and numbers.is_runaway(number, self.shape.numbers):
            raise Violation(self.start, "a number is out of its bounds", restriction=self._number_restriction())
        if following == b"," and not self.frame:
            raise Violation(self.start + len(number), "a comma follows the answer", last_byte=True)

    def _on_scalar_end(self, end: int) -> None:
        if self.lexeme == "string":
            self._end_string(end)
        elif self.lexeme == "number":
            self._end_number(end)
        self.lexemes += 1

    def _begin_value(self, kind: Kind) -> bool:
        """False for a `null` that stands for leaving its key out."""
        frame = self.frame
        if not (frame and frame.keys and frame.member is not None):
            return True
        self.after_colon = self.after_colon if b"\n" in self.gap else self.gap
        imposed, self._imposed = self._imposed, ""
        if kind == "null" and frame.context.drops_null(str(frame.step)):
            self._edit(frame.member, self.start + len(b"null"), b"")
            self._drop_member()
            return False
        self.has_member = True
        if imposed and kind != "null" and (imposed == "member" or frame.step not in frame.context.required):
            self._mark_overruled(_path(frame))
        return True

    def _end_string(self, end: int) -> None:
        shape, written = self.shape, self.string("replace")
        string, guessed = shape.completed(written) or (written, False)
        if shape.spells_number and not shape.fits_text(string):
            raise Violation(self.start, "a number does not fit its pattern")
        if self.passages and shape.quotes:
            string, self.cursor = _passage(string, shape, self.passages), None
        retry = self._quote_restriction if isinstance(string, NotAPassage) else None
        if retry and shape.only_quotes:
            raise Violation(self.start, _NO_PASSAGE, restriction=retry())
        if string != written:
            self._edit(self.start, end, json.dumps(string, ensure_ascii=False).encode())
        if guessed:
            self._mark_overruled(_path(self.frame))
        self._check_or_retry(string, retry)

    def _end_number(self, end: int) -> None:
        value = numbers.exact(number := numbers.without_commas(self.tail))
        self._check_or_retry(value, self._number_restriction)
        number = b"%d" % value if self.shape.whole and isinstance(value, int) else number
        if number != self.tail:
            self._edit(self.start, end, number)
        if self._is_doubtful_number():
            self._mark_overruled(_path(self.frame))

    def _check_or_retry(self, value: Hashable, retry: Callable[[], Restriction | None] | None) -> None:
        """If the scalar itself is at fault, `retry` narrows the mask while it is written again."""
        try:
            self._check_scalar(value)
        except Violation as violation:
            if retry and violation.start == self.start:
                violation.last_byte, violation.restriction = False, retry()
            raise

    def _number_restriction(self) -> Restriction:
        return numbers.NumberRestriction(tuple(self.shape.numbers), self.lexemes)

    def _quote_restriction(self) -> Restriction | None:
        return QuoteRestriction(self.passages, self.lexemes) if self.passages else None

    @property
    def _at_comma(self) -> bool:
        """Whether only the next byte can tell if a comma ends a number."""
        return self.lexeme == "number" and self.tail.endswith(b",") and not self.quoted

    def _is_doubtful_number(self) -> bool:
        """Whether a number went on where the model wanted to end it, or its commas could mean something else."""
        return len(self.tail) > self._own_length or numbers.is_ambiguous(self.tail, self.shape)

    def _edit(self, start: int, end: int, text: bytes) -> None:
        self.edits += (Edit(start, end, text),)

    def _mark_overruled(self, path: str) -> None:
        if path not in self._overruled:
            self._overruled += (path,)


def _path(frame: Frame[Shape] | None) -> str:
    """The JSON Pointer of the frame's latest member."""
    return pointer(each.step for each in reversed([*outward(frame)]))


def _passage(string: str, shape: Shape, passages: Passages) -> str:
    """The string if it may stand, or the passage that it is an inexact copy of, or else a `NotAPassage`."""
    if string in passages or string in shape.words:
        return string
    nearest = passages.nearest(string) if shape.only_quotes else None
    return nearest if nearest and any(_fits(nearest, text) for text in shape.texts) else NotAPassage(string)


def _fits(string: str, text: Text) -> bool:
    counted = text.least <= len(string) and (text.most is None or len(string) <= text.most)
    return counted and string not in text.excluded and all(matches(pattern, string) for pattern in text.patterns)


def _effect_of_refusal(at: Tracker, wanted: bytes, *, lagging: bool) -> tuple[str | None, _Imposed]:
    """The model could not write `wanted`. Returns the path of the value that is therefore not its own, if any."""
    frame, path = at.frame, _path(at.frame)
    first, ended = wanted.lstrip()[:1], _ends_number(at, wanted)
    if (at.lexeme not in ("", "key") and not ended) or at.quoted:
        return path, ""
    expects = "delimiter" if ended else at.expects
    if wanted.isspace():
        return None, ""
    if not (frame or lagging):  # prose before an answer is no value
        return path if expects == "value" and _VALUE_START.match(wanted) else None, ""
    if frame and not frame.keys and first in (b",", b"]"):
        return _path(frame.parent), ""
    if frame and expects == "value":
        return path, ""
    if first in b"}" and at.lexeme != "key":
        return None, "" if frame and not frame.keys else "member"
    if expects == "delimiter" and (not lagging or first in b",]"):
        return None if first in b",]" else path, ""  # as with the `kg` of `5kg`, or a quote that was meant inside
    if frame and frame.keys and at.has_member and first.isdigit() and at.lexeme != "key" and "number" in at.shape.kinds:
        return path, ""  # `1,200`
    return None, "" if expects == "colon" else "key"


def _ends_number(at: Tracker, wanted: bytes) -> bool:
    """Whether the model wanted to end a number that is valid as it stands."""
    if not (at.lexeme == "number" and at.tail[-1:].isdigit()) or at.end():
        return False
    may_go_on = bool(numbers.without_commas(at.tail + b",000"))  # as `1` and `1.250` may, and `1.5` may not
    separates = wanted.startswith(b",") and bool(at.frame and not (at.frame.keys and may_go_on))
    return separates or bool(_NO_DIGITS_FOLLOW.match(wanted))
