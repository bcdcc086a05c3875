"""Keeps a reply on course: within its grammar, past its guard, and, if asked, to a valid close in time.

When the guard objects, the reply goes back to the first choice that the model made in the key or value at fault, and
that choice is banned, so that the model writes something else and not a variant. That can ban too much: `1` begins
`12` as well as `1`. So if a few tries do not help, the search starts again there and bans only last choices. Where
that runs out too, it goes back one further.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rabbet._constraints.guard import Closer, Guard, Objection
from rabbet._constraints.matcher import Matcher
from rabbet._constraints.scout import Scout
from rabbet._constraints.stopwatch import Stopwatch
from rabbet._errors import InvalidOutput
from rabbet._events import Usage
from rabbet._prompt import Piece
from rabbet._vocabulary import Vocabulary

Finder = Callable[[Piece], bytes]
"""Reads a reply's pieces until its answer begins, and then gives all of that so far."""

MAX_BANS = 2000  # at one position
FIRST_CHOICE_BANS = 4
PATIENCE = 300  # tokens that may be taken back
_REWARD = 4  # further ones for each token written


@dataclass(frozen=True, kw_only=True)
class Answer:
    guard: Guard
    new_finder: Callable[[], Finder]
    begun: bytes = b""  # what the prompt holds of it, which the guard has read
    closer: Closer | None = None
    limit: int = 0  # tokens within which the closer must end it


@dataclass(frozen=True, slots=True)
class _Step:
    """The state after a token."""

    guard: Guard | None
    size: int  # of the answer
    free: bool  # the model chose the token, and not just one way to split dictated text


@dataclass(frozen=True)
class _Close:
    kept: int
    tokens: list[int]
    paths: tuple[str, ...]


class DeadEnd(InvalidOutput):
    usage = Usage()  # of the reply up to there


