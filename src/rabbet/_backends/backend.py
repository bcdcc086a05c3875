"""The contract between a chat and whatever answers it: a `Turn` goes in, and events come back through a queue."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from queue import SimpleQueue
from typing import Any, BinaryIO, Protocol

from rabbet._backends.encoding import Inputs, Start, wrong_kind
from rabbet._core.arguments import Kind, Overflow
from rabbet._core.errors import InvalidRequest, Unsupported
from rabbet._core.events import Event, Finish, Usage
from rabbet._core.messages import Channel, Message, NamedTool, Tool
from rabbet._core.options import Options
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.schema import Schema

CHARACTERS_PER_TOKEN = 4  # an estimate, for where tokenizing is too slow or cannot be done


@dataclass(frozen=True)
class RawText:
    text: str
    parse_special: bool | None  # None leaves it to the backend


@dataclass(frozen=True, kw_only=True)
class Turn:
    """A request. It keeps this shape from the library's door to the backend."""

    messages: tuple[Message, ...] = ()
    raw: RawText | None = None  # in place of messages, for a completion without a template
    now: datetime
    options: Options
    schema: Schema | None = None
    channels: tuple[Channel, ...] = ()
    tools: tuple[Tool, ...] = ()
    overflow: Overflow = "error"
    passages: Passages = field(default=Passages(), compare=False)  # the user's text, for a schema or a tool to quote
    in_batch: bool = False  # one of many rows, where throughput matters and not how soon this one starts
    client: str = ""  # who asks, where several compete for the model

    @property
    def is_structured(self) -> bool:
        return self.schema is not None or self.options.grammar is not None or self.options.regex is not None

    def chosen_tools(self) -> tuple[Tool, ...]:
        """All, unless `tool_choice` names one. Raises if it demands a call of a tool that is not there."""
        choice = self.options.tool_choice
        name = choice.name if isinstance(choice, NamedTool) else None
        chosen = tuple(tool for tool in self.tools if name in (None, tool.name))
        if not chosen and choice not in ("auto", "none"):
            shown = choice if name is None else name
            raise InvalidRequest(f"tool_choice is {shown!r:.100}, but there is no such tool", "tool_choice")
        return chosen

    @property
    def prefill(self) -> Message | None:
        """The assistant's message that this turn continues."""
        return self.messages[-1] if self.messages and self.messages[-1].role == "assistant" else None


@dataclass(frozen=True)
class Report:
    facts: dict[str, str]
    dialect: dict[str, Any] | None = None  # a server keeps that and the prompt to itself
    prompt: str = ""  # of a sample turn


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    server: str | None = None  # its kind; None for a model in this process
    kind: Kind | None = "chat"  # the model's; None where a server does not say
    grammar: bool
    images: bool
    logprobs: bool
    tools: bool = True
    context: int | None = None  # tokens, if that is known
    slots: int = 1  # how many turns are worth having under way at once
    adapters: tuple[str, ...] = ()  # the names of the LoRA adapters that a turn may choose

    @property
    def exact(self) -> bool:
        """Whether the grammars are rabbet's own, so that it is known what they let through."""
        return self.server in (None, "rabbet")

    def require(self, kind: Kind) -> None:
        if self.kind and self.kind != kind:
            raise wrong_kind(self.kind, kind)

    def check_support(self, turn: Turn) -> None:
        options = turn.options
        if not self.server:  # for a server, its kind comes first
            self.check_adapter(options.adapter)
        if options.logprobs is not None and not self.logprobs:
            raise Unsupported("this backend gives no logprobs")
        if not self.images and (places := [index for index, message in enumerate(turn.messages) if message.images]):
            cause = "the model reads text only" + ("" if self.server else ": it has no projector")
            raise Unsupported(f"messages[{places[0]}] holds an image, but {cause}")
        if not self.grammar and (options.close_on_length or options.grammar is not None or options.regex is not None):
            raise Unsupported("this backend takes no grammar, which regex, grammar and close_on_length need")

    def check_adapter(self, name: str | None) -> None:
        if name is not None and name not in self.adapters:
            loaded = ", ".join(map(repr, self.adapters)) or "none"
            raise InvalidRequest(f"there is no adapter {name!r}: the model has {loaded}", "adapter")


class EventQueue:
    """Carries a reply's events from the thread that makes them to a reader, who may be a thread or a coroutine.

    Unbounded, so that a slow reader stalls nobody. A reply is never longer than the context.
    """

    def __init__(self, *, buffered: bool = False, on_end: Callable[[], None] | None = None) -> None:
        """If `buffered`, all is delivered at the end: each waking of the reader takes a core from the model."""
        self._buffered = buffered
        self._on_end = on_end  # called once, on the writer's thread, when the last item can be read
        self._held: list[Event | Exception] = []
        self._items: SimpleQueue[Event | Exception] = SimpleQueue()
        self._waiter: asyncio.Future[None] | None = None
        self._stop: Callable[[], None] | None = None
        self.cancelled = False
        self.prompt_usage = Usage()  # for a reader who needs it before `Finish`. A server tells it only then

    def count_prompt(self, tokens: int, cached: int = 0) -> None:
        self.prompt_usage = Usage(prompt_tokens=tokens, cached_tokens=cached)

    def put(self, item: Event | Exception) -> None:
        last = isinstance(item, Finish | Exception)
        if self._buffered and not last:
            self._held.append(item)
            return
        held, self._held = self._held, []
        for each in (*held, item):
            self._items.put(each)
        if waiter := self._waiter:
            with suppress(RuntimeError):  # the reader's loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)
        if last and (on_end := self._on_end):
            self._on_end = None
            on_end()

    def get(self) -> Event:
        item = self._items.get()
        if isinstance(item, Exception):
            raise item
        return item

    async def aget(self) -> Event:
        while self._items.empty():
            self._waiter = waiter = asyncio.get_running_loop().create_future()
            try:
                if self._items.empty():  # or an item that came just before the waiter would wake nobody
                    await waiter
            finally:
                self._waiter = None
        return self.get()

    def on_cancel(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        if self.cancelled:
            stop()

    def cancel(self) -> None:
        self.cancelled = True
        if self._stop:
            self._stop()


def _wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


class Backend(Protocol):
    capabilities: Capabilities

    def identity(self) -> str:
        """Equal only for the same model, wherever and however it runs."""

    def start(self, turn: Turn, queue: EventQueue) -> None:
        """Checks and prepares the turn. Its events then arrive in the queue, ending in `Finish` or an error.

        A `SchemaError` or a `ContextOverflow` is raised here, or else arrives before any event.
        """

    def score(self, turn: Turn, labels: Sequence[str]) -> list[float]:
        """The log probability that the reply is each label and no more."""

    def count_tokens(self, turn: Turn) -> int: ...

    def encode(self, inputs: Inputs) -> Start:
        """Checks and prepares texts that are to be embedded or reranked."""

    def write_cache(self, turn: Turn, file: BinaryIO) -> None:
        """Writes whatever would spare another process the prefill of the turn's prompt."""

    def read_cache(self, file: BinaryIO) -> None:
        """Takes what `write_cache` wrote, if that is whole and suits this model, for the current salt."""

    def warm_up(self) -> None:
        """Does now what would otherwise delay the first turns."""

    def inspect(self) -> Report: ...

    def close(self) -> None: ...
