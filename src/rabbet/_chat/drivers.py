"""Lets one piece of logic serve plain and async callers: it yields what it would wait for, and a driver waits."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from rabbet._core.events import Event
from rabbet._core.salt import salted

T = TypeVar("T")


@dataclass(frozen=True)
class Wait:
    blocking: Callable[[], Any]
    awaiting: Callable[[], Awaitable[Any]]


Steps = Generator[Event | Wait, Any, T]


def with_salt(steps: Steps[T], salt: str | None) -> Steps[T]:
    """Sets the salt for each step anew. Between them the thread is the caller's, and may not even be the same."""
    resume: Callable[[Any], Event | Wait] = steps.send
    given: object = None
    while True:
        try:
            with salted(salt):
                step = resume(given)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, given = steps.send, (yield step)
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as error:
            resume, given = steps.throw, error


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


def next_event(steps: Steps[None]) -> Event | None:
    step = next(steps, None)
    while isinstance(step, Wait):
        step = wait_out(steps, step)
    return step


def wait_out(steps: Steps[None], wait: Wait) -> Event | Wait | None:
    """Blocks, and gives the step that follows."""
    try:
        result = wait.blocking()
    except BaseException as error:  # Ctrl-C too: the steps must get to clean up
        return _resume(steps.throw, error)
    return _resume(steps.send, result)


async def anext_event(steps: Steps[None]) -> Event | None:
    step = next(steps, None)
    while isinstance(step, Wait):
        try:
            result = await step.awaiting()
        except BaseException as error:
            step = _resume(steps.throw, error)
        else:
            step = _resume(steps.send, result)
    return step


def _resume(how: Callable[[Any], Event | Wait], value: object) -> Event | Wait | None:
    try:
        return how(value)
    except StopIteration:
        return None
