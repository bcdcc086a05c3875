"""`Chat.map`: keeps a backend busy with rows, and tells a row's failure from the whole job's.

A row's turn loop rests while the model generates, and reads the events when the last has come. So there is no thread
for each row, and none wakes for a token, which would take a core from the model.
"""

import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any

from rabbet._backends.backend import Backend, Turn
from rabbet._backends.overflow import is_instruction
from rabbet._chat.history import user_message
from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._chat.tools import Toolbox
from rabbet._chat.turn_loop import TurnLoop
from rabbet._chat.waits import Wait
from rabbet._core.errors import (
    BackendError,
    ContextOverflow,
    InvalidOutput,
    InvalidRequest,
    ModelError,
    RabbetError,
    RequestFailed,
    SchemaError,
    TemplateError,
    Unsupported,
)
from rabbet._core.events import Event
from rabbet._core.messages import Message
from rabbet._core.options import Options
from rabbet._core.salt import salted
from rabbet._openai.messages import from_openai

Row = str | Mapping[str, Any]
Result = tuple[Any, Reply | RabbetError]
Outcome = Reply | BaseException

_NO_ROW = -1  # as a position
MAX_FAILURES_IN_A_ROW = 128  # that may each be their row's fault
# Other keys are the caller's own data. Whoever writes one of these expects it to have an effect.
JOB_WIDE = {*Options.model_fields, "schema", "response_format", "tools"}


@dataclass(frozen=True)
class NextRow:
    """Stands among the rows where one is awaited. Its source may be waiting for a result, so results go on."""

    arrival: Future[Any]


def map_rows(
    turn_of: Callable[[list[Message]], Turn],
    backend: Backend,
    toolbox: Toolbox,
    known: int,
    rows: Iterable[Row | NextRow],
    pool: "RowPool",
) -> Generator[Result, None, None]:
    """`turn_of` puts a row's messages after the chat's own, of which there are `known`."""
    slots = backend.capabilities.slots
    triage = _Triage(backend, turn_of)
    position = -1
    with closing(pool):
        for row in rows:
            if isinstance(row, NextRow):
                row.arrival.add_done_callback(lambda _: pool.wake())
                while ended := pool.take(wait=True, until=row.arrival):
                    yield from triage.sort(*ended)
                continue
            position += 1
            given = row.get("id") if isinstance(row, Mapping) else None
            row_id = position if given is None else given
            try:
                turn = turn_of(messages := messages_of(row))
            except InvalidRequest as error:
                yield row_id, error
                continue
            triage.last_started = position
            pool.add(
                _Run(position, row_id, messages, TurnLoop(backend, turn, toolbox, known), _may_block(turn, toolbox))
            )
            while ended := pool.take(wait=len(pool) == pool.size):
                yield from triage.sort(*ended)
                if len(pool) < slots:  # feeding the backend comes first
                    break
        while ended := pool.take(wait=True):
            yield from triage.sort(*ended)
        yield from triage.finish()


def messages_of(row: object) -> list[Message]:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise InvalidRequest(f"a row is a string, or an object with a prompt or messages, not {type(row).__name__}")
    if not isinstance(system := row.get("system"), str | None):
        raise InvalidRequest(f"the row's system message must be a string, not {type(system).__name__}", "system")
    return [*([Message("system", system)] if system else []), *_asked(row)]


def _asked(row: Mapping[str, Any]) -> list[Message]:
    # A table that is saved as JSON gives each row every column, with null where it has nothing.
    if misplaced := [name for name in JOB_WIDE & row.keys() if row[name] is not None]:
        raise InvalidRequest(f"a row cannot set {min(misplaced)}, which is the same for all rows", min(misplaced))
    if row.get("image") is not None:
        raise InvalidRequest("a row's images are a list named images, not image", "images")
    earlier = [] if row.get("messages") is None else from_openai(row["messages"])
    if earlier and row.get("prompt") not in (None, ""):
        raise InvalidRequest("a row has a prompt or messages, not both", "prompt")
    if earlier and row.get("images"):
        return _with_images(earlier, user_message(None, row["images"])[0])
    if earlier and earlier[-1].role == "user" and not (earlier[-1].text.strip() or earlier[-1].images):
        raise InvalidRequest("the last message is empty", "messages")
    if not isinstance(prompt := row.get("prompt"), str | None):
        raise InvalidRequest(f"the prompt must be a string, not {type(prompt).__name__}", "prompt")
    if messages := earlier or user_message(prompt if prompt and prompt.strip() else None, row.get("images")):
        return messages
    if "prompt" in row:
        raise InvalidRequest("the prompt is empty", "prompt")
    raise InvalidRequest(f"the row has no prompt and no messages: its fields are {list(row)!r:.200}", "prompt")


