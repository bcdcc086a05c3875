"""Tries draft tokens and finds forced ones ahead of a reply, without committing to them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rabbet._constraints.guard import Guard, Violation
from rabbet._constraints.matcher import Matcher

_JSON_START = re.compile(rb'\s*[-\d"\[{tfn]')


class Fence(NamedTuple):
    """A Markdown code fence that may come before a JSON answer."""

    written: bytes  # of it so far
    text: bytes


@dataclass(slots=True)
class Lookahead:
    matcher: Matcher | None  # without one, any token is allowed
    guard: Guard | None  # of a JSON value that the tokens spell verbatim
    translated: bool = False  # whether they spell one in another notation
    fence: Fence | None = None
    taken: int = 0  # tokens given to the matcher, which has to be rolled back even if they made it fail

    @property
    def finished(self) -> bool:
        return bool(self.matcher and self.matcher.finished)

    def likely_text(self) -> bytes:
        """Text that is likely to come next, however the model splits it."""
        if self.guard and self.fence and self.fence.written:
            return self.fence.text[len(self.fence.written) :] + self.guard.likely
        return self.guard.likely if self.guard else self.matcher.forced_text() if self.matcher else b""

    def forced(self) -> list[int]:
        """In a value only keys are forced: the model is asked for the rest, so that a refusal is seen and reported."""
        if not (self.matcher and self.guard):
            return self.matcher.forced() if self.matcher and not self.translated else []
        tokens = self.matcher.vocabulary.encode(certain) if (certain := self.guard.certain) else []
        return tokens[: self.matcher.allows(tokens)] if tokens else []

    def take(self, token: int) -> bool:
        """False if the token cannot come next."""
        return not self.matcher or (bool(self.matcher.allows([token])) and self._consume([token]))

    def take_forced(self) -> list[int]:
        taken: list[int] = []
        while not self.finished and (forced := self.forced()) and self._consume(forced):
            taken += forced
        return taken

    def _consume(self, tokens: list[int]) -> bool:
        assert self.matcher
        pieces = map(self.matcher.vocabulary.pieces.__getitem__, tokens)
        text = b"".join(piece if isinstance(piece, bytes) else b"\xff" for piece in pieces)
        if self.fence and self.fence.text.startswith(written := (self.fence.written + text).lstrip()):
            self.fence = self.fence._replace(written=written)
        elif self.fence and not _JSON_START.match(text):
            self.fence = self.guard = None
        elif self.guard:
            self.fence, after = None, self.guard.feed(text.replace(b"\xff", b""))
            if isinstance(after, Violation):
                return False
            self.guard = None if after.complete else after
        self.taken += len(tokens)
        return self.matcher.consume(tokens)
