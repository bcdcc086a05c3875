"""Where a JSON text has got to, in the text and in its schema."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

from rabbet._json.pointers import pointer
from rabbet._schemas.guards.log import Log
from rabbet._schemas.shapes import Shape

Expects = Literal["value", "key", "colon", "quote", "mark", "nothing"]
"""A "quote" ends a quoted number or boolean, and a "mark" is a comma or a closing bracket."""


class Frame(NamedTuple):
    """An array or object that is being written."""

    parent: "Frame | None"
    depth: int
    shape: Shape
    keys: Log | None  # None in an array
    step: str | int = -1  # the key or index of the latest member
    member: int | None = None  # where that began, with its comma; None before the first
    kept: bool = False  # whether any member has been more than a `null` that is left out
    lead: bytes | None = None  # the whitespace before the first member

    @property
    def path(self) -> str:
        """Of the latest member, or of an array's first."""
        steps, frame = [0 if self.step == -1 else self.step], self.parent
        while frame:
            steps.append(frame.step)
            frame = frame.parent
        return pointer(reversed(steps))

    def unwritten(self, begun: str) -> Iterator[str]:
        """The named keys that begin so, and may yet be written. The next in order come first, to spare a search."""
        start = self.shape.places.get(self.step, -1) + 1
        following = [key for key in self.shape.order[start : start + 2] if key.startswith(begun)]
        others = (key for key in beginning_with(self.shape.sorted_keys, begun) if key not in following)
        return (key for key in chain(following, others) if not (self.keys and key in self.keys))


def beginning_with(words: list[str], begun: str) -> Iterator[str]:
    """The words must be sorted."""
    for index in range(bisect_left(words, begun), len(words)):
        if not words[index].startswith(begun):
            return
        yield words[index]
