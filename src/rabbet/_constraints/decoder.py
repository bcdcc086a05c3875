"""The constrained decoder: keeps a reply within its grammar and its guards, and on request completes it in time.

When a guard reports a violation, the decoder rolls back to the key or value at fault. That is written again under the
guard's restriction if there is one. Otherwise the model's first choice in it is banned, so that the model writes
something else and not a variant. That can ban too much, since `1` begins `12` as well as `1`. So after a few tries the
search at that position becomes exhaustive: it starts again and bans only last choices, backtracking when none is left.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rabbet._constraints.guard import Completer, Restriction, Violation
from rabbet._constraints.guard_runner import ANSWER, GuardPlan, GuardRunner, Value, ValueStart
from rabbet._constraints.lookahead import Fence, Lookahead
from rabbet._constraints.matcher import Mask, Matcher
from rabbet._core.errors import InvalidOutput
from rabbet._core.events import Usage
from rabbet._core.vocabulary import Vocabulary

MAX_BANS = 2000  # at one position
FIRST_CHOICE_BANS = 4  # before the search at a position becomes exhaustive
ROLLBACK_BUDGET = 300  # tokens
_BUDGET_PER_TOKEN = 4  # what each new token adds to that


class Stopwatch:
    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()


@dataclass(frozen=True)
class _Ending:
    kept: int  # how many of the reply's tokens stay
    tokens: list[int]  # that follow them
    paths: tuple[str, ...]


class DeadEnd(InvalidOutput):
    """No valid continuation was found within the rollback budget."""

    usage = Usage()  # of the reply up to there


class ConstrainedDecoder:
    def __init__(
        self, vocabulary: Vocabulary, matcher: Matcher | None = None, guard_plan: GuardPlan | None = None
    ) -> None:
        self.tokens: list[int] = []  # the reply; nothing else changes it
        self.settled = 0  # how many tokens will never be rolled back
        self.lowest = 0  # the fewest tokens that there have been since the caller last set this
        self.closed: tuple[str, ...] | None = None  # the paths that `complete` has cut short or filled in
        self.matcher = matcher
        self.stopwatch = Stopwatch()  # of the time that the grammar and the guard take
        self._vocabulary = vocabulary
        self._initial_matcher = matcher.copy() if matcher else None
        self._plan = guard_plan
        self._runner = GuardRunner(guard_plan, self.tokens)
        self._steps = self._runner.steps
        self._bans: dict[int, list[int]] = {}
        self._exhaustive: set[int] = set()  # positions from which only last choices are banned
        self._restriction: tuple[int, Restriction, ValueStart] | None = None  # from a position, within a value
        self._mask: tuple[int, Mask] | None = None
        self._budget = ROLLBACK_BUDGET
        self._longest = self._next_check = 0
        self._safe_ending = self._ending(0) if self._completer else None  # the latest that fits
        self._cause = "no token is allowed"

    @property
    def finished(self) -> bool:
        return self.closed is not None or bool(self.matcher and self.matcher.finished)

    @property
    def in_value(self) -> bool:
        """Whether a JSON answer or a call's arguments are being written."""
        return self._steps[-1].value is not None

    def mask(self, best: int | None = None) -> Mask | None:
        """`best` is the token that the model ranks first."""
        if not self.matcher:
            return None
        position = len(self.tokens)
        if not self._mask or self._mask[0] != position:
            with self.stopwatch:
                self._mask = position, self._restrict(self.matcher.mask())
        bans, mask, guard = self._bans.get(position, []), self._mask[1], self._steps[-1].verbatim
        mask[bans if len(bans) < MAX_BANS else slice(None)] = False
        if best is None or mask[best]:
            return mask
        if guard and not guard.in_string:
            # A model that is refused would postpone its next choice with whitespace.
            usual = [token for token in self._vocabulary.encode(guard.likely)[:1] if mask[token]]
            mask[self._vocabulary.blanks], mask[usual] = False, True
        if self._is_done_calling(best) and (ends := [token for token in self._vocabulary.ends if mask[token]]):
            mask[:], mask[ends] = False, True
        if self._is_done_with_digits(best):
            ending = mask.copy()
            ending[self._vocabulary.number_parts] = False
            return ending if ending.any() else mask
        return mask

    def add(self, token: int, *, chosen: bool, wanted: int | None = None) -> bool:
        """False if it was rolled back, or if forced tokens must not follow it. `wanted` is a token that was masked."""
        piece, ends = self._vocabulary.pieces[token], token in self._vocabulary.ends
        if not (matcher := self.matcher):
            self.tokens.append(token)
            self.settled += 1
            return True
        with self.stopwatch:
            free = chosen and not (self._plan and isinstance(piece, bytes) and matcher.forced_text().startswith(piece))
            if not (ends or matcher.consume([token])):
                raise self._dead_end(matcher.error)
            banned = wanted in self._bans.get(len(self.tokens), ())
            self.tokens.append(token)
            if violation := self._runner.advance(free=free, wanted=wanted, banned=banned, last=ends or self.finished):
                self._recover(violation)
                return False
            self._settle()
            return not self._steps[-1].translated

    def forced(self) -> list[int]:
        step = self._steps[-1]
        with self.stopwatch:
            in_string = step.guard and step.guard.in_string
            return [] if in_string else Lookahead(self.matcher, step.verbatim, translated=step.translated).forced()

    def likely_text(self) -> bytes:
        """Text that is likely to come next, however the model splits it."""
        return self._lookahead().likely_text()

    def likely_markup(self) -> list[int]:
        """Markup that is likely to come next, where the grammar leaves a choice."""
        return self._runner.likely_markup()

    @contextmanager
    def lookahead(self) -> Iterator[Lookahead]:
        """The matcher is rolled back when the block ends."""
        lookahead = self._lookahead()
        try:
            yield lookahead
        finally:
            if lookahead.taken:
                self._rollback_matcher(lookahead.taken)

    def backtrack(self) -> None:
        """For when the mask allows no token."""
        position = len(self.tokens)
        if self.matcher and self.matcher.overloaded:  # going back would turn a valid answer into another
            self._cause = "the grammar has too many choices at one place"
            self._retry(None)
            return
        if position in self._bans and self._make_exhaustive(position):
            return
        self._cause = (self.matcher and self.matcher.error) or self._cause
        self._retry(self._last_choice(position))

    def complete(self, cause: str = "the tokens ran out") -> bool:
        """Completes the answer, keeping as much of it as leaves room. False if there is no completer."""
        if not (self._completer and (value := self._steps[-1].value)):
            return False
        places = (len(self.tokens) - (1 << power >> 1) for power in range(len(self.tokens).bit_length() + 1))
        endings = (self._ending(kept) for kept in places if kept >= self.settled and kept > value.start)
        if not (ending := next(filter(None, endings), self._safe_ending)):
            raise self._dead_end(f"{cause}, and no way was found to close the value")
        self.lowest = min(self.lowest, ending.kept)
        self._runner.report(ending.kept)
        self.tokens[ending.kept :] = ending.tokens
        self.closed, self.settled = ending.paths or ("",), len(self.tokens)
        return True

    @property
    def _completer(self) -> Completer | None:
        """None unless the answer has begun and completion is asked for."""
        value = self._steps[-1].value
        return self._plan.completer if self._plan and value and value.opening.call == ANSWER else None

    def _is_done_with_digits(self, refused: int) -> bool:
        """A model that may not end a number in its own way would settle for more digits, and so another number."""
        guard, pieces = self._steps[-1].guard, self._vocabulary.pieces
        last, wanted = pieces[self.tokens[-1]] if self.tokens else None, pieces[refused]
        after_digit = isinstance(last, bytes) and last[-1:].isdigit() and bool(guard and not guard.in_string)
        return after_digit and not (isinstance(wanted, bytes) and wanted[:1].isdigit())

    def _is_done_calling(self, refused: int) -> bool:
        """A model that wants to speak after a call, and may not, would otherwise write one call after another."""
        piece = self._vocabulary.pieces[refused]
        is_layout = isinstance(piece, bytes) and piece.isspace()
        return bool(self._plan and self._plan.has_called) and not (self.in_value or is_layout)

    def _lookahead(self) -> Lookahead:
        step, plan = self._steps[-1], self._plan
        if plan and plan.opening and not step.value and len(self.tokens) <= len(plan.fence):
            written = self._vocabulary.decode(self.tokens).encode().lstrip()
            if plan.fence.startswith(written):
                return Lookahead(self.matcher, plan.opening.guard, fence=Fence(written, plan.fence))
        return Lookahead(self.matcher, step.verbatim, translated=step.translated)

    def _restrict(self, mask: Mask) -> Mask:
        if not (self._restriction and self._plan):
            return mask
        start, restriction, opening = self._restriction
        guard, first = self._steps[-1].guard or opening.guard, start == len(self.tokens)
        allowed = restriction.mask(self._plan.matchers, guard, first=first, verbatim=opening.verbatim)
        return mask if allowed is None else mask & allowed

    def _settle(self) -> None:
        """After a valid token: adds to the rollback budget, and advances `settled` as far as no rollback can reach."""
        # The budget is fixed during a search, or a string whose end is always refused would grow for ever.
        searching = any(position >= self.settled for position in self._exhaustive)
        self._budget += _BUDGET_PER_TOKEN * (len(self.tokens) > self._longest and not searching)
        self._longest = max(self._longest, len(self.tokens))
        value, guard = self._steps[-1][:2]
        if not (value and guard):
            self.settled, self._restriction = len(self.tokens), None
            return
        settled = self._runner.token_at(value, guard.settled)
        self.settled = max(self.settled, self._completable(value, settled) if self._completer else settled)

    def _completable(self, value: Value, settled: int) -> int:
        """How many of the tokens that the guard has settled are known to have a completion that fits."""
        if not self._safe_ending and len(self.tokens) == value.start + 1:
            # The answer's first token may also end what came before it, and then it has to stay.
            piece = self._vocabulary.pieces[self.tokens[-1]]
            alone = isinstance(piece, bytes) and piece.lstrip() == self._written
            self._safe_ending = self._ending(value.start + (not alone))
        if settled >= self._next_check and settled > value.start:
            self._next_check = settled + max(8, settled // 16)
            self._safe_ending = self._ending(settled) or self._safe_ending
        return min(settled, self._safe_ending.kept if self._safe_ending else value.start)

    def _ending(self, kept: int) -> _Ending | None:
        """The completion after so many tokens, if there is one within the limit."""
        completer, step = self._completer, self._steps[kept]
        assert completer and self._plan
        completion = completer.complete(bytes(self._runner.text[: step.size])) if step.guard or not step.value else None
        if not completion or (completion.text and completion.text[0] & 0xC0 == 0x80):
            return None  # a tokenizer cannot start inside a character
        tokens = self._vocabulary.encode(completion.text)
        return _Ending(kept, tokens, completion.paths) if kept + len(tokens) <= self._plan.limit else None

    def _recover(self, violation: Violation) -> None:
        """Rolls back, and restricts or bans so that the violation is not repeated."""
        self._cause = violation.message
        last, value = len(self.tokens) - 1, self._steps[-1].value
        assert value
        # Skip an opening quote: it does not choose one string over another.
        start = violation.start + self._runner.text.startswith(b'"', value.base + violation.start)
        first = last if violation.last_byte and value.opening.verbatim else self._runner.token_at(value, start)
        first = min(max(first, self.settled), last)
        restriction = violation.restriction
        if restriction and (not self._restriction or self._restriction[:2] != (first, restriction)):
            self._rollback(first)
            self._restriction, self._mask = (first, restriction, value.opening), None
            return
        choices = [index for index in range(first, last + 1) if self._steps[index + 1].free]
        choice = min(choices, key=lambda index: self._steps[index + 1].expected, default=None)
        if choice is not None and choice < last and len(self._bans.get(choice, ())) >= FIRST_CHOICE_BANS:
            self._make_exhaustive(choice)
        self._budget -= choice in self._exhaustive
        self._retry(self._last_choice(last + 1) if choice is None or choice in self._exhaustive else choice)

    def _make_exhaustive(self, position: int) -> bool:
        """Lifts the bans on first choices, once."""
        if position in self._exhaustive:
            return False
        self._exhaustive.add(position)
        self._mask = None
        del self._bans[position]
        return True

    def _last_choice(self, before: int) -> int | None:
        return next((index for index in range(before - 1, self.settled - 1, -1) if self._steps[index + 1].free), None)

    def _retry(self, index: int | None) -> None:
        """Rolls back to just before a token, and bans it there."""
        if index is not None and index < self.lowest:  # a token that has just been picked has cost no pass
            self._budget -= len(self.tokens) - index
        if index is None or self._budget < 0:
            if self.complete(self._cause):
                return
            raise self._dead_end(self._cause)
        token = self.tokens[index]
        self._rollback(index)
        self._bans.setdefault(index, []).append(token)

    def _rollback(self, index: int) -> None:
        self._bans = {position: bans for position, bans in self._bans.items() if self.settled <= position <= index}
        self._exhaustive = {position for position in self._exhaustive if self.settled <= position <= index}
        consumed = sum(token not in self._vocabulary.ends for token in self.tokens[index:])
        del self.tokens[index:]
        self._runner.truncate(index)
        self.lowest = min(self.lowest, index)
        self._mask = self._mask if self._mask and self._mask[0] == index else None
        self._restriction = self._restriction if self._restriction and self._restriction[0] <= index else None
        if not self.in_value:
            self._safe_ending, self._next_check = None, 0
        self._rollback_matcher(consumed)

    def _rollback_matcher(self, count: int) -> None:
        assert self.matcher and self._initial_matcher
        if not self.matcher.rollback(count):
            self.matcher = self._initial_matcher.copy()
            self.matcher.consume(self.tokens)

    @property
    def _written(self) -> bytes:
        """The answer so far."""
        value = self._steps[-1].value
        if not (self._plan and value and value.opening.call == ANSWER):
            return b""
        return bytes(self._runner.text[len(self._plan.begun) :])

    def _dead_end(self, cause: str) -> DeadEnd:
        return DeadEnd(f"the reply reached a dead end: {cause}", self._written.decode(errors="replace"))
