"""Takes the best move at each step. After a fault it departs from that as little as it can, within the faulty value."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jsonschema_rs

from rabbet._constraints.guard import Violation
from rabbet._schemas.completion.cursor import Cursor, Path
from rabbet._schemas.completion.moves import Moves
from rabbet._schemas.completion.probe import Exhausted, Probe
from rabbet._schemas.digits import exact_value
from rabbet._schemas.guards.repair import mended
from rabbet._schemas.guards.tracker import Tracker
from rabbet._schemas.shapes import Shape
from rabbet._schemas.validator import validate

_STEP_WORK = 12  # in probes of the grammar
_WORK_AFTER_FAULT = 20_000  # most searches that need more are for a value that does not exist
_DEPARTURE = 4
_DEEPEST = 64  # levels that a closing may add
_PATIENCE = 32  # faults in one value, before the one around it is changed instead


class State(NamedTuple):
    text: bytes  # what the search has added
    cursor: Cursor
    guard: Tracker
    before: "State | None" = None

    def trail(self) -> list["State"]:
        """From the search's start to here."""
        states = [self]
        while before := states[-1].before:
            states.append(before)
        return states[::-1]


@dataclass(eq=False)
class _Choice:
    state: State
    moves: Iterator[bytes]
    inherited: int  # the cost of the departures from the best moves that led here
    taken: int = 0

    @property
    def cost(self) -> int:
        """Of its next move. To depart again where one already has is cheaper than to depart at a second place."""
        return self.inherited + (self.taken and _DEPARTURE + self.taken)


class _Fault(NamedTuple):
    state: State  # where it showed
    start: int  # of the value that is to blame


class Search:
    def __init__(
        self, probe: Probe, moves: Moves, validator: jsonschema_rs.Validator, shape: Shape, start: State
    ) -> None:
        self._shape = shape
        self._probe, self._moves, self._validator, self._start = probe, moves, validator, start
        self._open: list[_Choice] = []
        self._faults: Counter[bytes] = Counter()

    def run(self) -> State | None:
        """A state whose text makes a valid value."""
        try:
            outcome = self._descend(self._start, 0)
            self._probe.work_left = min(self._probe.work_left, _WORK_AFTER_FAULT)
            while isinstance(outcome, _Fault):
                outcome = self._depart(outcome)
        except Exhausted:
            return None
        return outcome

    def _descend(self, state: State | _Fault, cost: int) -> State | _Fault:
        while isinstance(state, State):
            frame = state.cursor.frame
            if not frame and (state.before or state.cursor.expects == "delimiter"):
                return self._check(state)
            if frame and len(frame.path) > len(self._start.cursor.path) + _DEEPEST:
                return _Fault(state, 0)
            self._open.append(_Choice(state, self._moves.at(state.cursor, state.guard.shape), cost))
            state = self._step(self._open[-1]) or _Fault(state, frame.start if frame else 0)
        return state

    def _step(self, choice: _Choice) -> State | _Fault | None:
        state = choice.state
        self._probe.move_to(state.text)
        for move in choice.moves:
            self._probe.spend(_STEP_WORK + len(move) // 2)
            guard = state.guard.feed(move)
            if not isinstance(guard, Violation):
                choice.taken += 1
                return State(state.text + move, state.cursor.after(move), guard, state)
            if (start := self._blamed(state.cursor, move, guard)) is not None:
                choice.taken += 1
                return _Fault(state, start)
        self._open.remove(choice)
        return None

    def _blamed(self, cursor: Cursor, move: bytes, objection: Violation) -> int | None:
        """Where the faulty value starts. None if that is in the move itself, so that the next move will do."""
        frame, last = cursor.frame, cursor.offset + len(cursor.begun) + len(move) - 1
        closes = move[-1:] in b"]}" and move not in (b"[]", b"{}")
        # To add members for as long as the bracket is refused could go on for ever.
        if frame and closes and objection.start == last and not self._moves.may_lack_members(frame):
            return frame.start
        return objection.start if objection.start < cursor.offset else None

    def _check(self, whole: State) -> State | _Fault:
        if objection := whole.guard.end():
            return _Fault(whole, objection.start)
        text = self._probe.base + whole.text
        try:
            validate(self._validator, exact_value(mended(self._shape, text.decode())))
        except jsonschema_rs.ValidationError as error:
            self._probe.spend(_STEP_WORK + len(text) // 20)
            return _Fault(whole, _start_of(tuple(error.instance_path), whole))
        except (ValueError, RecursionError) as error:  # too deep, or too many digits, to be read
            raise Exhausted from error
        return whole

    def _depart(self, fault: _Fault) -> State | _Fault:
        """Takes the cheapest untried move that changes the faulty value, or else one around it."""
        starts, frame = [fault.start], fault.state.cursor.frame
        while frame:
            starts += [frame.start] * (frame.start < fault.start)
            frame = frame.outer
        befores = [fault.state.text[: max(0, start - len(self._probe.base))] for start in starts]
        self._faults[befores[0]] += 1
        for before in [*befores[self._faults[befores[0]] // _PATIENCE :], b""]:
            self._probe.spend(len(self._open) // 12)
            within = [choice for choice in reversed(self._open) if choice.state.text.startswith(before)]
            for choice in sorted(within, key=lambda choice: choice.cost):
                cost = choice.cost
                if state := self._step(choice):
                    return self._descend(state, cost)
        raise Exhausted


def _start_of(path: Path, whole: State) -> int:
    states = (state for state in whole.trail() if state.cursor.path[: len(path)] == path)
    if state := next(states, None):
        return state.cursor.offset
    raise Exhausted  # the value was finished before the search began, so nothing can mend it
