"""Images in a sequence of tokens. Each cell that one fills is a negative number, made from the image's digest."""

from typing import Protocol


class ImageChunk(Protocol):
    """An image, or a tile of one, that the runtime prefills as a whole."""

    @property
    def digest(self) -> bytes: ...

    @property
    def cells(self) -> int: ...

    @property
    def positions(self) -> int:
        """Fewer than `cells` for a model that gives an image positions in two dimensions (M-RoPE)."""

    def encode(self) -> None:
        """Runs the vision encoder ahead of the prefill, from any thread. Only the first call costs anything."""


def placeholder_tokens(image: ImageChunk) -> list[int]:
    """Even numbers for the cells that take a position, and odd ones for the rest."""
    first = -2 * int.from_bytes(image.digest[:7]) - 2
    return [first] * image.positions + [first + 1] * (image.cells - image.positions)


def takes_no_position(token: int) -> bool:
    return token < 0 and token % 2 == 1
