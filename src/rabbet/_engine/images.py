"""Images in a sequence of tokens. Each cell that one fills is a negative number, made from the image's digest."""

from typing import Protocol


class ImageChunk(Protocol):
    """An image, or a tile of one, that the runtime reads as a whole."""

    @property
    def digest(self) -> bytes: ...

    @property
    def cells(self) -> int: ...

    @property
    def positions(self) -> int:
        """Fewer than `cells` for a model that gives an image positions in two dimensions (M-RoPE)."""

    def encode(self) -> None:
        """Does the slow part ahead of reading, from any thread. Only the first call costs anything."""


def placeholder_tokens(picture: ImageChunk) -> list[int]:
    """Even numbers for the cells that take a position, and odd ones for the rest."""
    first = -2 * int.from_bytes(picture.digest[:7]) - 2
    return [first] * picture.positions + [first + 1] * (picture.cells - picture.positions)


def takes_no_position(token: int) -> bool:
    return token < 0 and token % 2 == 1