class Course:
    def __init__(self, vocabulary: Vocabulary, matcher: Matcher | None = None, answer: Answer | None = None) -> None:
        self.tokens: list[int] = []
        self.settled = 0  # tokens that will never be taken back
        self.lowest = 0  # the fewest that there have been, since the owner last set this
        self.closed: tuple[str, ...] | None = None  # the paths that a close has touched
        self.matcher = matcher
        self.stopwatch = Stopwatch()  # of the time that the grammar and the guard take
        self._vocabulary = vocabulary
        self._origin = matcher.copy() if matcher else None
        self._answer = answer
        self._finder = answer.new_finder() if answer else None
        self._start: int | None = None  # the token in which the answer begins
        self._text = bytearray(answer.begun if answer else b"")
        self._steps = [_Step(answer.guard if answer else None, len(self._text), free=False)]
        self._bans: dict[int, list[int]] = {}
        self._thorough: set[int] = set()  # positions from which only last choices are banned
        self._mask: tuple[int, NDArray[np.bool_]] | None = None
        self._patience = PATIENCE
        self._longest = self._next_check = 0
        self._safe: _Close | None = None
        self._cause = "no token is allowed"
        if answer and answer.begun:
            self._start, self._safe = 0, self._closing(0) if answer.closer else None

    @property
    def finished(self) -> bool:
        return self.closed is not None or bool(self.matcher and self.matcher.finished)

    def mask(self) -> NDArray[np.bool_] | None:
        if not self.matcher:
            return None
        position = len(self.tokens)
        if not self._mask or self._mask[0] != position:
            with self.stopwatch:
                self._mask = position, self.matcher.mask()
        bans = self._bans.get(position, [])
        self._mask[1][bans if len(bans) < MAX_BANS else slice(None)] = False
        return self._mask[1]

    def add(self, token: int, *, chosen: bool) -> bool:
        """False if the token, and perhaps some before it, had to be taken back."""
        with self.stopwatch if self.matcher else nullcontext():
            return self._add(token, chosen=chosen)

    def forced(self) -> list[int]:
        if not self.matcher:
            return []
        with self.stopwatch:
            return self.matcher.forced()

    def due(self) -> bytes:
        """Text that must come next, however the model splits it."""
        return self.matcher.forced_text() if self.matcher else b""

    @contextmanager
    def scouting(self) -> Iterator[Scout]:
        """Looks ahead in the grammar, and comes back."""
        yield (scout := Scout(self.matcher))
        if scout.moved:
            self._take_back(scout.taken)

    def back_up(self) -> None:
        """For when no token is left here."""
        position = len(self.tokens)
        if position in self._bans and self._start_again(position):
            return
        self._cause = (self.matcher and self.matcher.error) or self._cause
        self._retry(self._last_choice(position))

    def close(self, cause: str = "the tokens ran out") -> bool:
        """Ends the answer with as much of it kept as leaves room. False if that is not asked for, or has not begun."""
        if not (self._answer and self._answer.closer and self._start is not None):
            return False
        places = (len(self.tokens) - (1 << power >> 1) for power in range(len(self.tokens).bit_length() + 1))
        closings = (self._closing(kept) for kept in places if kept >= self.settled and kept > self._start)
        if not (close := next(filter(None, closings), self._safe)):
            raise self._dead_end(f"{cause}, and no way was found to close the value")
        self.lowest = min(self.lowest, close.kept)
        self.tokens[close.kept :] = close.tokens
        self.closed, self.settled = close.paths or ("",), len(self.tokens)
        return True

    def _add(self, token: int, *, chosen: bool) -> bool:
        piece, matcher, ends = self._vocabulary.pieces[token], self.matcher, token in self._vocabulary.ends
        free = chosen and not (
            self._answer and matcher and isinstance(piece, bytes) and matcher.forced_text().startswith(piece)
        )
        if matcher and not ends and not matcher.consume([token]):
            raise self._dead_end(matcher.error)
        self.tokens.append(token)
        verdict = self._judge(piece, last=ends or self.finished)
        self._steps.append(_Step(None if isinstance(verdict, Objection) else verdict, len(self._text), free))
        if isinstance(verdict, Objection):
            self._cause = verdict.message
            self._object(verdict)
            return False
        # Growing earns nothing during a search, or a string whose end is always refused would grow for ever.
        searching = any(position >= self.settled for position in self._thorough)
        self._patience += _REWARD * (len(self.tokens) > self._longest and not searching)
        self._longest = max(self._longest, len(self.tokens))
        self._settle()
        return True

    def _judge(self, piece: Piece, *, last: bool) -> Guard | Objection | None:
        guard = self._steps[-1].guard
        if not (guard and self._finder):
            return None
        if self._start is not None:
            text = piece if isinstance(piece, bytes) else b""
        elif text := self._finder(piece):
            self._start, self._safe, self._next_check = len(self.tokens) - 1, None, 0
        else:
            return guard
        self._text += text
        verdict = guard.feed(text)
        return verdict.end() or verdict if last and not isinstance(verdict, Objection) else verdict

    def _settle(self) -> None:
        guard, answer = self._steps[-1].guard, self._answer
        if self._start is None or not (guard and answer):
            self.settled = len(self.tokens)
            return
        firm = max(self._start, bisect_right(self._steps, guard.settled, key=lambda step: step.size) - 1)
        if answer.closer and not self._safe and len(self.tokens) == self._start + 1:
            # The answer's first token may also end what came before it, and then it has to stay.
            piece = self._vocabulary.pieces[self.tokens[-1]]
            alone = isinstance(piece, bytes) and piece.lstrip() == self._text[len(answer.begun) :]
            self._safe = self._closing(self._start + (not alone))
        if answer.closer and firm >= self._next_check and firm > self._start:
            self._next_check = firm + max(8, firm // 16)
            self._safe = self._closing(firm) or self._safe
        self.settled = max(
            self.settled, min(firm, self._safe.kept if self._safe else self._start) if answer.closer else firm
        )

    def _closing(self, kept: int) -> _Close | None:
        answer = self._answer
        assert answer and answer.closer
        closing = answer.closer.close(bytes(self._text[: self._steps[kept].size])) if self._steps[kept].guard else None
        if not closing or (closing.text and closing.text[0] & 0xC0 == 0x80):  # no tokenizer starts inside a character
            return None
        tokens = self._vocabulary.encode(closing.text)
        return _Close(kept, tokens, closing.paths) if kept + len(tokens) <= answer.limit else None

    def _object(self, objection: Objection) -> None:
        last = len(self.tokens) - 1
        first = last if objection.last_byte else bisect_right(self._steps, objection.start, key=lambda s: s.size) - 1
        first = min(max(first, self.settled), last)
        choice = next((index for index in range(first, last + 1) if self._steps[index + 1].free), None)
        if choice is not None and choice < last and len(self._bans.get(choice, ())) >= FIRST_CHOICE_BANS:
            self._start_again(choice)
        self._patience -= choice in self._thorough
        self._retry(self._last_choice(last + 1) if choice is None or choice in self._thorough else choice)

    def _start_again(self, position: int) -> bool:
        """Lifts the bans on first choices, once."""
        if position in self._thorough:
            return False
        self._thorough.add(position)
        self._mask = None
        del self._bans[position]
        return True

    def _last_choice(self, before: int) -> int | None:
        return next((index for index in range(before - 1, self.settled - 1, -1) if self._steps[index + 1].free), None)

    def _retry(self, index: int | None) -> None:
        """Goes back to just before a token, and bans it there."""
        # Banning the token that has just been picked is free: it costs no pass.
        self._patience -= 0 if index is None or index >= self.lowest else len(self.tokens) - index
        if index is None or self._patience < 0 or not (self.matcher and self._answer):
            if self.close(self._cause):
                return
            raise self._dead_end(self._cause)
        self._bans = {position: bans for position, bans in self._bans.items() if self.settled <= position <= index}
        self._thorough = {position for position in self._thorough if self.settled <= position <= index}
        self._bans.setdefault(index, []).append(self.tokens[index])
        consumed = sum(token not in self._vocabulary.ends for token in self.tokens[index:])
        del self.tokens[index:], self._steps[index + 1 :], self._text[self._steps[index].size :]
        self.lowest = min(self.lowest, index)
        self._mask = self._mask if self._mask and self._mask[0] == index else None
        self._take_back(consumed)
        if self._start is not None and index <= self._start and not self._answer.begun:
            self._start, self._finder = None, self._answer.new_finder()
            for token in self.tokens:
                self._finder(self._vocabulary.pieces[token])

    def _take_back(self, count: int) -> None:
        assert self.matcher and self._origin
        if not self.matcher.take_back(count):
            self.matcher = self._origin.copy()
            self.matcher.consume(self.tokens)

    def _dead_end(self, cause: str) -> DeadEnd:
        return DeadEnd(
            f"the reply reached a dead end: {cause}",
            self._text[len(self._answer.begun) if self._answer else 0 :].decode(errors="replace"),
        )
