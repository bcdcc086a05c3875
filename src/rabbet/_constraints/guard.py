"""What steers an answer beside its grammar. Offsets count the answer's bytes."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Objection:
    start: int  # of the key or value that is at fault, which is written again
    message: str
    # True if only the last byte is at fault, as a digit too many is. Another token is then picked in its place.
    last_byte: bool = False


class Guard(Protocol):
    """Enforces what a grammar cannot say, on text that the grammar allows. Immutable, so going back costs nothing."""

    @property
    def settled(self) -> int:
        """No objection will ever start before this, so the text up to here can be streamed."""

    def feed(self, text: bytes) -> "Guard | Objection": ...

    def end(self) -> Objection | None:
        """For a whole answer. Only its end completes a bare number."""


@dataclass(frozen=True)
class Closing:
    text: bytes  # completes the answer to a valid value
    paths: tuple[str, ...]  # JSON Pointers to what it cuts short or fills in


class Closer(Protocol):
    """Belongs to one reply, whose texts mostly extend one another."""

    def close(self, begun: bytes) -> Closing | None: ...
