"""The one thread on which all of a model's requests wait."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar, cast

from rabbet._backends.backend import EventQueue
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.errors import ServerError
from rabbet._core.errors import BackendError, RabbetError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

CLOSED = "the model is closed"


class LoopThread:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.closed = False
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._futures: set[Future[Any]] = set()
        self._lock = threading.RLock()  # the garbage collector may close a model on a thread that holds it
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="rabbet-remote", daemon=True)
        self._thread.start()

    def submit(self, work: Work[T], queue: EventQueue | None) -> Future[T]:
        """Cancelling the future or the queue cancels the work. So does `close`."""
        if os.getpid() != self._process:
            raise BackendError("a model does not survive a fork: load it in the process that uses it")
        with self._lock:
            if self.closed:
                raise BackendError(CLOSED)
            self._futures.add(future := asyncio.run_coroutine_threadsafe(self._translated(work), self._loop))
        future.add_done_callback(self._futures.discard)
        if queue:
            queue.on_cancel(cast(Callable[[], None], future.cancel))
        return future

    def wait(self, work: Work[T], queue: EventQueue | None = None) -> T:
        """Raises `CancelledError` if the queue's reader gives up."""
        future = self.submit(work, queue)
        try:
            return future.result()
        except CancelledError:
            if self.closed:
                raise BackendError(CLOSED) from None
            raise
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self.closed = True
        for future in self._futures.copy():
            future.cancel()
        self._loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(5)  # a host's look-up cannot be cancelled, and is not worth waiting for

    async def _translated(self, work: Work[T]) -> T:
        """The error is raised anew, so that it holds no link to one that may quote the key."""
        try:
            return await work()
        except ServerError as error:
            failure = error.translate(self._connection.address)
        except RabbetError as error:
            failure, error.__context__ = error, None
        except (LookupError, TypeError, ValueError):
            failure = BackendError(f"{self._connection.address.url} gave an answer of an unexpected shape")
        raise failure

    def _run(self) -> None:
        async def serve() -> None:
            await self._stop.wait()
            await self._connection.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())
