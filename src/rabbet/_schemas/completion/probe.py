"""Asks a grammar what may follow a text, within a budget of work."""

from collections.abc import Callable
from typing import TypeVar

from rabbet._constraints.matcher import BYTES, common_prefix_length

T = TypeVar("T")


class Exhausted(Exception):
    """The search has done all the work that it may."""


class Probe:
    """One matcher, which is moved from text to text. Work is counted, not timed, so that results are repeatable."""

    def __init__(self, rule: str) -> None:
        self._grammar = f"start: {rule}"
        self._matcher = BYTES.start(self._grammar)
        self.base = b""  # the answer so far
        self._added = b""
        self.work_left = 0

    def spend(self, work: int) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise Exhausted

    def start_at(self, base: bytes) -> bool:
        """False if the grammar refuses the text."""
        moved = not self._matcher.error and self._move(self.base + self._added, base)
        if not moved:  # a matcher's failure is permanent, and may have come in an earlier search
            self._matcher = BYTES.start(self._grammar)
            moved = self._move(b"", base)
        self.base, self._added = base if moved else b"", b""
        return moved

    def move_to(self, added: bytes) -> None:
        """Moves the matcher to the base and this text, which the grammar has allowed."""
        moved = self._move(self._added, added)
        self._added = added
        if not moved:  # llguidance has reached a limit of its own
            raise Exhausted

    def allows(self, more: bytes) -> bool:
        allowed = self._matcher.allows(more)
        self.spend(1 + allowed // 4)
        return allowed == len(more)

    def allows_end(self, more: bytes) -> bool:
        """Whether the answer could end with `more`, which must itself be allowed."""
        return self._after(more, lambda: self._matcher.accepting)

    def next_bytes(self, more: bytes) -> bytes:
        """What could follow `more`, which must itself be allowed."""
        return self._after(more, lambda: bytes(self._matcher.mask()[:256].nonzero()[0].tolist()))

    def _after(self, more: bytes, ask: Callable[[], T]) -> T:
        self.spend(20 + len(more) // 2)
        here = self._added
        self.move_to(here + more)
        answer = ask()
        self.move_to(here)
        return answer

    def _move(self, old: bytes, new: bytes) -> bool:
        kept = common_prefix_length(old, new)
        went_back = kept == len(old) or self._matcher.rollback(len(old) - kept)
        return went_back and (kept == len(new) or self._matcher.consume(new[kept:]))
