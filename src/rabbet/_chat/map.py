"""`Chat.map`: keeps a backend busy with rows, and tells a row's failure from the whole job's.

A row's turn loop rests while the model generates, and reads the events when the last has come. So there is no thread
for each row, and none wakes for a token, which would take a core from the model.
"""

import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from rabbet._backends.backend import Backend, Turn
from rabbet._chat.drivers import Wait, wait_out
from rabbet._chat.history import user_message
from rabbet._chat.reply import Reply
from rabbet._chat.tools import Toolbox
from rabbet._chat.turn_loop import TurnLoop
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

MAX_FAILURES_IN_A_ROW = 128  # that may each be their row's fault
# Other keys are the caller's own data. Whoever writes one of these expects it to have an effect.
JOB_WIDE = {*Options.model_fields, "schema", "response_format", "tools"}


def map_rows(
    rows: Iterable[Row], turn_of: Callable[[list[Message]], Turn], backend: Backend, toolbox: Toolbox, known: int
) -> Generator[Result, None, None]:
    """`turn_of` puts a row's messages after the chat's own, of which there are `known`."""
    slots = backend.capabilities.slots
    window = 2 * slots  # every slot may fall free in one step, and must find a row waiting
    triage = _Triage(partial(_shared_part_fails, backend, turn_of), slots)
    with closing(_RowPool(window)) as pool:
        for position, row in enumerate(rows):
            try:
                turn = turn_of(messages := messages_of(row))
            except InvalidRequest as error:
                yield id_of(row, position), error
                continue
            triage.expect(position, id_of(row, position), messages)
            pool.add(position, TurnLoop(backend, turn, toolbox, known), may_block=_may_block(turn, toolbox))
            while ended := pool.take(wait=len(pool) == window):
                yield from triage.sort(*ended)
                if len(pool) < slots:  # feeding the backend comes first
                    break
        while ended := pool.take(wait=True):
            yield from triage.sort(*ended)
        yield from triage.finish()


def id_of(row: object, position: int) -> Any:
    given = row.get("id") if isinstance(row, Mapping) else None
    return position if given is None else given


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


def _shared_part_fails(backend: Backend, turn_of: Callable[[list[Message]], Turn]) -> bool | None:
    """Whether the chat's own messages make no prompt, or fill the context. None if counting tokens cannot tell."""
    turn, context = turn_of([Message("user", "?")]), backend.capabilities.context
    try:
        with salted(turn.options.cache_salt):
            tokens = backend.count_tokens(turn)
    except RabbetError as error:
        return True if isinstance(error, TemplateError | InvalidRequest) and not backend.capabilities.server else None
    if context and tokens < context:
        return False
    return True if context and turn.overflow == "error" else None


@dataclass(frozen=True)
class _Undecided:
    """A failure that may be no fault of its row's."""

    row_id: Any
    error: RabbetError
    cleared_from: int  # an answer to the row at this position, or to a later one, shows that it was


