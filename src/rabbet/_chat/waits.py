"""Lets one generator serve plain and async callers: it yields a `Wait` where it would block, and a `Stream` waits."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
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


def _wait_for(awaitable: Awaitable[T]) -> T:
    async def awaited() -> T:
        return await awaitable

    def on_a_new_loop() -> T:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # leaves the thread's current loop alone
            return runner.run(awaited())

    if not _in_event_loop():
        return on_a_new_loop()
    pool = ThreadPoolExecutor(1)
    future = pool.submit(copy_context().run, on_a_new_loop)
    pool.shutdown(wait=False)  # or Ctrl-C would wait for the function
    return future.result()


def _in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
