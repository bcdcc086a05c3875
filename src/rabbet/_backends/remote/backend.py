"""The `Backend` on a server."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableSet, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, BinaryIO

from rabbet._backends.backend import EventQueue, Report, Turn
from rabbet._backends.encoding import Inputs, Start, then
from rabbet._backends.overflow import drop_turns
from rabbet._backends.remote import encoding, ollama
from rabbet._backends.remote.address import Address
from rabbet._backends.remote.backoff import Backoff
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.discovery import discover
from rabbet._backends.remote.errors import ServerError
from rabbet._backends.remote.event_loop import CLOSED, LoopThread
from rabbet._backends.remote.request import Request
from rabbet._backends.remote.response import ResponseReader, Stopped
from rabbet._backends.remote.tokens import count_tokens, label_logprobs
from rabbet._core.errors import BackendError, ModelError, RabbetError, SchemaError
from rabbet._core.events import Dropped, Finish, Usage

_CANCELLED = Finish("cancelled", Usage())


class RemoteBackend:
    def __init__(self, address: Address, name: str | None, timeout: float, overrides: Mapping[str, Any]) -> None:
        self._connection = connection = Connection(address, timeout)
        self._loop = LoopThread(connection)
        # The thread must also end when a model is merely dropped, so nothing that runs on it refers to this object.
        self.close = weakref.finalize(self, self._loop.close)
        try:
            self._server = self._loop.wait(partial(discover, connection, name, overrides))
        except BaseException as error:
            self.close()
            if isinstance(error, RabbetError):
                raise ModelError(str(error)) from None
            raise
        self.capabilities = self._server.capabilities
        # Schemas by route, so that a batch asks only once.
        self._refused: defaultdict[str, weakref.WeakSet[object]] = defaultdict(weakref.WeakSet)

    def identity(self) -> str:
        return self._server.model

    def start(self, turn: Turn, queue: EventQueue) -> None:
        """Does not wait for the server, so what that refuses arrives in the queue."""
        try:
            turn, dropped = self._fit(turn, queue)
        except CancelledError:
            queue.put(_CANCELLED)
            return
        request = Request(turn, self._server).for_reply()
        # A refusal may be the tools' fault. A salt shares nothing, not even the time that it saves.
        refused = weakref.WeakSet() if turn.tools or turn.options.cache_salt else self._refused[request.route]
        if request.schema in refused and not turn.options.close_on_length:
            raise SchemaError("the server has refused this schema")
        new_reader = partial(ResponseReader, turn, self._server, queue, dropped)
        future = self._loop.submit(partial(_generate, self._connection, request, new_reader, refused), queue)
        future.add_done_callback(partial(_conclude, queue, self._loop))

    def score(self, turn: Turn, labels: Sequence[str]) -> list[float]:
        turn, _ = self._fit(turn, EventQueue())
        return self._loop.wait(partial(label_logprobs, self._connection, self._server, turn, labels))

    def count_tokens(self, turn: Turn, queue: EventQueue | None = None) -> int:
        return self._loop.wait(partial(count_tokens, self._connection, self._server, turn), queue)

    def encode(self, inputs: Inputs) -> Start:
        encoding.check_support(self._server, inputs)
        work = partial(encoding.encode, self._connection, self._server, inputs)
        return lambda: then(self._loop.submit(work, None), lambda outputs: outputs)

    def write_cache(self, turn: Turn, file: BinaryIO) -> None:
        """The cache is the server's."""

    def read_cache(self, file: BinaryIO) -> None:
        """The cache is the server's."""

    def warm_up(self) -> None:
        """Loading has made the connection."""

    def inspect(self) -> Report:
        facts = {"URL": self._connection.address.url, "Model": self._server.model}
        for name, value in asdict(self.capabilities).items():
            facts[name.capitalize()] = ("no", "yes")[value] if isinstance(value, bool) else str(value or "unknown")
        facts["Adapters"] = ", ".join(self.capabilities.adapters) or "none"
        return Report(facts)

    def _fit(self, turn: Turn, queue: EventQueue) -> tuple[Turn, Dropped]:
        if turn.overflow != "drop_turns" or "overflow" in self._server.profile.fields:
            return turn, Dropped()
        if not (context := self.capabilities.context):
            raise self._server.refusal('overflow="drop_turns", since the size of its context is unknown')
        return drop_turns(turn, context, partial(self.count_tokens, queue=queue))


def _conclude(queue: EventQueue, loop: LoopThread, future: Future[Finish]) -> None:
    try:
        queue.put(future.result())
    except CancelledError:
        queue.put(BackendError(CLOSED) if loop.closed and not queue.cancelled else _CANCELLED)
    except Exception as error:
        queue.put(error)


async def _generate(
    connection: Connection, request: Request, new_reader: Callable[[], ResponseReader], refused: MutableSet[object]
) -> Finish:
    """Retries until a reply begins. After that a failure is final, since its events cannot be taken back."""
    backoff, address = Backoff(connection.timeout), connection.address
    while True:
        reader = new_reader()
        try:
            return await _read(connection, request, reader)
        except ServerError as error:
            if reader.posted:
                cause = address.quote(error.message)
                raise BackendError(f"{address.url} failed part of the way through the reply: {cause}") from None
            if request.is_ollama and (overflow := await ollama.overflow(connection, request.body, error)):
                raise overflow from None
            if request.adjust(error):
                continue
            if request.blames_schema(error):
                if error.names_schema:
                    refused.add(request.schema)
                raise SchemaError(f"{address.url} refuses the schema: {address.quote(error.message)}") from None
            if not await backoff.wait(error):
                raise


async def _read(connection: Connection, request: Request, reader: ResponseReader) -> Finish:
    route, body = request.route, request.body
    if request.is_ollama:
        route, body = ollama.ROUTE, ollama.native_request(body)
    try:
        with suppress(Stopped):
            await connection.stream(route, body, reader.take)
    except BackendError:
        if reader.ending is None:  # or else only the count of tokens is lost
            raise
    finish = reader.finish()
    counted = finish.usage.prompt_tokens
    if reader.may_truncate and "messages" in body and await ollama.was_truncated(connection, route, body, counted):
        raise await ollama.estimated_overflow(connection, body, counted)
    return finish
