"""Repairs the near misses in JSON while it streams, holding back only the text that may yet be edited."""

from rabbet._constraints.guard import Violation
from rabbet._schemas.guards.tracker import Edit, Tracker
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.shapes import Shape


class Repairer:
    """The text must be one that the shape's grammar and guards allow. `begun` is a prefix that is not repaired."""

    def __init__(self, shape: Shape, passages: Passages | None = None, begun: bytes = b"") -> None:
        tracker = Tracker(shape).quoting(passages).feed(begun)
        self._tracker = None if isinstance(tracker, Violation) else tracker
        self._held = bytearray()
        self._done = len(begun)  # the offset of what is held
        self._edits: list[Edit] = []

    def feed(self, text: str) -> str:
        self._held += (data := text.encode())
        self._track(data)
        return self._release(self._tracker.settled if self._tracker and not self._tracker.complete else None)

    def finish(self, *, whole: bool = True) -> str:
        """Only the end of a whole text completes a bare number. A stop string may have cut one to `-` or `1e`."""
        self._track(b" " if whole and self._tracker and self._tracker.tail[-1:].isdigit() else b"")
        return self._release(None)

    def _track(self, data: bytes) -> None:
        after = self._tracker.feed(data) if self._tracker else None
        self._tracker = after if isinstance(after, Tracker) else None
        self._edits += [edit for edit in self._tracker.edits if edit.start >= self._done] if self._tracker else []

    def _release(self, settled: int | None) -> str:
        end = self._done + len(self._held)
        limit, parts, at = end if settled is None else settled, [], self._done
        while self._edits and self._edits[0].start < limit:
            if self._edits[0].end > end and settled is not None:  # a `null` is known by its first letter
                limit = self._edits[0].start
                break
            edit = self._edits.pop(0)
            parts += [bytes(self._held[at - self._done : edit.start - self._done]), edit.text]
            at = edit.end
        limit = max(limit, at)
        parts.append(bytes(self._held[at - self._done : limit - self._done]))
        del self._held[: limit - self._done]
        self._done = limit
        return b"".join(parts).decode()


def repaired(shape: Shape, text: str) -> str:
    repairer = Repairer(shape)
    return repairer.feed(text) + repairer.finish()
