"""Keeps a reply on course: within its grammar, past its guard, and, if asked, to a valid close in time.

When a guard objects, the key or value at fault is written again, under a narrower mask if the guard has one. Otherwise
the first choice that the model made there is banned, so that it writes something else and not a variant. That can ban
too much: `1` begins `12` as well as `1`. So if a few tries do not help, the search starts again there and bans only
last choices. Where that runs out too, it goes back one further.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from rabbet._constraints.guard import Completer, Restriction, Violation
from rabbet._constraints.guard_runner import ANSWER, GuardPlan, GuardRunner, Value, ValueStart
from rabbet._constraints.lookahead import Lead, Lookahead
from rabbet._constraints.matcher import Mask, Matcher
from rabbet._core.errors import InvalidOutput
from rabbet._core.events import Usage
from rabbet._core.vocabulary import Vocabulary


class Stopwatch:
    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()


MAX_BANS = 2000  # at one position
FIRST_CHOICE_BANS = 4
PATIENCE = 300  # tokens that may be taken back
_REWARD = 4  # further ones for each token written


@dataclass(frozen=True)
class _Close:
    kept: int
    tokens: list[int]
    paths: tuple[str, ...]


class DeadEnd(InvalidOutput):
    usage = Usage()  # of the reply up to there


class ConstrainedDecoder:
    def __init__(
        self, vocabulary: Vocabulary, matcher: Matcher | None = None, guard_plan: GuardPlan | None = None
    ) -> None:
        self.tokens: list[int] = []
        self.settled = 0  # tokens that will never be taken back
        self.lowest = 0  # the fewest that there have been, since the owner last set this
        self.closed: tuple[str, ...] | None = None  # the paths that a close has touched
        self.matcher = matcher
        self.stopwatch = Stopwatch()  # of the time that the grammar and the guard take
        self._vocabulary = vocabulary
        self._origin = matcher.copy() if matcher else None
        self._guard_plan = guard_plan
        self._follower = GuardRunner(guard_plan, self.tokens)
        self._steps = self._follower.steps
        self._bans: dict[int, list[int]] = {}
        self._thorough: set[int] = set()  # positions from which only last choices are banned
        self._restriction: tuple[int, Restriction, ValueStart] | None = None  # from a position, within a value
        self._mask: tuple[int, Mask] | None = None
        self._patience = PATIENCE
        self._longest = self._next_check = 0
        self._safe = self._closing(0) if self._closer else None
        self._cause = "no token is allowed"

    @property
    def finished(self) -> bool:
        return self.closed is not None or bool(self.matcher and self.matcher.finished)

    @property
    def in_value(self) -> bool:
        """Whether a JSON answer or a call's arguments are being written."""
        return self._steps[-1].value is not None

    def mask(self, favourite: int | None = None) -> Mask | None:
        """`favourite` is the token that the model ranks first."""
        if not self.matcher:
            return None
        position = len(self.tokens)
        if not self._mask or self._mask[0] != position:
            with self.stopwatch:
                self._mask = position, self._restricted(self.matcher.mask())
        bans, mask, guard = self._bans.get(position, []), self._mask[1], self._steps[-1].verbatim
        mask[bans if len(bans) < MAX_BANS else slice(None)] = False
        if guard and favourite is not None and not mask[favourite] and not guard.in_string:
            # A model that is refused would put off its next choice with whitespace.
            usual = [token for token in self._vocabulary.encode(guard.likely)[:1] if mask[token]]
            mask[self._vocabulary.blanks], mask[usual] = False, True
        done = favourite is not None and not mask[favourite] and self._is_done_calling(favourite)
        if done and (ends := [token for token in self._vocabulary.ends if mask[token]]):
            mask[:], mask[ends] = False, True
        return mask

    def add(self, token: int, *, chosen: bool, wanted: int | None = None) -> bool:
        """False if it was taken back, or if no more tokens are forced after all. The mask refused `wanted`."""
        with self.stopwatch if self.matcher else nullcontext():
            return self._add(token, chosen=chosen, wanted=wanted)

    def forced(self) -> list[int]:
        step = self._steps[-1]
        with self.stopwatch if self.matcher else nullcontext():
            in_string = step.guard and step.guard.in_string
            return [] if in_string else Lookahead(self.matcher, step.verbatim, translated=step.translated).forced()

    def due(self) -> bytes:
        """Text that is likely to come next, however the model splits it."""
        return self._scout().due()

    def guess(self) -> list[int]:
        """Markup that is likely to come next, where the grammar leaves a choice."""
        return self._follower.guess()

    @contextmanager
    def scouting(self) -> Iterator[Lookahead]:
        """Looks ahead in the grammar, and comes back."""
        yield (scout := self._scout())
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
        if not (self._closer and (value := self._steps[-1].value)):
            return False
        places = (len(self.tokens) - (1 << power >> 1) for power in range(len(self.tokens).bit_length() + 1))
        closings = (self._closing(kept) for kept in places if kept >= self.settled and kept > value.start)
        if not (close := next(filter(None, closings), self._safe)):
            raise self._dead_end(f"{cause}, and no way was found to close the value")
        self.lowest = min(self.lowest, close.kept)
        self._follower.report(close.kept)
        self.tokens[close.kept :] = close.tokens
        self.closed, self.settled = close.paths or ("",), len(self.tokens)
        return True

    @property
    def _closer(self) -> Completer | None:
        """Once the answer has begun."""
        value = self._steps[-1].value
        return self._guard_plan.completer if self._guard_plan and value and value.opening.call == ANSWER else None

    def _is_done_calling(self, refused: int) -> bool:
        """A model that wants to speak after a call, and may not, would settle for one call after another."""
        piece = self._vocabulary.pieces[refused]
        is_layout = isinstance(piece, bytes) and piece.isspace()
        return bool(self._guard_plan and self._guard_plan.has_called) and not (self.in_value or is_layout)

    def _scout(self) -> Lookahead:
        step, guard_plan = self._steps[-1], self._guard_plan
        if guard_plan and guard_plan.opening and not step.value and len(self.tokens) <= len(guard_plan.fence):
            lead = self._vocabulary.decode(self.tokens).encode().lstrip()
            if guard_plan.fence.startswith(lead):
                return Lookahead(self.matcher, guard_plan.opening.guard, lead=Lead(lead, guard_plan.fence))
        return Lookahead(self.matcher, step.verbatim, translated=step.translated)

    def _restricted(self, mask: Mask) -> Mask:
        if not (self._restriction and self._guard_plan):
            return mask
        start, restriction, opening = self._restriction
        guard, first = self._steps[-1].guard or opening.guard, start == len(self.tokens)
        narrow = restriction.mask(self._guard_plan.matchers, guard, first=first, verbatim=opening.verbatim)
        return mask if narrow is None else mask & narrow

    def _add(self, token: int, *, chosen: bool, wanted: int | None) -> bool:
        piece, matcher, ends = self._vocabulary.pieces[token], self.matcher, token in self._vocabulary.ends
        free = chosen and not (
            self._guard_plan and matcher and isinstance(piece, bytes) and matcher.forced_text().startswith(piece)
        )
        if matcher and not ends and not matcher.consume([token]):
            raise self._dead_end(matcher.error)
        banned = wanted in self._bans.get(len(self.tokens), ())
        self.tokens.append(token)
        if objection := self._follower.follow(free=free, wanted=wanted, banned=banned, last=ends or self.finished):
            self._cause = objection.message
            self._object(objection)
            return False
        # Growing earns nothing during a search, or a string whose end is always refused would grow for ever.
        searching = any(position >= self.settled for position in self._thorough)
        self._patience += _REWARD * (len(self.tokens) > self._longest and not searching)
        self._longest = max(self._longest, len(self.tokens))
        self._settle()
        return not self._steps[-1].translated

    def _settle(self) -> None:
        value, guard = self._steps[-1][:2]
        if not (value and guard):
            self.settled, self._restriction = len(self.tokens), None
            return
        firm = self._follower.token_at(value, guard.settled)
        self.settled = max(self.settled, self._closable(value, firm) if self._closer else firm)

    def _closable(self, value: Value, firm: int) -> int:
        """How many of the firm tokens a closing is known to follow."""
        if not self._safe and len(self.tokens) == value.start + 1:
            # The answer's first token may also end what came before it, and then it has to stay.
            piece = self._vocabulary.pieces[self.tokens[-1]]
            alone = isinstance(piece, bytes) and piece.lstrip() == self._written
            self._safe = self._closing(value.start + (not alone))
        if firm >= self._next_check and firm > value.start:
            self._next_check = firm + max(8, firm // 16)
            self._safe = self._closing(firm) or self._safe
        return min(firm, self._safe.kept if self._safe else value.start)

    def _closing(self, kept: int) -> _Close | None:
        closer, step = self._closer, self._steps[kept]
        assert closer and self._guard_plan
        closing = closer.close(bytes(self._follower.text[: step.size])) if step.guard or not step.value else None
        if not closing or (closing.text and closing.text[0] & 0xC0 == 0x80):  # no tokenizer starts inside a character
            return None
        tokens = self._vocabulary.encode(closing.text)
        return _Close(kept, tokens, closing.paths) if kept + len(tokens) <= self._guard_plan.limit else None

    def _object(self, objection: Violation) -> None:
        last, value = len(self.tokens) - 1, self._steps[-1].value
        assert value
        # The token with an opening quote is no choice of one string over another.
        start = objection.start + self._follower.text.startswith(b'"', value.base + objection.start)
        first = last if objection.last_byte and value.opening.verbatim else self._follower.token_at(value, start)
        first = min(max(first, self.settled), last)
        if (narrow := objection.restriction) and (not self._restriction or self._restriction[:2] != (first, narrow)):
            self._go_back(first)
            self._restriction, self._mask = (first, narrow, value.opening), None
            return
        choices = [index for index in range(first, last + 1) if self._steps[index + 1].free]
        choice = min(choices, key=lambda index: self._steps[index + 1].expected, default=None)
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
        if index is None or self._patience < 0 or not (self.matcher and self._guard_plan):
            if self.close(self._cause):
                return
            raise self._dead_end(self._cause)
        token = self.tokens[index]
        self._go_back(index)
        self._bans.setdefault(index, []).append(token)

    def _go_back(self, index: int) -> None:
        self._bans = {position: bans for position, bans in self._bans.items() if self.settled <= position <= index}
        self._thorough = {position for position in self._thorough if self.settled <= position <= index}
        consumed = sum(token not in self._vocabulary.ends for token in self.tokens[index:])
        del self.tokens[index:]
        self._follower.cut(index)
        self.lowest = min(self.lowest, index)
        self._mask = self._mask if self._mask and self._mask[0] == index else None
        self._restriction = self._restriction if self._restriction and self._restriction[0] <= index else None
        if not self.in_value:
            self._safe, self._next_check = None, 0
        self._take_back(consumed)

    def _take_back(self, count: int) -> None:
        assert self.matcher and self._origin
        if not self.matcher.take_back(count):
            self.matcher = self._origin.copy()
            self.matcher.consume(self.tokens)

    @property
    def _written(self) -> bytes:
        """Of the answer."""
        value = self._steps[-1].value
        if not (self._guard_plan and value and value.opening.call == ANSWER):
            return b""
        return bytes(self._follower.text[len(self._guard_plan.begun) :])

    def _dead_end(self, cause: str) -> DeadEnd:
        return DeadEnd(f"the reply reached a dead end: {cause}", self._written.decode(errors="replace"))
