"""Carries one reply's events from the thread that makes them to a reader, who may be a thread or a coroutine."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from rabbet._events import Event, Finish


class Mailbox:
    """Unbounded, so that a slow reader stalls nobody. A reply is never longer than the context."""

    def __init__(self, *, prompt: bool = True, on_end: Callable[[], None] | None = None) -> None:
        """Unless it is `prompt`, all is delivered at the end: each waking of the reader takes a core from the model."""
        self._prompt = prompt
        self._on_end = on_end  # called once, on the writer's thread, when the last item can be read
        self._held: list[Event | Exception] = []
        self._items: SimpleQueue[Event | Exception] = SimpleQueue()
        self._waiter: asyncio.Future[None] | None = None
        self._stop: Callable[[], None] | None = None
        self.cancelled = False

    def put(self, item: Event | Exception) -> None:
        last = isinstance(item, Finish | Exception)
        if not (self._prompt or last):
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