def _with_images(messages: list[Message], shown: Message) -> list[Message]:
    """They lead the last user message, as they do a prompt."""
    for index, message in reversed([*enumerate(messages)]):
        if message.role == "user":
            content = (*shown.images, *filter(None, message.parts))
            return [*messages[:index], Message("user", content, name=message.name), *messages[index + 1 :]]
    return [*messages, shown]


def _may_block(turn: Turn, toolbox: Toolbox) -> bool:
    """Functions run, images are encoded, and a server may be asked how much of the history fits."""
    return bool(toolbox.functions) or turn.overflow != "error" or any(message.images for message in turn.messages)


class _Run:
    """A row under way."""

    def __init__(self, position: int, row_id: Any, messages: list[Message], loop: TurnLoop, may_block: bool) -> None:
        self.position, self.row_id, self.messages = position, row_id, messages
        self.loop = loop
        self.may_block = may_block
        self._stream: Stream = Stream(loop).reply_only()
        self._step: Event | Wait | None = None
        self._advancing = threading.Lock()  # the model may finish before the thread that started it has let go

    def advance(self, caught: type[BaseException]) -> Outcome | None:
        """Goes on to the row's outcome, or else until a generation begins."""
        with self._advancing:
            begun = self.loop.generations
            try:
                while self.loop.generations == begun and (step := self._stream.step_after(self._step)):
                    self._step = step
            except caught as error:
                return error
            return self.loop.reply


class RowPool:
    """Rows run on the caller's thread, but for those that may block for long, which share `size` others."""

    def __init__(self, slots: int) -> None:
        self.size = 2 * slots  # every slot may fall free in one step, and must find a row waiting
        self._closed = False
        self._runs: dict[int, _Run] = {}  # by position
        self._ready: SimpleQueue[tuple[int, Outcome | None]] = SimpleQueue()  # None: a generation has ended
        self._threads = ThreadPoolExecutor(self.size, "rabbet-row")

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, run: _Run) -> None:
        run.loop.on_generated = partial(self._ready.put, (run.position, None))
        self._runs[run.position] = run
        self._check_open()
        self._report(run, self._advance(run))

    def take(self, *, wait: bool, until: Future[Any] | None = None) -> tuple[_Run, Outcome] | None:
        """Whichever ends next."""
        while self._runs and (wait or not self._ready.empty()) and not (until and until.done()):
            position, outcome = self._ready.get()
            self._check_open()
            if position == _NO_ROW:
                continue
            if outcome is not None or (outcome := self._advance(self._runs[position])) is not None:
                return self._runs.pop(position), outcome
        return None

    def wake(self) -> None:
        """Makes `take` look again, from any thread."""
        self._ready.put((_NO_ROW, None))

    def close(self) -> None:
        """Stops the work, from any thread, and does not wait for a tool that is running."""
        self._closed = True
        self.wake()
        for run in self._runs.copy().values():
            run.loop.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _check_open(self) -> None:
        if self._closed:
            raise CancelledError

    def _advance(self, run: _Run) -> Outcome | None:
        if not run.may_block:
            return run.advance(Exception)
        # Even a tool's `sys.exit` is for the caller's thread to raise.
        self._threads.submit(copy_context().run, lambda: self._report(run, run.advance(BaseException)))
        return None

    def _report(self, run: _Run, outcome: Outcome | None) -> None:
        if outcome is not None:
            self._ready.put((run.position, outcome))


@dataclass(frozen=True)
class _Undecided:
    """A failure that may be no fault of its row's."""

    row_id: Any
    error: RabbetError
    cleared_from: int  # an answer to the row at this position, or to a later one, shows that the row is at fault


