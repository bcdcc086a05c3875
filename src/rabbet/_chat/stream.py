"""`Stream`: runs a turn loop to its next event each time that the caller asks for one, and does its waiting."""

from collections.abc import Callable
from typing import Any, Generic, Self

from rabbet._chat.reply import Reply, T
from rabbet._chat.turn_loop import TurnLoop
from rabbet._chat.waits import Wait
from rabbet._core.errors import BackendError
from rabbet._core.events import Event
from rabbet._core.salt import salted


class Stream(Generic[T]):
    """A reply's events, for `for` or `async for`. The last is a `Finish`.

    Work starts with the first read. It stops if the stream is cancelled or dropped, or its `with` block is left.
    """

    def __init__(self, loop: TurnLoop) -> None:
        self.turn_loop = loop
        self._steps = loop.run()

    @property
    def reply(self) -> Reply[T]:
        """The whole reply. Waits for the events that have not been read."""
        self.turn_loop.reply_only = True
        for _ in self:
            pass
        if self.turn_loop.reply is None:
            raise BackendError("the stream failed or was closed, so it has no reply")
        return self.turn_loop.reply

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        step = self.step_after(None)
        while isinstance(step, Wait):
            step = self.step_after(step)
        if step is None:
            raise StopIteration
        return step

    def step_after(self, step: Event | Wait | None) -> Event | Wait | None:
        """Resumes the loop; after a `Wait`, once that has its result. None at the loop's end."""
        try:
            result = step.blocking() if isinstance(step, Wait) else None
        except BaseException as error:  # Ctrl-C too: the loop must get to clean up
            return self._resume(self._steps.throw, error)
        return self._resume(self._steps.send, result)

    def _resume(self, how: Callable[[Any], Event | Wait], value: object) -> Event | Wait | None:
        try:
            with salted(self.turn_loop.turn.options.cache_salt):  # anew, since between steps the thread is the caller's
                return how(value)
        except StopIteration:
            return None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        step = self.step_after(None)
        while isinstance(step, Wait):
            try:
                result = await step.awaiting()
            except BaseException as error:
                step = self._resume(self._steps.throw, error)
            else:
                step = self._resume(self._steps.send, result)
        if step is None:
            raise StopAsyncIteration
        return step

    def cancel(self) -> None:
        """Stops the work, from any thread, and leaves the chat as it was, but for the calls that have run."""
        self.turn_loop.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    # For rabbet's own commands and routes.

    def append_only(self) -> Self:
        """For a reader who passes text on for good: what may yet be retried is held back."""
        self.turn_loop.append_only = True
        return self

    def time_from(self, moment: float) -> None:
        """For a caller whose own wait began earlier, by `time.perf_counter`."""
        self.turn_loop.rounds.asked_at = moment

    def on_behalf_of(self, client: str) -> None:
        """For a caller who serves several, so that each gets a fair share of the model. Before the first read."""
        self.turn_loop.client = client

    def reply_only(self) -> Self:
        """For a reader who has no use for the events as they come."""
        self.turn_loop.reply_only = True
        return self
