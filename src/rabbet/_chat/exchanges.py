"""Takes many exchanges to their ends at once, without a thread for each.

An exchange rests while the model writes, and reads the events when the last has come. So no thread wakes for a token,
which would take a core from the model.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue

from rabbet._backends.backend import Backend, Turn
from rabbet._chat.exchange import Exchange
from rabbet._chat.reply import Reply
from rabbet._chat.steps import Wait, wait_out
from rabbet._chat.toolbox import Toolbox
from rabbet._events import Event

Outcome = Reply | BaseException


class Exchanges:
    """They run on the caller's thread, but for those that may block for long, which share `size` others."""

    def __init__(self, backend: Backend, toolbox: Toolbox, known: int, size: int) -> None:
        self._known = known  # messages that all turns begin with
        self._backend = backend
        self._toolbox = toolbox
        self._runs: dict[int, _Run] = {}
        self._news: SimpleQueue[tuple[int, Outcome | None]] = SimpleQueue()  # None: the model has finished writing
        self._threads = ThreadPoolExecutor(size, "rabbet-row")

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, key: int, turn: Turn) -> None:
        self._runs[key] = _Run(self._backend, turn, self._toolbox, self._known, partial(self._news.put, (key, None)))
        if (outcome := self._go_on(key)) is not None:
            self._news.put((key, outcome))

    def take(self, *, wait: bool) -> tuple[int, Outcome] | None:
        """Whichever ends next."""
        while self._runs and (wait or not self._news.empty()):
            key, outcome = self._news.get()
            if outcome is None and (outcome := self._go_on(key)) is None:
                continue
            del self._runs[key]
            return key, outcome
        return None

    def close(self) -> None:
        """Stops the work, and does not wait for a tool that is running."""
        for run in self._runs.values():
            run.exchange.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _go_on(self, key: int) -> Outcome | None:
        run = self._runs[key]
        if run.may_block:
            self._threads.submit(copy_context().run, self._go_on_aside, key, run)
            return None
        try:
            return run.advance()
        except Exception as error:
            return error

    def _go_on_aside(self, key: int, run: "_Run") -> None:
        try:
            outcome: Outcome | None = run.advance()
        except BaseException as error:  # even a tool's `sys.exit` is for the caller's thread to raise
            outcome = error
        if outcome is not None:
            self._news.put((key, outcome))


class _Run:
    def __init__(
        self, backend: Backend, turn: Turn, toolbox: Toolbox, known: int, on_written: Callable[[], None]
    ) -> None:
        # Functions run, images are encoded, and a server may be asked how much of the history fits.
        self.may_block = bool(toolbox.functions) or turn.overflow != "error" or any(m.images for m in turn.messages)
        self.exchange = Exchange(backend, turn, toolbox, known, lambda *_: None)
        self.exchange.reads_values = self.exchange.reads_early = False
        self.exchange.on_written = on_written
        self._steps = self.exchange.steps()
        self._step: Event | Wait | None = None
        self._advancing = threading.Lock()  # the model may finish before the thread that started it has let go

    def advance(self) -> Reply | None:
        """Goes on until there is a reply, or until the model begins to write."""
        with self._advancing:
            steps, begun = self._steps, self.exchange.generations
            step = self._step or next(steps, None)
            while step is not None and self.exchange.generations == begun:
                step = wait_out(steps, step) if isinstance(step, Wait) else next(steps, None)
            self._step = step
            return self.exchange.reply
