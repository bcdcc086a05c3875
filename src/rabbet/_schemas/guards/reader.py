"""Reads JSON in pieces that are cut anywhere, and objects as soon as it can."""

import json
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from rabbet._constraints.guard import Objection
from rabbet._schemas.guards.evaluation import Evaluation
from rabbet._schemas.guards.log import Log
from rabbet._schemas.guards.rules import Rule
from rabbet._schemas.guards.spelling import Spelling
from rabbet._schemas.guards.values import comparable
from rabbet._schemas.guards.verdicts import Fault

MAX_NESTING = 128  # the libraries that parse and validate a reply give up at about 200

# The text is well formed, so a literal is known by its first letter, and colons and spaces say nothing.
_MARK = re.compile(rb'[][{}",tfn0-9-]')
_DIGITS = re.compile(rb"[0-9.eE+-]*")
_CHARACTERS = re.compile(rb'(?:[^"\\]++|\\[^u]|\\u(?:d[89ab]..\\ud[c-f]..|(?!d[89a-f])....))*+', re.IGNORECASE)
_ESCAPE_BEGUN = re.compile(rb"\\(?:u(?:d(?:[89ab](?:.(?:.(?:\\(?:u(?:d(?:[c-f].?)?)?)?)?)?)?|[0-7].?)?|.{0,3}))?", re.I)
_LITERALS = {b"t": ("boolean", comparable(True)), b"f": ("boolean", comparable(False)), b"n": ("null", None)}
_BETWEEN = -1  # for `_Open.comma`, after a member and before the next comma

_Pieces = tuple["_Pieces", bytes] | None


class _Open(NamedTuple):
    """An array or object that is being written."""

    parent: "_Open | None"
    depth: int
    start: int
    evaluation: Evaluation | None
    keys: Log | None  # None in an array
    members: Log | None  # their values, if a rule compares them
    kept: bool  # whether a rule compares this value itself
    comma: int | None = None  # where the member being written began, with its comma; None before the first
    at_key: bool = False


class _ObjectedError(Exception):
    def __init__(self, start: int, message: str, last_byte: bool = False) -> None:
        self.objection = Objection(start, message, last_byte)


