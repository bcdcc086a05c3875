"""Takes the best move at each step. After a fault it departs from that as little as it can, within the faulty value."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jsonschema_rs

from rabbet._constraints.guard import Guard, Objection
from rabbet._schemas.closing.cursor import Cursor, Path
from rabbet._schemas.closing.moves import Moves
from rabbet._schemas.closing.probe import Exhausted, Probe

_STEP_WORK = 12  # in probes of the grammar
_PATIENCE = 24  # faults in one value, before the one around it is changed instead


class State(NamedTuple):
    text: bytes  # what the search has added
    cursor: Cursor
    guard: Guard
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
    departures: int  # from the best moves, that its next move would make in all


class Search:
    def __init__(self, probe: Probe, moves: Moves, validator: jsonschema_rs.Validator) -> None:
        self._probe, self._moves, self._validator = probe, moves, validator
        self._open: list[_Choice] = []
        self._faults: Counter[bytes] = Counter()

    def run(self, start: State) -> State | None:
        """A state whose text is a valid value."""
        try:
            if not start.cursor.frame and start.cursor.expects == "delimiter":
                return start if self._fault(start) is None else None
            choice: _Choice | None = self._choice(start, 0)
            while choice:
                outcome = self._descend(choice)
                if isinstance(outcome, State):
                    return outcome
                choice = self._resume(*outcome)
        except Exhausted:
            pass
        return None

    def _choice(self, state: State, departures: int) -> _Choice:
        self._open.append(_Choice(state, self._moves.at(state.cursor), departures))
        return self._open[-1]

    def _descend(self, choice: _Choice) -> State | tuple[State, int]:
        """The valid value, or else where it stopped and where the faulty value starts."""
        while True:
            departures, state = choice.departures, self._step(choice)
            if isinstance(state, int):
                return choice.state, state
            if not state.cursor.frame:
                fault = self._fault(state)
                return state if fault is None else (state, fault)
            choice = self._choice(state, departures)

    def _step(self, choice: _Choice) -> State | int:
        state = choice.state
        self._probe.move_to(state.text)
        for move in choice.moves:
            self._probe.spend(_STEP_WORK + len(move) // 2)
            guard = state.guard.feed(move)
            if isinstance(guard, Objection) and guard.start >= state.cursor.offset:
                continue  # the move's own fault, which the next may not have
            choice.departures += 1
            if isinstance(guard, Objection):
                return guard.start
            return State(state.text + move, state.cursor.after(move), guard, state)
        self._open.remove(choice)
        return state.cursor.frame.start if state.cursor.frame else 0

    def _fault(self, state: State) -> int | None:
        """Where the faulty part of a whole value starts."""
        if objection := state.guard.end():
            return objection.start
        text = self._probe.base + state.text
        try:
            self._validator.validate(json.loads(text))
        except jsonschema_rs.ValidationError as error:
            self._probe.spend(_STEP_WORK + len(text) // 20)
            return _start_of(tuple(error.instance_path), state)
        except (ValueError, RecursionError) as error:  # too deep, or too many digits, to be read
            raise Exhausted from error
        return None

    def _resume(self, state: State, fault: int) -> _Choice | None:
        starts, frame = [fault], state.cursor.frame
        while frame:
            starts += [frame.start] * (frame.start < fault)
            frame = frame.outer
        befores = [state.text[: max(0, start - len(self._probe.base))] for start in starts]
        self._faults[befores[0]] += 1
        self._probe.spend(len(self._open) // 16)
        for before in [*befores[self._faults[befores[0]] // _PATIENCE :], b""]:
            if within := [choice for choice in self._open if choice.state.text.startswith(before)]:
                return min(reversed(within), key=lambda choice: choice.departures)
        return None


def _start_of(path: Path, whole: State) -> int:
    states = (state for state in whole.trail() if state.cursor.path[: len(path)] == path)
    if state := next(states, None):
        return state.cursor.offset
    raise Exhausted  # the value was finished before the search began, so nothing can mend it