class _Triage:
    """A refused option or a dead server fails every row alike, so it ends the job and marks none.

    Most errors say whose they are. The others wait until another row's answer shows that the backend works.
    """

    def __init__(self, backend: Backend, turn_of: Callable[[list[Message]], Turn]) -> None:
        self.last_started = self._last_answered = -1  # positions
        self._backend = backend
        self._turn_of = turn_of
        self._undecided: list[_Undecided] = []

    def sort(self, run: _Run, outcome: Outcome) -> Iterator[Result]:
        """The results that this outcome settles."""
        if isinstance(outcome, Reply | InvalidOutput):
            self._last_answered = answered = max(self._last_answered, run.position)
            yield run.row_id, outcome
            yield from ((each.row_id, each.error) for each in self._undecided if each.cleared_from <= answered)
            self._undecided = [each for each in self._undecided if each.cleared_from > answered]
        elif not isinstance(outcome, RabbetError):
            raise outcome
        elif isinstance(outcome, BackendError | ModelError):  # a backend can break at any time
            self._undecided.append(_Undecided(run.row_id, outcome, self.last_started + 1))
        elif self._last_answered >= 0 or (fails_all := self._fails_all(outcome, run)) is False:
            yield run.row_id, outcome
        elif fails_all:
            raise outcome
        else:
            self._undecided.append(_Undecided(run.row_id, outcome, 0))
        self._check_outages(2 * self._backend.capabilities.slots)
        if len(self._undecided) >= MAX_FAILURES_IN_A_ROW:
            raise self._undecided[0].error

    def finish(self) -> Iterator[Result]:
        """No row is left that could clear the others."""
        self._check_outages(0)
        yield from ((each.row_id, each.error) for each in self._undecided)

    def _check_outages(self, allowed: int) -> None:
        errors = (each.error for each in self._undecided if not isinstance(each.error, RequestFailed))
        if len(outages := [error for error in errors if isinstance(error, BackendError | ModelError)]) > allowed:
            raise outages[0]

    def _fails_all(self, error: RabbetError, run: _Run) -> bool | None:
        """Whether the fault is in what the rows share. None if the error does not tell."""
        name = re.split(r"[.\[]", error.field or "")[0] if isinstance(error, InvalidRequest) else ""
        if isinstance(error, ContextOverflow | TemplateError) or name == "messages":
            return self._shared_part_fails
        # An option that is refused is the job's fault, unless this row holds something that the refusal may be about.
        own, turn = run.messages, run.loop.turn
        if isinstance(error, Unsupported):
            shared = own[-1].role == "user" and all(m.role in ("system", "user") and not m.images for m in own)
        elif name == "tool_choice":
            shared = not turn.prefill
        elif name == "overflow":
            shared = not any(map(is_instruction, own))
        elif name == "max_tokens":
            shared = 0 < (turn.options.max_tokens or 0) <= (self._room_after(turn) or 0)
        else:
            shared = isinstance(error, SchemaError) or name in JOB_WIDE or name == "variables"
        return shared or None

    @cached_property
    def _shared_part_fails(self) -> bool | None:
        """Whether the chat's own messages make no prompt, or fill the context. None if counting tokens cannot tell."""
        turn = self._turn_of([Message("user", "?")])
        room = self._room_after(turn)
        if room == 0 and turn.overflow == "drop_turns":
            *history, last = turn.messages
            room = self._room_after(replace(turn, messages=(*filter(is_instruction, history), last)))
        return None if room is None or (room == 0 and turn.overflow == "slide") else room <= 0

    def _room_after(self, turn: Turn) -> int | None:
        """The tokens that its prompt leaves free: -1 if it makes no prompt, and None if that is not known."""
        capabilities = self._backend.capabilities
        try:
            with salted(turn.options.cache_salt):
                return max(0, capabilities.context - self._backend.count_tokens(turn)) if capabilities.context else None
        except ContextOverflow:
            return 0
        except RabbetError as error:
            return -1 if isinstance(error, TemplateError | InvalidRequest) and not capabilities.server else None