class Reader:
    """A `Guard`. `feed` changes only the copy that it returns."""

    def __init__(self, spelling: Spelling, rule: Rule | None) -> None:
        self._spelling, self._rule = spelling, rule
        self.settled = 0
        self._offset = 0
        self._open: _Open | None = None
        self._held: int | None = None  # the earliest offset that an open container may yet blame
        self._held_stale = False
        # The scalar being written:
        self._token = ""  # "key", "string" or "number"
        self._start = 0
        self._evaluation: Evaluation | None = None
        self._pieces: _Pieces = None  # a string's text, last piece outermost, if it is needed
        self._tail = b""  # a number, or an escape that is cut

    def feed(self, text: bytes) -> "Reader | Objection":
        after = self._copy()
        try:
            after._read(text)
        except _ObjectedError as error:
            return error.objection
        after._settle()
        return after

    def end(self) -> Objection | None:
        after = self.feed(b" ") if self._token == "number" else None
        return after if isinstance(after, Objection) else None

    def _copy(self) -> "Reader":
        after = object.__new__(Reader)
        after.__dict__ = self.__dict__.copy()
        return after

    def _read(self, text: bytes) -> None:
        base, at = self._offset - len(self._tail), 0
        self._offset += len(text)
        text, self._tail = self._tail + text, b""
        while at < len(text):
            if self._token == "number":
                at = self._read_number(text, at)
            elif self._token:
                at = self._read_string(text, at, base)
            elif mark := _MARK.search(text, at):
                self._read_mark(mark[0], base + mark.start())
                at = mark.start() if mark[0] in b"-0123456789" else mark.end()
            else:
                break

    def _read_mark(self, mark: bytes, offset: int) -> None:
        inside = self._open
        if inside and mark in b"]}":
            self._close(inside, offset)
        elif inside and mark == b",":
            self._promise(inside, offset, last_byte=True)
        else:
            if inside and inside.comma is None:
                self._promise(inside, offset, last_byte=False)
            self._start = offset
            if self._open and self._open.at_key:
                self._token, self._pieces = "key", (None, b'"')
            else:
                self._begin_value(mark)

    def _read_number(self, text: bytes, at: int) -> int:
        end = _run(_DIGITS, text, at)
        number = text[at:end]
        if (excess := self._spelling.excess(number)) is not None:
            raise _ObjectedError(self._start + excess, "a number is too long or too large", last_byte=True)
        if end == len(text):
            self._tail = number
        else:
            self._end_scalar(json.loads(number) if self._needs_value() else None)
        return end

    def _read_string(self, text: bytes, at: int, base: int) -> int:
        end = _run(_CHARACTERS, text, at)
        closed = text[end : end + 1] == b'"'
        if self._pieces:
            self._pieces = (self._pieces, text[at : end + closed])
        if not closed:
            if end < len(text) and (bad := _run(_ESCAPE_BEGUN, text, end)) < len(text):
                raise _ObjectedError(base + bad, "a string holds half of a surrogate pair", last_byte=True)
            self._tail = text[end:]
            return len(text)
        written, self._pieces = _joined(self._pieces), None
        string = json.loads(written.decode(errors="replace")) if written else None
        if self._token == "key":
            self._end_key(written, string)
        else:
            self._end_scalar(string)
        return end + 1

    def _promise(self, inside: _Open, offset: int, last_byte: bool) -> None:
        self._open = inside._replace(comma=offset, at_key=inside.keys is not None)
        self._held_stale = True
        if inside.evaluation and inside.evaluation.undecided:
            self._update(inside.evaluation.promise(), offset, last_byte)

    def _end_key(self, written: bytes, key: Any) -> None:
        inside = self._open
        assert inside and inside.keys
        if key in inside.keys:
            raise _ObjectedError(self._start, f"the key {key!r:.80} is repeated")
        if self._spelling.disguises(written, key):
            raise _ObjectedError(self._start, f"the key {key!r:.80} is needlessly escaped")
        keys = inside.keys.plus(key)
        self._token, self._open, self._held_stale = "", inside._replace(keys=keys, at_key=False), True
        if inside.evaluation and inside.evaluation.undecided:
            self._update(inside.evaluation.key(key, keys), self._start)

    def _begin_value(self, mark: bytes) -> None:
        if mark in b"[{":
            self._begin_container("array" if mark == b"[" else "object")
        elif mark in _LITERALS:
            kind, value = _LITERALS[mark]
            self._evaluation = self._evaluate(kind)
            self._end_scalar(value)
        else:
            self._token = "string" if mark == b'"' else "number"
            self._evaluation = self._evaluate(self._token)
            self._pieces = (None, mark) if mark == b'"' and self._needs_value() else None

    def _begin_container(self, kind: str) -> None:
        depth = self._open.depth + 1 if self._open else 1
        if depth > MAX_NESTING:
            raise _ObjectedError(self._start, f"the value is nested deeper than {MAX_NESTING} levels", last_byte=True)
        evaluation = self._evaluate(kind)
        kept = bool((self._open and self._open.members) or (evaluation and evaluation.uses("enum")))
        members = Log() if kept or (evaluation and kind == "array" and evaluation.uses("uniqueItems")) else None
        keys = Log() if kind == "object" else None
        self._open, self._held_stale = _Open(self._open, depth, self._start, evaluation, keys, members, kept), True

    def _evaluate(self, kind: str) -> Evaluation | None:
        """Starts on a value, whose kind may be enough to judge it."""
        if self._rule is None:
            return None
        if self._open is None:
            rules = [self._rule]
        elif not (self._open.evaluation and (rules := self._open.evaluation.wanted())):
            return None
        evaluation = Evaluation.begin(rules, kind)
        self._open = self._report(self._open, evaluation, self._start)
        return evaluation if evaluation.undecided else None

    def _needs_value(self) -> bool:
        return bool(self._evaluation or (self._open and self._open.members))

    def _end_scalar(self, value: Hashable) -> None:
        evaluation, self._evaluation, self._token = self._evaluation, None, ""
        self._end_value(evaluation, value, self._start, self._start)

    def _close(self, inside: _Open, offset: int) -> None:
        value: Hashable = None
        if inside.kept and inside.members:
            members = inside.members.items()
            value = frozenset(zip(inside.keys.items(), members, strict=True)) if inside.keys else tuple(members)
        self._open = inside.parent
        self._end_value(inside.evaluation, value, inside.start, offset)

    def _end_value(self, evaluation: Evaluation | None, value: Hashable, start: int, end: int) -> None:
        self._held_stale = True
        if evaluation and evaluation.undecided:
            self._open = self._report(self._open, evaluation.finish(value, end), start, end=end)
        if (inside := self._open) and inside.members:
            self._open = inside._replace(members=inside.members.plus(value))
            if inside.evaluation and not inside.keys and value in inside.members:
                self._update(inside.evaluation.repeat(), start)
        if self._open and self._open.comma is not None and self._rule:
            self._open = self._open._replace(comma=_BETWEEN)

    def _update(self, evaluation: Evaluation, start: int, last_byte: bool = False) -> None:
        """Gives the innermost container its next evaluation."""
        assert self._open
        parent = self._report(self._open.parent, evaluation, start, last_byte)
        self._open = self._open._replace(parent=parent, evaluation=evaluation)

    def _report(
        self, outer: _Open | None, evaluation: Evaluation, start: int, last_byte: bool = False, end: int = -1
    ) -> _Open | None:
        """Passes verdicts outwards as far as they are news, and blames `start` if they break the schema."""
        changed = []
        while outer and outer.evaluation:
            if (heard := outer.evaluation.hear(evaluation.verdicts)) is outer.evaluation:
                break
            changed.append((outer, heard))
            outer, evaluation = outer.parent, heard
        if outer is None and self._rule and isinstance(fault := evaluation.verdicts.get(self._rule), Fault):
            if end >= 0 and (fault.cut_short == end or start < self.settled):
                start, last_byte = end, True
            raise _ObjectedError(start, f"a value does not fit {fault.rule.node.path}/{fault.keyword}", last_byte)
        for container, heard in reversed(changed):
            outer, self._held_stale = container._replace(parent=outer, evaluation=heard), True
        return outer

    def _settle(self) -> None:
        if self._held_stale and self._rule:
            self._held, self._held_stale = _earliest_blame(self._open), False
        settled = self._start if self._token == "key" or self._evaluation else self._offset
        self.settled = max(self.settled, settled if self._held is None else min(settled, self._held))


def _earliest_blame(inside: _Open | None) -> int | None:
    held = None
    while inside:
        if (evaluation := inside.evaluation) and evaluation.undecided:
            # If no member can follow, it is the comma that has to go.
            doubted = inside.at_key or (not inside.keys and any(map(evaluation.uses, ("uniqueItems", "contains"))))
            if evaluation.may_regret():
                held = inside.start
            elif doubted and inside.comma not in (None, _BETWEEN):
                held = inside.comma
        inside = inside.parent
    return held


def _run(pattern: re.Pattern[bytes], text: bytes, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _joined(pieces: _Pieces) -> bytes:
    parts = []
    while pieces:
        pieces, part = pieces
        parts.append(part)
    return b"".join(reversed(parts))
