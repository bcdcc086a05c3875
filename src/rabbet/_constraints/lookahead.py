"""Tries tokens ahead of a reply."""

import re
from typing import NamedTuple

from rabbet._constraints.guard import Guard, Violation
from rabbet._constraints.matcher import Matcher

_JSON_START = re.compile(rb'\s*[-\d"\[{tfn]')


class Lead(NamedTuple):
    """What stands before an answer that is likely to begin."""

    written: bytes
    fence: bytes  # that it may become


class Lookahead:
    """Without a matcher, anything goes. `guard` is that of a JSON value which the tokens spell verbatim.

    `translated` is whether they spell one in another notation.
    """

    def __init__(
        self, matcher: Matcher | None, guard: Guard | None, *, translated: bool = False, lead: Lead | None = None
    ) -> None:
        self._lead = lead
        self._translated = translated
        self.taken = 0
        self.moved = False  # also if the matcher broke on the way
        self._matcher = matcher
        self._guard = guard

    @property
    def finished(self) -> bool:
        return bool(self._matcher and self._matcher.finished)

    def due(self) -> bytes:
        """Text that is likely to come next, however the model splits it."""
        if self._guard and self._lead and self._lead.written:
            return self._lead.fence[len(self._lead.written) :] + self._guard.likely
        return self._guard.likely if self._guard else self._matcher.forced_text() if self._matcher else b""

    def forced(self) -> list[int]:
        """In a value the model has the last word even where it has no choice, so that a cut is never silent."""
        if not (self._matcher and self._guard):
            return self._matcher.forced() if self._matcher and not self._translated else []
        tokens = self._matcher.vocabulary.encode(certain) if (certain := self._guard.certain) else []
        return tokens[: self._matcher.allows(tokens)] if tokens else []

    def take(self, token: int) -> bool:
        """False if the token cannot come next."""
        return not self._matcher or (bool(self._matcher.allows([token])) and self._consume([token]))

    def take_forced(self) -> list[int]:
        taken: list[int] = []
        while not self.finished and (forced := self.forced()) and self._consume(forced):
            taken += forced
        return taken

    def _consume(self, tokens: list[int]) -> bool:
        assert self._matcher
        pieces = map(self._matcher.vocabulary.pieces.__getitem__, tokens)
        text = b"".join(piece if isinstance(piece, bytes) else b"\xff" for piece in pieces)
        if self._lead and self._lead.fence.startswith(written := (self._lead.written + text).lstrip()):
            self._lead = self._lead._replace(written=written)
        elif self._lead and not _JSON_START.match(text):
            self._lead = self._guard = None
        elif self._guard:
            self._lead, after = None, self._guard.feed(text.replace(b"\xff", b""))
            if isinstance(after, Violation):
                return False
            self._guard = None if after.complete else after
        self.moved, self.taken = True, self.taken + len(tokens)
        return self._matcher.consume(tokens)
