"""Bounds the requests that the server holds. The engine decides which of them run."""

from collections.abc import Iterator
from contextlib import contextmanager

from rabbet._server.errors import Refusal


class Admission:
    """Used on the event loop alone."""

    def __init__(self, limit: int) -> None:
        self.held = 0
        self._limit = limit

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.held >= self._limit:
            message = f"the server already holds {self._limit} requests: try again shortly"
            raise Refusal(429, message, code="queue_full", headers={"Retry-After": "1"})
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1
