"""Limited discrepancy search for a completion.

It takes the best candidate at each step. After a failure it deviates as little as it can, within the invalid value.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jsonschema_rs

from rabbet._constraints.guard import Violation
from rabbet._json.scanner import Path, outward
from rabbet._schemas.completion.candidates import Candidates, Cursor
from rabbet._schemas.completion.probe import Exhausted, Probe
from rabbet._schemas.digits import exact_value
from rabbet._schemas.guards.repair import repaired
from rabbet._schemas.guards.tracker import Tracker
from rabbet._schemas.shapes import Shape
from rabbet._schemas.validator import validate

_STEP_WORK = 12  # in probes of the grammar
_WORK_AFTER_FAILURE = 20_000  # most searches that need more are for a value that does not exist
_DEVIATION_COST = 4
_MAX_ADDED_DEPTH = 64  # levels that a completion may add
_MAX_FAILURES = 32  # failures in one value, before the one around it is changed instead


class State(NamedTuple):
    text: bytes  # what the search has added
    cursor: Cursor
    guard: Tracker
    before: "State | None" = None

    def history(self) -> list["State"]:
        """The states from the search's start to this one."""
        states = [self]
        while before := states[-1].before:
            states.append(before)
        return states[::-1]


@dataclass(eq=False)
class _Choice:
    state: State
    candidates: Iterator[bytes]
    inherited: int  # the cost of the deviations from the best candidates that led here
    taken: int = 0

    @property
    def cost(self) -> int:
        """The cost of its next candidate. Deviating again at one place costs less than at a second place."""
        return self.inherited + (self.taken and _DEVIATION_COST + self.taken)


class _Failure(NamedTuple):
    state: State  # where it showed
    start: int  # of the value that is invalid


class Search:
    def __init__(
        self, probe: Probe, candidates: Candidates, validator: jsonschema_rs.Validator, shape: Shape, start: State
    ) -> None:
        self._shape = shape
        self._probe, self._candidates, self._validator, self._start = probe, candidates, validator, start
        self._open: list[_Choice] = []
        self._failures: Counter[bytes] = Counter()

    def run(self) -> State | None:
        """A state whose text makes a valid value."""
        try:
            outcome = self._descend(self._start, 0)
            self._probe.work_left = min(self._probe.work_left, _WORK_AFTER_FAILURE)
            while isinstance(outcome, _Failure):
                outcome = self._deviate(outcome)
        except Exhausted:
            return None
        return outcome

    def _descend(self, state: State | _Failure, cost: int) -> State | _Failure:
        while isinstance(state, State):
            frame = state.cursor.frame
            if not frame and (state.before or state.cursor.complete):
                return self._check(state)
            if frame and len(frame.context) > len(self._start.cursor.path) + _MAX_ADDED_DEPTH:
                return _Failure(state, 0)
            self._open.append(_Choice(state, self._candidates.at(state.cursor, state.guard.shape), cost))
            state = self._step(self._open[-1]) or _Failure(state, frame.start if frame else 0)
        return state

    def _step(self, choice: _Choice) -> State | _Failure | None:
        state = choice.state
        self._probe.move_to(state.text)
        for candidate in choice.candidates:
            self._probe.spend(_STEP_WORK + len(candidate) // 2)
            guard = state.guard.feed(candidate)
            if not isinstance(guard, Violation):
                choice.taken += 1
                return State(state.text + candidate, state.cursor.after(candidate), guard, state)
            if (start := self._invalid_start(state.cursor, candidate, guard)) is not None:
                choice.taken += 1
                return _Failure(state, start)
        self._open.remove(choice)
        return None

    def _invalid_start(self, cursor: Cursor, candidate: bytes, violation: Violation) -> int | None:
        """Where the invalid value starts. None if that is in the candidate itself, so that the next will do."""
        frame, last = cursor.frame, cursor.offset + len(candidate) - 1
        closes = candidate[-1:] in b"]}" and candidate not in (b"[]", b"{}")
        # To add members for as long as the bracket is refused could go on for ever.
        if frame and closes and violation.start == last and not self._candidates.may_lack_members(frame):
            return frame.start
        return violation.start if violation.start < cursor.begun_at else None

    def _check(self, whole: State) -> State | _Failure:
        if violation := whole.guard.end():
            return _Failure(whole, violation.start)
        text = self._probe.base + whole.text
        try:
            validate(self._validator, exact_value(repaired(self._shape, text.decode())))
        except jsonschema_rs.ValidationError as error:
            self._probe.spend(_STEP_WORK + len(text) // 20)
            return _Failure(whole, _start_of(tuple(error.instance_path), whole))
        except (ValueError, RecursionError) as error:  # too deep, or too many digits, to be read
            raise Exhausted from error
        return whole

    def _deviate(self, failure: _Failure) -> State | _Failure:
        """Takes the cheapest untried candidate that changes the invalid value, or else one around it."""
        around = (frame.start for frame in outward(failure.state.cursor.frame))
        starts = [failure.start, *(start for start in around if start < failure.start)]
        prefixes = [failure.state.text[: max(0, start - len(self._probe.base))] for start in starts]
        self._failures[prefixes[0]] += 1
        for before in [*prefixes[self._failures[prefixes[0]] // _MAX_FAILURES :], b""]:
            self._probe.spend(len(self._open) // 12)
            within = [choice for choice in reversed(self._open) if choice.state.text.startswith(before)]
            for choice in sorted(within, key=lambda choice: choice.cost):
                cost = choice.cost
                if state := self._step(choice):
                    return self._descend(state, cost)
        raise Exhausted


def _start_of(path: Path, whole: State) -> int:
    states = (state for state in whole.history() if state.cursor.path[: len(path)] == path)
    if state := next(states, None):
        return state.cursor.begun_at
    raise Exhausted  # the value was finished before the search began, so nothing can correct it
