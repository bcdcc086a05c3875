"""The guard for the keywords that a grammar cannot enforce. It reports a violation at the first byte that shows it."""

from collections.abc import Hashable
from typing import NamedTuple

from rabbet._constraints.guard import Violation
from rabbet._json.scanner import Frame, PersistentList
from rabbet._json.values import Kind
from rabbet._schemas.guards.rules import Rule
from rabbet._schemas.guards.tracker import Tracker
from rabbet._schemas.guards.validation import Evaluation, Failure
from rabbet._schemas.shapes import Shape

_BETWEEN = -1  # for `_Open.comma`, after a member and before the next comma


class _Open(NamedTuple):
    """The validation of an open array or object. Unlike the scanner's frame, it omits members that are left out."""

    parent: "_Open | None"
    start: int
    evaluation: Evaluation | None
    members: PersistentList | None  # items, or keys with their values, if a rule compares them
    comma: int = _BETWEEN  # where the member being written began, with its comma


class KeywordGuard(Tracker):
    def __init__(self, shape: Shape, rule: Rule) -> None:
        super().__init__(shape)
        self._rule = rule
        self._open: _Open | None = None
        self._before_member: _Open | None = None
        self._earliest: tuple[_Open | None, int | None] = None, None  # a cache of `_earliest_violation`
        self._evaluation: Evaluation | None = None  # of the scalar being written

    def _on_member(self, frame: Frame[Shape], offset: int, *, comma: bool) -> None:
        super()._on_member(frame, offset, comma=comma)
        inside = self._before_member = self._open
        assert inside
        self._open = inside._replace(comma=offset)
        if inside.evaluation and inside.evaluation.undecided:
            self._update(inside.evaluation.add_member(), offset, last_byte=comma)

    def _on_key(self, frame: Frame[Shape], key: str) -> None:
        super()._on_key(frame, key)
        if self._open and (evaluation := self._open.evaluation) and evaluation.undecided:
            self._update(evaluation.add_key(key), self.start)

    def _drop_member(self) -> None:
        self._open = self._before_member

    def _check_kind(self, kind: Kind) -> None:
        evaluation = self._evaluate(kind)
        if kind not in ("array", "object"):
            self._evaluation = evaluation
            return
        compares = evaluation and (evaluation.uses("enum") or (kind == "array" and evaluation.uses("uniqueItems")))
        members = PersistentList() if compares or (self._open and self._open.members) else None
        self._open = _Open(self._open, self.start, evaluation, members)

    def _check_scalar(self, value: Hashable) -> None:
        evaluation, self._evaluation = self._evaluation, None
        self._end_value(evaluation, value, self.start, self.start)

    def _on_close(self, frame: Frame[Shape], offset: int) -> None:
        super()._on_close(frame, offset)
        inside = self._open
        assert inside
        value = inside.members and (frozenset if frame.keys else tuple)(inside.members.items())
        self._open = inside.parent
        self._end_value(inside.evaluation, value, inside.start, offset)

    def _evaluate(self, kind: str) -> Evaluation | None:
        """Starts on a value, whose kind may already decide its rules."""
        if self._open is None:
            rules = [self._rule]
        elif not (self._open.evaluation and (rules := self._open.evaluation.member_rules())):
            return None
        evaluation = Evaluation.begin(rules, kind)
        self._open = self._propagate(self._open, evaluation, self.start)
        return evaluation if evaluation.undecided else None

    def _end_value(self, evaluation: Evaluation | None, value: Hashable, start: int, end: int) -> None:
        if evaluation and evaluation.undecided:
            self._open = self._propagate(self._open, evaluation.finish(value, end), start, end=end)
        if (inside := self._open) and (frame := self.frame):
            member = (frame.step, value) if frame.keys else value
            self._open = inside._replace(members=inside.members and inside.members.plus(member), comma=_BETWEEN)
            if inside.evaluation and inside.members and member in inside.members:
                self._update(inside.evaluation.with_repeated_item(), start)

    def _update(self, evaluation: Evaluation, start: int, last_byte: bool = False) -> None:
        """Gives the innermost container its next evaluation."""
        assert self._open
        parent = self._propagate(self._open.parent, evaluation, start, last_byte)
        self._open = self._open._replace(parent=parent, evaluation=evaluation)

    def _propagate(
        self, outer: _Open | None, evaluation: Evaluation, start: int, last_byte: bool = False, end: int = -1
    ) -> _Open | None:
        """Propagates results outwards while they change anything. If the root fails, the violation is at `start`."""
        changed = []
        while outer and outer.evaluation:
            if (updated := outer.evaluation.with_member_results(evaluation.results)) is outer.evaluation:
                break
            changed.append((outer, updated))
            outer, evaluation = outer.parent, updated
        if outer is None and isinstance(failure := evaluation.results.get(self._rule), Failure):
            if end >= 0 and (failure.cut_short == end or start < self.settled):
                start, last_byte = end, True
            raise Violation(start, f"a value does not fit {failure.rule.node.path}/{failure.keyword}", last_byte)
        for container, updated in reversed(changed):
            outer = container._replace(parent=outer, evaluation=updated)
        return outer

    def _unsettled_from(self) -> int:
        if self._earliest[0] is not self._open:
            self._earliest = self._open, _earliest_violation(self._open)
        earliest = min(super()._unsettled_from(), self.start if self._evaluation else self.offset)
        return earliest if self._earliest[1] is None else min(earliest, self._earliest[1])


def _earliest_violation(inside: _Open | None) -> int | None:
    """The earliest offset at which an open container may yet report one."""
    earliest = None
    while inside:
        if (evaluation := inside.evaluation) and evaluation.undecided:
            # If no item can follow, its comma is taken back.
            may_run_out = evaluation.kind == "array" and any(map(evaluation.uses, ("uniqueItems", "contains")))
            if evaluation.may_fail_at_end():
                earliest = inside.start
            elif may_run_out and inside.comma != _BETWEEN:
                earliest = inside.comma
        inside = inside.parent
    return earliest
