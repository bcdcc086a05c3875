"""Evaluates the keywords that the grammar leaves to guards as a value is written, and objects as soon as it can."""

from collections.abc import Hashable
from typing import NamedTuple

from rabbet._schemas.guards.evaluation import Evaluation
from rabbet._schemas.guards.log import Log
from rabbet._schemas.guards.rules import Rule
from rabbet._schemas.guards.tracker import ObjectedError, Tracker
from rabbet._schemas.guards.verdicts import Fault
from rabbet._schemas.shapes import Shape

_BETWEEN = -1  # for `_Open.comma`, after a member and before the next comma


class _Open(NamedTuple):
    """An array or object that is being written."""

    parent: "_Open | None"
    start: int
    evaluation: Evaluation | None
    keys: Log | None  # None in an array
    members: Log | None  # their values, if a rule compares them
    kept: bool  # whether a rule compares this value itself
    comma: int = _BETWEEN  # where the member being written began, with its comma


class Reader(Tracker):
    def __init__(self, shape: Shape, rule: Rule) -> None:
        super().__init__(shape)
        self._rule = rule
        self._open: _Open | None = None
        self._before_member: _Open | None = None
        self._held: tuple[_Open | None, int | None] = None, None  # the earliest offset that a container may yet blame
        self._evaluation: Evaluation | None = None  # of the scalar being written

    def _on_member(self, offset: int, *, comma: bool) -> None:
        inside = self._before_member = self._open
        assert inside
        self._open = inside._replace(comma=offset)
        if inside.evaluation and inside.evaluation.undecided:
            self._update(inside.evaluation.promise(), offset, last_byte=comma)

    def _on_key(self, key: str) -> None:
        inside = self._open
        assert inside and inside.keys
        self._open = inside._replace(keys=(keys := inside.keys.plus(key)))
        if inside.evaluation and inside.evaluation.undecided:
            self._update(inside.evaluation.key(key, keys), self._start)

    def _on_drop(self) -> None:
        self._open = self._before_member

    def _on_value(self, kind: str) -> None:
        evaluation = self._evaluate(kind)
        if kind not in ("array", "object"):
            self._evaluation = evaluation
            return
        kept = bool((self._open and self._open.members) or (evaluation and evaluation.uses("enum")))
        members = Log() if kept or (evaluation and kind == "array" and evaluation.uses("uniqueItems")) else None
        self._open = _Open(self._open, self._start, evaluation, Log() if kind == "object" else None, members, kept)

    def _on_scalar(self, value: Hashable) -> None:
        evaluation, self._evaluation = self._evaluation, None
        self._end_value(evaluation, value, self._start, self._start)

    def _on_close(self, offset: int) -> None:
        inside, value = self._open, None
        assert inside
        if inside.kept and inside.members:
            members = inside.members.items()
            value = frozenset(zip(inside.keys.items(), members, strict=True)) if inside.keys else tuple(members)
        self._open = inside.parent
        self._end_value(inside.evaluation, value, inside.start, offset)

    def _evaluate(self, kind: str) -> Evaluation | None:
        """Starts on a value, whose kind may be enough to judge it."""
        if self._open is None:
            rules = [self._rule]
        elif not (self._open.evaluation and (rules := self._open.evaluation.wanted())):
            return None
        evaluation = Evaluation.begin(rules, kind)
        self._open = self._report(self._open, evaluation, self._start)
        return evaluation if evaluation.undecided else None

    def _end_value(self, evaluation: Evaluation | None, value: Hashable, start: int, end: int) -> None:
        if evaluation and evaluation.undecided:
            self._open = self._report(self._open, evaluation.finish(value, end), start, end=end)
        if (inside := self._open) and inside.members:
            self._open = inside._replace(members=inside.members.plus(value))
            if inside.evaluation and not inside.keys and value in inside.members:
                self._update(inside.evaluation.repeat(), start)
        if self._open:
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
            if (heard := outer.evaluation.process_token(evaluation.verdicts)) is outer.evaluation:
                break
            changed.append((outer, heard))
            outer, evaluation = outer.parent, heard
        if outer is None and isinstance(fault := evaluation.verdicts.get(self._rule), Fault):
            if end >= 0 and (fault.cut_short == end or start < self.settled):
                start, last_byte = end, True
            raise ObjectedError(start, f"a value does not fit {fault.rule.node.path}/{fault.keyword}", last_byte)
        for container, heard in reversed(changed):
            outer = container._replace(parent=outer, evaluation=heard)
        return outer

    def _open_from(self) -> int:
        if self._held[0] is not self._open:
            self._held = self._open, _earliest_blame(self._open)
        earliest = min(super()._open_from(), self._start if self._evaluation else self.offset)
        return earliest if self._held[1] is None else min(earliest, self._held[1])


def _earliest_blame(inside: _Open | None) -> int | None:
    held = None
    while inside:
        if (evaluation := inside.evaluation) and evaluation.undecided:
            # If no item can follow, it is the comma that has to go.
            doubted = not inside.keys and any(map(evaluation.uses, ("uniqueItems", "contains")))
            if evaluation.may_regret():
                held = inside.start
            elif doubted and inside.comma != _BETWEEN:
                held = inside.comma
        inside = inside.parent
    return held
