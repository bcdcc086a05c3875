"""Runs guards on the JSON values in a reply's tokens: its answer, or the arguments of its calls."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple, Protocol

from rabbet._constraints.guard import Closer, Guard, Objection
from rabbet._constraints.matcher import Matchers
from rabbet._prompt import Piece

ANSWER = -1  # in place of a call's index


class Opening(NamedTuple):
    """A value begins."""

    guard: Guard
    call: int = ANSWER
    verbatim: bool = True  # its tokens spell the JSON itself, and not another notation


class Finder(Protocol):
    """Reads a reply's pieces from its start."""

    def read(self, piece: Piece) -> list[Opening | bytes]:
        """The values that open in it, and the JSON that it adds."""

    def guess(self) -> list[int]:
        """Markup that is likely to come next."""


@dataclass(frozen=True, kw_only=True)
class Steering:
    matchers: Matchers
    new_finder: Callable[[], Finder]
    opening: Opening | None = None  # of the answer, if that has begun or is likely to begin at once
    begun: bytes = b""  # what the prompt holds of it, which its guard has read
    closer: Closer | None = None
    limit: int = 0  # tokens within which the closer must end it
    overruled: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by call; kept up to date for the owner


@dataclass(frozen=True, slots=True)
class Value:
    opening: Opening
    start: int  # the token in which it begins
    base: int  # its offset among the bytes of all values


class Step(NamedTuple):
    """The state after a token."""

    value: Value | None = None
    guard: Guard | None = None
    size: int = 0  # of all values
    free: bool = False  # the token was the model's choice, and not just one way to spell or lay out what had to come
    expected: bool = False  # the schema suggested it

    @property
    def verbatim(self) -> Guard | None:
        return self.guard if self.value and self.value.opening.verbatim else None


class Follower:
    """Has a step for each token, and one before the first."""

    def __init__(self, steering: Steering | None, tokens: list[int]) -> None:
        self.text = bytearray(steering.begun if steering else b"")
        self.steps = [Step()]
        if steering and steering.begun and steering.opening:
            self.steps = [Step(Value(steering.opening, 0, 0), steering.opening.guard, len(self.text))]
        self._steering = steering
        self._pieces = steering.matchers.vocabulary.pieces if steering else ()
        self._tokens = tokens  # the owner's
        self._finder: Finder | None = None
        self._found = 0  # tokens that the finder has read

    def follow(self, *, free: bool, wanted: int | None, banned: bool, last: bool) -> Objection | None:
        """Takes the newest token. `wanted` is the one that the model preferred, if that was not allowed."""
        before = self.steps[-1]
        value, guard = before.value, before.guard
        if not self._steering:
            self.steps.append(Step(free=free))
            return None
        piece = self._spelling(self._tokens[-1])
        verdict: Guard | Objection | None = guard
        for part in [piece] if before.verbatim else self._find():
            if isinstance(part, Opening):
                value, verdict = Value(part, len(self._tokens) - 1, len(self.text)), part.guard
            elif value and verdict and not isinstance(verdict, Objection):
                self.text += part
                if wanted is not None and value.opening.verbatim and (guard or value.opening.call == ANSWER):
                    verdict, part = _diverged(verdict, part, self._spelling(wanted), banned=banned)
                elif wanted is not None and guard and not self._spelling(wanted).startswith(piece):
                    verdict, wanted = verdict.overrule(self._spelling(wanted), verbatim=False), None
                verdict = verdict.feed(part)
        if last and verdict and not isinstance(verdict, Objection):
            verdict = verdict.end() or verdict
        if before.verbatim and guard and not isinstance(verdict, Objection):
            free = free and bool((verdict and verdict.content > guard.content) or last)
        expected = bool(before.verbatim and guard and piece and guard.likely.startswith(piece))
        if isinstance(verdict, Objection):
            self.steps.append(Step(value, None, len(self.text), free, expected))
            return verdict
        if value and verdict:
            self._steering.overruled[value.opening.call] = verdict.overruled
            if verdict.complete and value.opening.call != ANSWER:
                value = verdict = None
        self.steps.append(Step(value, verdict, len(self.text), free, expected))
        return None

    def cut(self, length: int) -> None:
        del self.steps[length + 1 :], self.text[self.steps[length].size :]
        self._finder = self._finder if self._found <= length else None  # it cannot go back

    def token_at(self, value: Value, offset: int) -> int:
        """The first token that may have a part in this byte of the value, which a parser may have held back."""
        size = value.base + offset
        index = bisect_left(self.steps, size, lo=value.start, key=lambda step: step.size)
        exact = index < len(self.steps) and self.steps[index].size == size
        index = max(value.start, index if exact else index - 1)
        while index < len(self._tokens) - 1 and self._is_layout(index):
            index += 1
        return index

    def guess(self) -> list[int]:
        return [] if not self._steering or self.steps[-1].verbatim else self._finder_after(len(self._tokens)).guess()

    def _is_layout(self, index: int) -> bool:
        """Whether a token is whitespace that a parser has dropped."""
        before, after = self.steps[index : index + 2]
        outside = bool(before.guard and not before.guard.in_string)
        return outside and before.size == after.size and self._spelling(self._tokens[index]).isspace()

    def _find(self) -> list[Opening | bytes]:
        finder, self._found = self._finder_after(len(self._tokens) - 1), len(self._tokens)
        return finder.read(self._pieces[self._tokens[-1]]) or [b""]

    def _finder_after(self, length: int) -> Finder:
        """A finder need not read a verbatim value until that is over."""
        assert self._steering
        if not self._finder:
            self._finder, self._found = self._steering.new_finder(), 0
        for token in self._tokens[self._found : length]:
            self._finder.read(self._pieces[token])
        self._found = length
        return self._finder

    def _spelling(self, token: int) -> bytes:
        piece = self._pieces[token]
        return piece if isinstance(piece, bytes) else b""


def _diverged(guard: Guard, text: bytes, wanted: bytes, *, banned: bool) -> tuple[Guard, bytes]:
    """The guard once it has read what both share and heard what was wanted there, and the rest of the text."""
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(text, wanted[: len(wanted) - banned], strict=False))
    shared = len(list(alike))
    # A token that is refused for its end leaves the matter open, and a change of case is no change of mind.
    if not banned and text and wanted and (shared in (len(text), len(wanted)) or text.lower() == wanted.lower()):
        return guard, text
    after = guard.feed(text[:shared])
    return (
        (guard, text)
        if isinstance(after, Objection)
        else (after.overrule(wanted[shared:], verbatim=True), text[shared:])
    )
