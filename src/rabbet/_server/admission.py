"""Bounds the requests, bytes and threads that the server holds, with a fair share for each client."""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from rabbet._server.api import HttpError
from rabbet._server.settings import MAX_BODY, Settings

P = ParamSpec("P")
T = TypeVar("T")

_THREADS_EACH = 4  # that a client has running at once, since each competes for the interpreter's lock
_worker: ContextVar["_Worker | None"] = ContextVar("worker", default=None)


class Admission:
    """Used on the event loop alone. Which of the admitted requests run is for the engine to decide."""

    def __init__(self, settings: Settings) -> None:
        self.uploads = Quota(settings.queue * MAX_BODY, "the server is receiving too many bodies")
        self.requests = Quota(settings.queue, f"the server's queue of {settings.queue} requests is full")
        # On loopback without several keys, one client may stand for many, whose requests must not wait for each other.
        self._threads = settings.queue if settings.loopback and len(settings.api_keys) < 2 else _THREADS_EACH
        self._permits: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()  # by client

    @asynccontextmanager
    async def admit(self, client: str) -> AsyncIterator[None]:
        """Within it, `asyncio.to_thread` uses a thread of this request's own, if the loop has a `RequestExecutor`."""
        self.requests.take(client, 1)
        worker = _Worker(self._permits.setdefault(client, threading.Semaphore(self._threads)))
        token = _worker.set(worker)
        try:
            yield
        finally:
            _worker.reset(token)
            try:
                await worker.close()
            finally:
                self.requests.release(client, 1)


class Quota:
    """Of requests or bytes.

    One client may take all of `limit`. Nothing is taken back from it, so a client with less than an equal share
    overdraws instead, up to `limit` again. Whoever has more gets nothing new until the total is back under the limit.
    """

    def __init__(self, limit: int, when_full: str) -> None:
        self.held: Counter[str] = Counter()  # by client
        self._limit = limit
        self._message = f"{when_full}: try again shortly"

    def take(self, client: str, amount: int) -> None:
        share = self._limit / (len(self.held) + (client not in self.held))
        if self.held.total() + amount > self._limit * (2 if self.held[client] < share else 1):
            raise HttpError(429, self._message, "queue_full", headers={"Retry-After": "1"})
        if amount:
            self.held[client] += amount

    def release(self, client: str, amount: int) -> None:
        self.held[client] -= amount
        if not self.held[client]:
            del self.held[client]


class RequestExecutor(ThreadPoolExecutor):
    """The library knows no server, and gives its slow work to the loop's default executor."""

    def submit(self, work: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        if worker := _worker.get():
            return worker.submit(partial(work, *arguments, **keywords))
        return super().submit(work, *arguments, **keywords)


class _Worker:
    """One request's thread, which parses its body, renders its prompts and compiles its grammars."""

    def __init__(self, permits: threading.Semaphore) -> None:
        self._permits = permits
        self._pool: ThreadPoolExecutor | None = None  # a short query needs none
        self._futures: set[Future[Any]] = set()  # those that are not done
        self._closed = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self._closed:
            raise RuntimeError("the request has ended")
        self._pool = self._pool or ThreadPoolExecutor(1, "rabbet-request")
        self._futures.add(future := self._pool.submit(self._run, work))
        future.add_done_callback(self._futures.discard)
        return future

    async def close(self) -> None:
        """Waits for work that has begun, which cannot be stopped."""
        self._closed = True
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            await asyncio.gather(*map(asyncio.wrap_future, self._futures.copy()), return_exceptions=True)

    def _run(self, work: Callable[[], T]) -> T:
        with self._permits:
            if self._closed:
                raise CancelledError
            return work()
