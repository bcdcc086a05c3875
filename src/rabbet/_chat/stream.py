"""`Stream`: steps a turn loop each time that the caller asks for an event."""

from typing import Generic, Self

from rabbet._chat.drivers import anext_event, next_event
from rabbet._chat.reply import Reply, T
from rabbet._chat.turn_loop import TurnLoop
from rabbet._core.errors import BackendError
from rabbet._core.events import Event


class Stream(Generic[T]):
    """A reply's events, for `for` or `async for`. The last is a `Finish`.

    Work starts with the first read. It stops if the stream is cancelled or dropped, or its `with` block is left.
    """

    def __init__(self, loop: TurnLoop) -> None:
        self.turn_loop = loop
        self._steps = loop.steps()

    @property
    def reply(self) -> Reply[T]:
        """The whole reply. Waits for the events that have not been read."""
        for _ in self.reply_only():
            pass
        if self.turn_loop.reply is None:
            raise BackendError("the stream failed or was closed, so it has no reply")
        return self.turn_loop.reply

    def cancel(self) -> None:
        """Stops the work, from any thread, and leaves the chat as it was, but for the calls that have run."""
        self.turn_loop.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := next_event(self._steps)) is None:
            raise StopIteration
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if (event := await anext_event(self._steps)) is None:
            raise StopAsyncIteration
        return event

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
