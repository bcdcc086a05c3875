"""The one thread on which all of a model's requests wait."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from rabbet._backends.backend import EventQueue
from rabbet._core.errors import BackendError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

CLOSED = "the model is closed"


class LoopThread:
    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        self.closed = False
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._futures: set[Future[Any]] = set()
        self._lock = threading.RLock()  # the garbage collector may close a model on a thread that holds it
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(clean_up,), name="rabbet-remote", daemon=True)
        self._thread.start()

    def submit(self, work: Work[T]) -> Future[T]:
        """Cancelling the future cancels the work. So does `close`."""
        if os.getpid() != self._process:
            raise BackendError("a model does not survive a fork: load it in the process that uses it")
        with self._lock:
            if self.closed:
                raise BackendError(CLOSED)
            self._futures.add(future := asyncio.run_coroutine_threadsafe(work(), self._loop))
        future.add_done_callback(self._futures.discard)
        return future

    def wait(self, work: Work[T], queue: EventQueue | None = None) -> T:
        """Raises `CancelledError` if the queue's reader gives up."""
        future = self.submit(work)
        try:
            if queue:
                queue.on_cancel(canceller(future))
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

    def _run(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        async def serve() -> None:
            await self._stop.wait()
            await clean_up()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())


def canceller(future: Future[Any]) -> Callable[[], None]:
    def stop() -> None:
        future.cancel()

    return stop
