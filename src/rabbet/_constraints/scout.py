"""Tries tokens ahead of a reply."""

from rabbet._constraints.matcher import Matcher


class Scout:
    """Without a matcher, anything goes."""

    def __init__(self, matcher: Matcher | None) -> None:
        self.taken = 0
        self.moved = False  # also if the matcher broke on the way
        self._matcher = matcher

    @property
    def finished(self) -> bool:
        return bool(self._matcher and self._matcher.finished)

    def due(self) -> bytes:
        return self._matcher.forced_text() if self._matcher else b""

    def take(self, token: int) -> bool:
        """False if the token cannot come next."""
        return not self._matcher or (bool(self._matcher.allows([token])) and self._consume([token]))

    def take_forced(self) -> list[int]:
        taken: list[int] = []
        while self._matcher and not self.finished and (forced := self._matcher.forced()) and self._consume(forced):
            taken += forced
        return taken

    def _consume(self, tokens: list[int]) -> bool:
        assert self._matcher
        self.moved, self.taken = True, self.taken + len(tokens)
        return self._matcher.consume(tokens)
