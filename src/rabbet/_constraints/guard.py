"""The interfaces of guards and completers, which constrain a value beyond its grammar. Offsets count its bytes."""

from dataclasses import dataclass, field
from typing import Protocol

from rabbet._constraints.matcher import Mask, Matchers


class Restriction(Protocol):
    """Narrows the mask while a key or value is written again, so that the model cannot repeat its mistake."""

    def mask(self, matchers: Matchers, guard: "Guard", *, first: bool, verbatim: bool) -> Mask | None:
        """`first` is true at the position that the decoder rolled back to. None once the key or value is over."""


@dataclass
class Violation(Exception):
    """A guard returns it, though it may raise it inside itself to stop a scan."""

    start: int  # of the key or value that is at fault, which is written again
    message: str
    # True if only the last byte is at fault, as a digit too many is. Another token is then picked in its place.
    last_byte: bool = False
    restriction: Restriction | None = field(default=None, compare=False)


class Guard(Protocol):
    """Enforces what a grammar cannot say, on text that the grammar allows. Immutable, so a rollback costs nothing."""

    @property
    def settled(self) -> int:
        """No violation will ever start before this, so the text up to here can be streamed."""

    @property
    def complete(self) -> bool:
        """The value is over, and whatever else is fed is ignored."""

    @property
    def in_string(self) -> bool:
        """Whether a string value is open. A key is none."""

    @property
    def content(self) -> int:
        """Grows with each byte that carries information, which whitespace and colons do not."""

    @property
    def likely(self) -> bytes:
        """The text that the schema and the layout so far suggest, up to the next free value."""

    @property
    def certain(self) -> bytes:
        """Text that every valid value has next, however else it could be spelled."""

    @property
    def overruled(self) -> tuple[str, ...]:
        """JSON Pointers to the values that are not what the model wanted."""

    def feed(self, text: bytes) -> "Guard | Violation": ...

    def note_refusal(self, wanted: bytes, *, lagging: bool) -> "Guard":
        """The mask refused `wanted` here. `lagging` if the model has written markup that the guard has not been fed."""

    def end(self) -> Violation | None:
        """The answer is over. Only that completes a bare number."""


@dataclass(frozen=True)
class Completion:
    text: bytes  # completes the answer to a valid value
    paths: tuple[str, ...]  # JSON Pointers to what it cuts short or fills in


class Completer(Protocol):
    """Belongs to one reply, whose texts mostly extend one another."""

    def complete(self, begun: bytes) -> Completion | None: ...
