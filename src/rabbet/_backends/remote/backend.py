"""The `Backend` on a server."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import asdict
from functools import partial
from typing import Any, BinaryIO, TypeVar

from rabbet._backends.backend import EventQueue, Report, Turn
from rabbet._backends.overflow import drop_turns
from rabbet._backends.remote.address import Address
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.discovery import discover
from rabbet._backends.remote.errors import ServerError
from rabbet._backends.remote.generation import generate
from rabbet._backends.remote.loop import CLOSED, Loop, Work, stopper
from rabbet._backends.remote.reader import Reader
from rabbet._backends.remote.request import Request
from rabbet._backends.remote.tokens import count_tokens, label_logprobs
from rabbet._core.errors import BackendError, ModelError, RabbetError, SchemaError
from rabbet._core.events import Dropped, Finish, Usage

T = TypeVar("T")

_CANCELLED = Finish("cancelled", Usage())


class RemoteBackend:
    def __init__(self, address: Address, name: str | None, timeout: float, overrides: Mapping[str, Any]) -> None:
        self._connection = connection = Connection(address, timeout)
        self._loop = Loop(connection.close)
        # The thread must also end when a model is merely dropped, so nothing that runs on it refers to this object.
        self.close = weakref.finalize(self, self._loop.close)
        try:
            self._server = self._wait(partial(discover, connection, name, overrides))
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
        schema = turn.schema.compiled if turn.schema and request.has_schema else None
        # A refusal may be the tools' fault. A salt shares nothing, not even the time that it saves.
        refused = weakref.WeakSet() if turn.tools or turn.options.cache_salt else self._refused[request.route]
        if schema in refused and not turn.options.close_on_length:
            raise SchemaError("the server has refused this schema")
        on_refusal = partial(refused.add, schema)
        new_reader = partial(Reader, turn, self._server, queue, dropped)
        work = partial(generate, self._connection, request, new_reader, on_refusal)
        job = self._loop.submit(partial(_translated, work, self._connection.address))
        job.add_done_callback(partial(_conclude, queue, self._loop))
        queue.on_cancel(stopper(job))

    def score(self, turn: Turn, labels: Sequence[str]) -> list[float]:
        turn, _ = self._fit(turn, EventQueue())
        return self._wait(partial(label_logprobs, self._connection, self._server, turn, labels))

    def count_tokens(self, turn: Turn, queue: EventQueue | None = None) -> int:
        return self._wait(partial(count_tokens, self._connection, self._server, turn), queue)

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
        return Report(facts)

    def _fit(self, turn: Turn, queue: EventQueue) -> tuple[Turn, Dropped]:
        if turn.overflow != "drop_turns" or "overflow" in self._server.profile.fields:
            return turn, Dropped()
        if not (context := self.capabilities.context):
            raise self._server.refusal('overflow="drop_turns", since the size of its context is unknown')
        return drop_turns(turn, context, partial(self.count_tokens, queue=queue))

    def _wait(self, work: Work[T], queue: EventQueue | None = None) -> T:
        return self._loop.wait(partial(_translated, work, self._connection.address), queue)


async def _translated(work: Work[T], address: Address) -> T:
    """The error is raised anew, so that it holds no link to one that may quote the key."""
    try:
        return await work()
    except ServerError as complaint:
        failure = complaint.error(address)
    except RabbetError as error:
        failure, error.__context__ = error, None
    except (LookupError, TypeError, ValueError):
        failure = BackendError(f"{address.url} gave an answer of an unexpected shape")
    raise failure


def _conclude(queue: EventQueue, loop: Loop, job: Future[Finish]) -> None:
    try:
        queue.put(job.result())
    except CancelledError:
        queue.put(BackendError(CLOSED) if loop.closed and not queue.cancelled else _CANCELLED)
    except Exception as error:
        queue.put(error)
