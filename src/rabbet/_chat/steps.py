"""Lets one piece of logic serve plain and async callers: it yields what it would wait for, and a driver waits."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from rabbet._events import Event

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


def next_event(steps: Steps[None]) -> Event | None:
    step = next(steps, None)
    while isinstance(step, Wait):
        try:
            result = step.blocking()
        except BaseException as error:  # Ctrl-C too: the steps must get to clean up
            step = _resume(steps.throw, error)
        else:
            step = _resume(steps.send, result)
    return step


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
