"""`Chat.map`: keeps a backend busy with rows, and tells a row's failure from the whole job's."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from rabbet._backends.backend import Backend, Turn
from rabbet._chat.exchange import Exchange
from rabbet._chat.exchanges import Exchanges, Outcome
from rabbet._chat.reply import Reply
from rabbet._chat.rows import Row, id_of, messages_of
from rabbet._chat.stream import Stream
from rabbet._chat.toolbox import Toolbox
from rabbet._errors import BackendError, InvalidOutput, InvalidRequest, RabbetError
from rabbet._messages import Message

Result = tuple[Any, Reply | RabbetError]


def map_rows(
    rows: Iterable[Row], turn_of: Callable[[list[Message]], Turn], backend: Backend, toolbox: Toolbox, known: int
) -> Generator[Result, None, None]:
    def greet() -> None:
        greeting = Exchange(backend, turn_of([Message("user", "Hello.")]), toolbox, known, lambda *_: None)
        with Stream(greeting) as stream, suppress(InvalidOutput):
            next(stream)

    slots = backend.capabilities.slots
    window = 2 * slots  # every slot may fall free in one step, and must find a row waiting
    triage = _Triage(greet, patience=slots)
    with closing(Exchanges(backend, toolbox, known, window)) as exchanges:
        for position, row in enumerate(rows):
            try:
                turn = turn_of(messages_of(row))
            except InvalidRequest as error:
                yield id_of(row, position), error
                continue
            triage.expect(position, id_of(row, position))
            exchanges.add(position, turn)
            while ended := exchanges.take(wait=len(exchanges) == window):
                yield from triage.judge(*ended)
                if len(exchanges) < slots:  # feeding the backend comes first
                    break
        while ended := exchanges.take(wait=True):
            yield from triage.judge(*ended)
        yield from triage.settle()


@dataclass(frozen=True)
class _Doubt:
    """A failure that may be no fault of its row's."""

    result: Result
    cleared_from: int  # an answer to the row at this position, or to a later one, shows that it was


class _Triage:
    """A refused option or a dead server fails every row alike. So a failure is passed on only once the backend is
    known to answer something else, and if it will not even answer a greeting, the job ends with that error."""

    def __init__(self, greet: Callable[[], None], patience: int) -> None:
        self._greet = greet
        self._patience = patience
        self._ids: dict[int, Any] = {}  # of the rows under way, by position
        self._doubts: list[_Doubt] = []
        self._last_started = self._last_answered = -1

    def expect(self, position: int, row_id: Any) -> None:
        self._ids[position], self._last_started = row_id, position

    def judge(self, position: int, outcome: Outcome) -> Iterator[Result]:
        row_id = self._ids.pop(position)
        if isinstance(outcome, Reply | InvalidOutput):
            self._last_answered = max(self._last_answered, position)
            yield row_id, outcome
        elif isinstance(outcome, RabbetError):
            # Options that were taken once are sound for good, but a backend can break at any time.
            cleared_from = self._last_started + 1 if isinstance(outcome, BackendError) else 0
            self._doubts.append(_Doubt((row_id, outcome), cleared_from))
        else:
            raise outcome
        doubts, answered = self._doubts, self._last_answered
        self._doubts = [doubt for doubt in doubts if doubt.cleared_from > answered]
        yield from (doubt.result for doubt in doubts if doubt.cleared_from <= answered)
        if len(self._doubts) >= self._patience:
            yield from self.settle()

    def settle(self) -> Iterator[Result]:
        if self._doubts:
            self._greet()
            doubts, self._doubts, self._last_answered = self._doubts, [], max(self._last_answered, 0)
            yield from (doubt.result for doubt in doubts)
