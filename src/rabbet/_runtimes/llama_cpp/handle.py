"""A C pointer that callers' threads use while another may be closing the model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rabbet._core.errors import BackendError


class Handle:
    def __init__(self, pointer: object) -> None:
        self._pointer = pointer
        self._users = 0
        self._idle = threading.Condition()

    def check_open(self) -> None:
        if not self._pointer:
            raise BackendError("the model is closed")

    @contextmanager
    def in_use(self) -> Iterator[object]:
        with self._idle:
            self.check_open()
            pointer = self._pointer
            self._users += 1
        try:
            yield pointer
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    def withdraw(self) -> object:
        """Refuses new users and waits for the rest. The first call gets the pointer to free, and later ones None."""
        with self._idle:
            pointer, self._pointer = self._pointer, None
            self._idle.wait_for(lambda: not self._users)
        return pointer
