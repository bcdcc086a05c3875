"""Completes an answer that was cut short to a valid value."""

from functools import cached_property
from itertools import pairwise

import jsonschema_rs

from rabbet._constraints.guard import Completer, Completion, Violation
from rabbet._json.pointers import pointer
from rabbet._json.scanner import Path, outward
from rabbet._schemas.completion.candidates import Candidates, Cursor
from rabbet._schemas.completion.hints import hints_by_path
from rabbet._schemas.completion.probe import Probe
from rabbet._schemas.completion.search import Search, State
from rabbet._schemas.graph.node import Node
from rabbet._schemas.guards.tracker import Tracker
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.shapes import Shape

# In probes of the grammar, which take a few microseconds each.
_WORK = 5_000
_WORK_FOR_SHORTEST = 100_000


class Completers:
    """What the completers of one schema's replies share."""

    def __init__(self, root: Node, rule: str, shape: Shape, guard: Tracker, validator: jsonschema_rs.Validator) -> None:
        self.rule, self.shape, self.guard, self.validator = rule, shape, guard, validator
        self.hints = hints_by_path(root)

    @cached_property
    def shortest(self) -> Completion | None:
        return _Completer(self, None, None).search(b"", _WORK_FOR_SHORTEST)

    def start(self, passages: Passages | None = None) -> Completer:
        """The first call finds the shortest value, so that the engine's thread need not. With quotes, each does."""
        shortest = _Completer(self, None, passages).search(b"", _WORK_FOR_SHORTEST) if passages else self.shortest
        return _Completer(self, shortest, passages)


class _Completer:
    def __init__(self, shared: Completers, shortest: Completion | None, passages: Passages | None) -> None:
        self._shortest = shortest
        self._validator, self._shape = shared.validator, shared.shape
        self._probe = Probe(shared.rule)
        self._candidates = Candidates(self._probe, shared.hints, passages)
        self._text = b""
        self._checkpoints = [(0, Cursor(), shared.guard.quoting(passages))]  # at each length that was asked about

    def complete(self, begun: bytes) -> Completion | None:
        if not begun:
            return self._shortest
        # Any completion may have to write as much as the shortest value has.
        return self.search(begun, _WORK + (3 * len(self._shortest.text) if self._shortest else 0))

    def search(self, begun: bytes, work: int) -> Completion | None:
        start = self._read(begun)
        self._probe.work_left = work
        whole = start and Search(self._probe, self._candidates, self._validator, self._shape, start).run()
        return whole and Completion(whole.text, tuple(map(pointer, _changed_paths(whole))))

    def _read(self, text: bytes) -> State | None:
        while not text.startswith(self._text[: self._checkpoints[-1][0]]):
            self._checkpoints.pop()
        length, cursor, guard = self._checkpoints[-1]
        if not self._probe.start_at(text):
            return None
        if length < len(text):
            fed = guard.feed(text[length:])
            if isinstance(fed, Violation):
                return None
            cursor, guard = cursor.after(text[length:]), fed
            self._checkpoints.append((len(text), cursor, guard))
        self._text = text
        return State(b"", cursor, guard)


def _changed_paths(whole: State) -> list[Path]:
    """The paths of what was open, and of the outermost values that were filled in."""
    history = whole.history()
    open_frames = {frame.start: frame.context for frame in outward(history[0].cursor.frame)}
    values = [
        state.cursor.path
        for state, after in pairwise(history)
        if state.cursor.expects == "value"
        and (not state.cursor.frame or state.cursor.frame.start in open_frames)
        and (state.cursor.begun or after.text[len(state.text) :] != b"]")
    ]
    return list(dict.fromkeys([*values, *open_frames.values()]))
