"""Tries tokens ahead of a reply."""

from rabbet._constraints.guard import Guard, Objection
from rabbet._constraints.matcher import Matcher


class Scout:
    """Without a matcher, anything goes. `guard` is that of a JSON value which the tokens spell verbatim.

    `translated` is whether they spell one in another notation.
    """

    def __init__(self, matcher: Matcher | None, guard: Guard | None, *, translated: bool = False) -> None:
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
        if self._guard:
            pieces = map(self._matcher.vocabulary.pieces.__getitem__, tokens)
            after = self._guard.feed(b"".join(piece for piece in pieces if isinstance(piece, bytes)))
            if isinstance(after, Objection):
                return False
            self._guard = None if after.complete else after
        self.moved, self.taken = True, self.taken + len(tokens)
        return self._matcher.consume(tokens)
