"""Lets one generator serve plain and async callers: it yields a `Wait` where it would block, and a `Stream` waits."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from rabbet._core.events import Event

T = TypeVar("T")


@dataclass(frozen=True)
class Wait:
    blocking: Callable[[], Any]
    awaiting: Callable[[], Awaitable[Any]]


Steps = Generator[Event | Wait, Any, T]


def in_thread(work: Callable[[], T]) -> Steps[T]:
    """Work that is too slow for an event loop."""
    result: T = yield Wait(work, lambda: asyncio.to_thread(work))
    return result


def called(function: Callable[[], Any]) -> Steps[Any]:
    """What a plain or async function of the caller's returns."""

    def guarded() -> Any:
        try:
            return function()
        except StopIteration as error:  # neither a future nor a generator can carry it
            raise RuntimeError("the function raised StopIteration") from error

    result = yield from in_thread(guarded)
    return (yield Wait(lambda: _wait_for(result), lambda: result)) if inspect.isawaitable(result) else result


class CallerLoop:
    """The event loop of an async caller whose work runs on other threads. The caller's coroutines belong on it."""

    def __init__(self) -> None:
        self._futures: set[Future[Any]] = set()
        self._cancelled = False

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """For all that runs in the current context."""
        self._loop = loop
        _caller_loop.set(self)

    def wait_for(self, awaitable: Awaitable[T]) -> T:
        with self.running(awaitable) as future:
            return future.result()

    @contextmanager
    def running(self, awaitable: Awaitable[T]) -> Iterator[Future[T]]:
        self._futures.add(future := asyncio.run_coroutine_threadsafe(_awaited(awaitable), self._loop))
        try:
            if self._cancelled:
                future.cancel()
            yield future
        except CancelledError:
            raise asyncio.CancelledError from None  # which is not taken for the coroutine's own failure
        finally:
            future.cancel()
            self._futures.discard(future)

    def cancel(self) -> None:
        self._cancelled = True
        for future in self._futures.copy():
            future.cancel()


_caller_loop: ContextVar[CallerLoop | None] = ContextVar("caller_loop", default=None)


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


def _wait_for(awaitable: Awaitable[T]) -> T:
    def on_a_new_loop() -> T:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # leaves the thread's current loop alone
            return runner.run(_awaited(awaitable))

    if not _in_event_loop():
        return caller.wait_for(awaitable) if (caller := _caller_loop.get()) else on_a_new_loop()
    pool = ThreadPoolExecutor(1)
    future = pool.submit(copy_context().run, on_a_new_loop)
    pool.shutdown(wait=False)  # or Ctrl-C would wait for the function
    return future.result()


def _in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
