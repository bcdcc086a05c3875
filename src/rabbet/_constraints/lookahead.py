"""Tries draft tokens and finds forced ones ahead of a reply, without committing to them."""

import re
from typing import NamedTuple

from rabbet._constraints.guard import Guard, Violation
from rabbet._constraints.matcher import Matcher

_JSON_START = re.compile(rb'\s*[-\d"\[{tfn]')


class Fence(NamedTuple):
    """A Markdown code fence that may come before a JSON answer."""

    written: bytes  # of it so far
    text: bytes


class Lookahead:
    """Without a matcher, any token is allowed. `guard` is that of a JSON value that the tokens spell verbatim.

    `translated` is whether they spell one in another notation.
    """

    def __init__(
        self, matcher: Matcher | None, guard: Guard | None, *, translated: bool = False, fence: Fence | None = None
    ) -> None:
        self._fence = fence
        self._translated = translated
        self.taken = 0  # tokens given to the matcher, which has to be rolled back even if they made it fail
        self._matcher = matcher
        self._guard = guard

    @property
    def finished(self) -> bool:
        return bool(self._matcher and self._matcher.finished)

    def likely_text(self) -> bytes:
        """Text that is likely to come next, however the model splits it."""
        if self._guard and self._fence and self._fence.written:
            return self._fence.text[len(self._fence.written) :] + self._guard.likely
        return self._guard.likely if self._guard else self._matcher.forced_text() if self._matcher else b""

    def forced(self) -> list[int]:
        """In a value only keys are forced: the model is asked for the rest, so that a refusal is seen and reported."""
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
        if self._fence and self._fence.text.startswith(written := (self._fence.written + text).lstrip()):
            self._fence = self._fence._replace(written=written)
        elif self._fence and not _JSON_START.match(text):
            self._fence = self._guard = None
        elif self._guard:
            self._fence, after = None, self._guard.feed(text.replace(b"\xff", b""))
            if isinstance(after, Violation):
                return False
            self._guard = None if after.complete else after
        self.taken += len(tokens)
        return self._matcher.consume(tokens)
