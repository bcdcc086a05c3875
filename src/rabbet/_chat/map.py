"""`Chat.map`: keeps a backend busy with rows, and tells a row's failure from the whole job's."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from rabbet._backends.backend import Backend, Turn
from rabbet._chat.drivers import Wait, wait_out
from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._chat.tools import Toolbox
from rabbet._chat.turn_loop import TurnLoop
from rabbet._core.errors import BackendError, InvalidOutput, InvalidRequest, RabbetError
from rabbet._core.events import Event
from rabbet._core.images import read_image
from rabbet._core.messages import Message
from rabbet._core.options import Options
from rabbet._openai.messages import content_of, from_openai

Row = str | Mapping[str, Any]

# Other keys are the caller's own data. Whoever writes one of these expects it to have an effect.
JOB_WIDE = {*Options.model_fields, "schema", "response_format", "tools"}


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


def user_message(text: object, images: object) -> list[Message]:
    if not isinstance(text, str | None):
        raise InvalidRequest(f"the message must be a string, not {type(text).__name__}", "text")
    if not isinstance(images, list | tuple | None):
        raise InvalidRequest("images must be a list of paths, bytes or data URLs", "images")
    if text is None and not images:
        return []
    return [Message("user", content_of([*map(read_image, images or ()), *filter(None, [text])]))]


def _with_images(messages: list[Message], shown: Message) -> list[Message]:
    """They lead the last user message, as they do a prompt."""
    for index, message in reversed([*enumerate(messages)]):
        if message.role == "user":
            content = (*shown.images, *filter(None, message.parts))
            return [*messages[:index], Message("user", content, name=message.name), *messages[index + 1 :]]
    return [*messages, shown]


Outcome = Reply | BaseException


class Exchanges:
    """They run on the caller's thread, but for those that may block for long, which share `size` others."""

    def __init__(self, backend: Backend, toolbox: Toolbox, known: int, size: int) -> None:
        self._known = known  # messages that all turns begin with
        self._backend = backend
        self._toolbox = toolbox
        self._runs: dict[int, _Run] = {}
        self._news: SimpleQueue[tuple[int, Outcome | None]] = SimpleQueue()  # None: the model has finished writing
        self._threads = ThreadPoolExecutor(size, "rabbet-row")

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, key: int, turn: Turn) -> None:
        self._runs[key] = _Run(self._backend, turn, self._toolbox, self._known, partial(self._news.put, (key, None)))
        if (outcome := self._go_on(key)) is not None:
            self._news.put((key, outcome))

    def take(self, *, wait: bool) -> tuple[int, Outcome] | None:
        """Whichever ends next."""
        while self._runs and (wait or not self._news.empty()):
            key, outcome = self._news.get()
            if outcome is None and (outcome := self._go_on(key)) is None:
                continue
            del self._runs[key]
            return key, outcome
        return None

    def close(self) -> None:
        """Stops the work, and does not wait for a tool that is running."""
        for run in self._runs.values():
            run.exchange.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _go_on(self, key: int) -> Outcome | None:
        run = self._runs[key]
        if run.may_block:
            self._threads.submit(copy_context().run, self._go_on_aside, key, run)
            return None
        try:
            return run.advance()
        except Exception as error:
            return error

    def _go_on_aside(self, key: int, run: "_Run") -> None:
        try:
            outcome: Outcome | None = run.advance()
        except BaseException as error:  # even a tool's `sys.exit` is for the caller's thread to raise
            outcome = error
        if outcome is not None:
            self._news.put((key, outcome))


class _Run:
    def __init__(
        self, backend: Backend, turn: Turn, toolbox: Toolbox, known: int, on_written: Callable[[], None]
    ) -> None:
        # Functions run, images are encoded, and a server may be asked how much of the history fits.
        self.may_block = bool(toolbox.functions) or turn.overflow != "error" or any(m.images for m in turn.messages)
        self.exchange = TurnLoop(backend, turn, toolbox, known, lambda *_: None)
        self.exchange.reads_values = self.exchange.reads_early = False
        self.exchange.on_written = on_written
        self._steps = self.exchange.steps()
        self._step: Event | Wait | None = None
        self._advancing = threading.Lock()  # the model may finish before the thread that started it has let go

    def advance(self) -> Reply | None:
        """Goes on until there is a reply, or until the model begins to write."""
        with self._advancing:
            steps, begun = self._steps, self.exchange.generations
            step = self._step or next(steps, None)
            while step is not None and self.exchange.generations == begun:
                step = wait_out(steps, step) if isinstance(step, Wait) else next(steps, None)
            self._step = step
            return self.exchange.reply


Result = tuple[Any, Reply | RabbetError]


def map_rows(
    rows: Iterable[Row], turn_of: Callable[[list[Message]], Turn], backend: Backend, toolbox: Toolbox, known: int
) -> Generator[Result, None, None]:
    def greet() -> None:
        greeting = TurnLoop(backend, turn_of([Message("user", "Hello.")]), toolbox, known, lambda *_: None)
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