class _Triage:
    """A refused option or a dead server fails every row alike, so it ends the job and marks none.

    Most errors say whose they are. The others wait until another row's answer shows that the backend works.
    """

    def __init__(self, shared_part_fails: Callable[[], bool | None], slots: int) -> None:
        self._shared_part_fails = cache(shared_part_fails)
        self._slots = slots
        self._rows: dict[int, tuple[Any, bool]] = {}  # under way, by position: the id, and whether it is plain text
        self._undecided: list[_Undecided] = []
        self._last_started = self._last_answered = -1

    def expect(self, position: int, row_id: Any, messages: list[Message]) -> None:
        is_plain = all(message.role in ("system", "user") and not message.images for message in messages)
        self._rows[position], self._last_started = (row_id, is_plain and messages[-1].role == "user"), position

    def sort(self, position: int, outcome: Outcome) -> Iterator[Result]:
        """The results that this outcome settles."""
        row_id, is_plain = self._rows.pop(position)
        if isinstance(outcome, Reply | InvalidOutput):
            self._last_answered = max(self._last_answered, position)
            yield row_id, outcome
        elif not isinstance(outcome, RabbetError):
            raise outcome
        elif isinstance(outcome, BackendError | ModelError):  # a backend can break at any time
            self._undecided.append(_Undecided(row_id, outcome, self._last_started + 1))
        elif self._last_answered >= 0 or (fails_all := self._fails_all(outcome, is_plain)) is False:
            yield row_id, outcome
        elif fails_all:
            raise outcome
        else:
            self._undecided.append(_Undecided(row_id, outcome, 0))
        undecided, answered = self._undecided, self._last_answered
        self._undecided = [each for each in undecided if each.cleared_from > answered]
        yield from ((each.row_id, each.error) for each in undecided if each.cleared_from <= answered)
        if len(outages := self._outages()) > self._slots * 2:
            raise outages[0]
        if len(self._undecided) >= MAX_FAILURES_IN_A_ROW:
            raise self._undecided[0].error

    def finish(self) -> Iterator[Result]:
        """No row is left that could clear the others."""
        if outages := self._outages():
            raise outages[0]
        yield from ((each.row_id, each.error) for each in self._undecided)

    def _fails_all(self, error: RabbetError, is_plain: bool) -> bool | None:
        """Whether the fault is in what the rows share. None if the error does not tell."""
        name = re.split(r"[.\[]", error.field or "")[0] if isinstance(error, InvalidRequest) else ""
        if isinstance(error, ContextOverflow | TemplateError) or name == "messages":
            return self._shared_part_fails()
        if isinstance(error, SchemaError) or (isinstance(error, Unsupported) and is_plain):
            return True
        # The room that is left for `max_tokens` depends on the row.
        return True if name in JOB_WIDE - {"max_tokens"} or name == "overflow" else None

    def _outages(self) -> list[RabbetError]:
        errors = (each.error for each in self._undecided if not isinstance(each.error, RequestFailed))
        return [error for error in errors if isinstance(error, BackendError | ModelError)]


class _RowPool:
    """Turn loops run on the caller's thread, but for those that may block for long, which share `size` others."""

    def __init__(self, size: int) -> None:
        self._runs: dict[int, _Run] = {}
        self._ready: SimpleQueue[tuple[int, Outcome | None]] = SimpleQueue()  # None: a generation has ended
        self._threads = ThreadPoolExecutor(size, "rabbet-row")

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, key: int, loop: TurnLoop, *, may_block: bool) -> None:
        loop.reply_only, loop.on_generated = True, partial(self._ready.put, (key, None))
        self._runs[key] = _Run(loop, may_block)
        if (outcome := self._advance(key)) is not None:
            self._ready.put((key, outcome))

    def take(self, *, wait: bool) -> tuple[int, Outcome] | None:
        """Whichever ends next."""
        while self._runs and (wait or not self._ready.empty()):
            key, outcome = self._ready.get()
            if outcome is None and (outcome := self._advance(key)) is None:
                continue
            del self._runs[key]
            return key, outcome
        return None

    def close(self) -> None:
        """Stops the work, and does not wait for a tool that is running."""
        for run in self._runs.values():
            run.loop.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _advance(self, key: int) -> Outcome | None:
        run = self._runs[key]
        if run.may_block:
            self._threads.submit(copy_context().run, self._advance_in_thread, key, run)
            return None
        try:
            return run.advance()
        except Exception as error:
            return error

    def _advance_in_thread(self, key: int, run: "_Run") -> None:
        try:
            outcome: Outcome | None = run.advance()
        except BaseException as error:  # even a tool's `sys.exit` is for the caller's thread to raise
            outcome = error
        if outcome is not None:
            self._ready.put((key, outcome))


class _Run:
    def __init__(self, loop: TurnLoop, may_block: bool) -> None:
        self.loop = loop
        self.may_block = may_block
        self._steps = loop.steps()
        self._step: Event | Wait | None = None
        self._advancing = threading.Lock()  # the model may finish before the thread that started it has let go

    def advance(self) -> Reply | None:
        """Goes on until there is a reply, or until a generation begins."""
        with self._advancing:
            steps, begun = self._steps, self.loop.generations
            step = self._step or next(steps, None)
            while step is not None and self.loop.generations == begun:
                step = wait_out(steps, step) if isinstance(step, Wait) else next(steps, None)
            self._step = step
            return self.loop.reply
