"""What a generating route makes of a request: the library's streams, and how their events are spelled."""

import json
from collections.abc import Iterable, Sequence
from typing import Protocol

from rabbet._chat.stream import Stream
from rabbet._core.errors import RabbetError
from rabbet._core.events import Event
from rabbet._server.errors import Json


class Job(Protocol):
    @property
    def streams(self) -> Sequence[Stream]:
        """One for each choice, not yet started."""

    @property
    def choices(self) -> int:
        """How many streams in a row answer one prompt."""

    @property
    def streamed(self) -> bool: ...

    def whole(self) -> Json:
        """The response that is not streamed, once all streams have ended."""

    def opening(self) -> Iterable[str]: ...

    def frames(self, index: int, event: Event) -> Iterable[str]:
        """For an event of the stream at `index`. By its `Finish`, that stream has its reply."""

    def closing(self) -> Iterable[str]: ...

    def failing(self, error: Exception) -> Iterable[str]:
        """In place of `closing`. The error is a `ClientDisconnect` if the client has hung up."""

    def restate(self, error: RabbetError) -> RabbetError:
        """An error that a stream raised, naming the field as this route's clients spell it."""


def frame(payload: Json, event: str | None = None) -> str:
    """A server-sent event."""
    data = f"data: {json.dumps(payload)}\n\n"
    return f"event: {event}\n{data}" if event else data
