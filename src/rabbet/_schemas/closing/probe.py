"""Asks a grammar what may follow a text."""

from rabbet._constraints.matcher import BYTES


class Exhausted(Exception):  # noqa: N818 - ends a search, and never leaves the package
    """The search has done all the work that it may."""


class Probe:
    """One matcher, which is moved from text to text. It also counts the work, so that results need no clock."""

    def __init__(self, rule: str) -> None:
        self._grammar = f"start: {rule}"
        self._matcher = BYTES.start(self._grammar)
        self.text = b""
        self.work_left = 0

    def spend(self, work: int) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise Exhausted

    def move_to(self, text: bytes) -> bool:
        """False if the grammar refuses the text."""
        kept = shared_length(self.text, text)
        moved = kept == len(self.text) or self._matcher.take_back(len(self.text) - kept)
        moved = moved and (kept == len(text) or self._matcher.consume(text[kept:]))
        if not moved:  # which is for good
            self._matcher, text = BYTES.start(self._grammar), b""
        self.text = text
        return moved

    def allows(self, more: bytes) -> bool:
        allowed = self._matcher.allows(more)
        self.spend(1 + allowed // 4)
        return allowed == len(more)

    def allows_end(self, more: bytes) -> bool:
        return self._matcher.allows([*more, *BYTES.vocabulary.ends]) > len(more)

    def next_bytes(self, more: bytes) -> bytes:
        """What could follow `more`, which must itself be allowed."""
        self.spend(20 + len(more) // 2)
        here = self.text
        allowed = bytes(self._matcher.mask()[:256].nonzero()[0].tolist()) if self.move_to(here + more) else b""
        self.move_to(here)
        return allowed


def shared_length(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return length - ((int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])).bit_length() + 7) // 8
