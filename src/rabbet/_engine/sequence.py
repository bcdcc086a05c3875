"""One request on its way through the engine: what it feeds the model next, and what it makes of the logits."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

from rabbet._constraints.matcher import Matcher
from rabbet._engine.cache import Entry
from rabbet._engine.drafts import Drafter
from rabbet._engine.pictures import Picture
from rabbet._engine.runtime import Feed, Logits, Runtime
from rabbet._engine.sampler import Sampler, Scores, score
from rabbet._engine.transcript import Transcript
from rabbet._engine.window import slide
from rabbet._errors import InvalidOutput
from rabbet._events import FinishReason, Usage
from rabbet._options import Sampling


class Listener(Protocol):
    """Called on the engine's thread, so it must be quick and must not block."""

    def hear(self, token: int, scores: Scores | None) -> bool:
        """Takes the reply's next token. False ends the reply there."""

    def dictate(self) -> list[int]:
        """Tokens that must come next, whatever the model wants."""

    def guess(self) -> list[int]:
        """Tokens that are likely to come next."""

    def finish(self, reason: FinishReason, usage: Usage, slid: int) -> None:
        """`slid` counts the tokens that left a sliding window during the reply."""

    def fail(self, error: Exception) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Tokens[int]
    pictures: Mapping[int, Picture] = field(default_factory=dict)  # by their first stand-in
    listener: Listener
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    logprobs: int | None = None
    matcher: Matcher | None = None
    boundaries: Tokens[int] = ()  # lengths of the prompt at which a checkpoint would pay
    window_head: int | None = None  # if set, a full context slides, and keeps this many tokens at its start


class Sequence:
    def __init__(self, request: Request, prompt: Transcript, runtime: Runtime) -> None:
        self.request = request
        self.entry = Entry(prompt)  # not in the cache until `resume`
        self.reason: FinishReason | None = None
        self.cancelled = threading.Event()
        self.slid = 0
        self.boundaries: list[int] = []  # where checkpoints are due
        self._runtime = runtime
        self._matcher = request.matcher
        self._sampler = Sampler(request.sampling, request.prompt, runtime.vocabulary.suppressed)
        self._drafter = Drafter(runtime.vocabulary.encode, runtime.capacity.draft_cost, structured=bool(self._matcher))
        self._owed: deque[int] = deque()  # forced tokens that wait for their logprobs
        self._fed = Feed(0, 0, ())
        self._chosen = 0  # tokens that the model has chosen since the last dictated one
        self._started = False
        # A sliding window never fills up, so something else has to end a reply that goes on and on.
        self._max_tokens = request.max_tokens or runtime.capacity.context
        self._prompt_tokens = len(prompt)
        self._cached = self._written = self._forced = self._drafted = 0

    @property
    def unread(self) -> int:
        return len(self.entry.transcript) - self.entry.read

    @property
    def full(self) -> bool:
        return len(self.entry.transcript) >= self._runtime.capacity.context

    @property
    def picture(self) -> Picture | None:
        """The image that is next to be read."""
        return self.request.pictures.get(self.entry.transcript.tokens[self.entry.read])

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached,
            completion_tokens=self._written,
            forced_tokens=self._forced,
            drafted_tokens=self._drafted,
        )

    def resume(self, entry: Entry) -> None:
        """Takes its place in the cache: at the start, or again after it had to make room."""
        entry.reply_from, self.entry = self.entry.reply_from, entry
        if not self._started:
            self._started = True
            self._prompt_tokens, self._cached = len(entry.transcript), entry.read
            if self._runtime.capacity.needs_checkpoints:
                self._plan_checkpoints()
        if not self._owed:
            self._follow_grammar()

    def suspend(self, transcribe: Callable[[list[int]], Transcript]) -> None:
        """Leaves the cache, with the tokens to go on from: all of them, unless they fill the context."""
        tokens, context = self.entry.transcript.tokens, self._runtime.capacity.context
        if self.full and self.request.window_head is not None:
            kept = slide(tokens, self.request.window_head, context - 1, context)
            self.slid, self.boundaries, tokens = self.slid + len(tokens) - len(kept), [], kept
        self.entry = Entry(transcribe(tokens), reply_from=self.entry.reply_from)

    def read_picture(self) -> None:
        entry, picture = self.entry, self.picture
        assert picture and entry.slot is not None
        self._runtime.read_picture(entry.slot, entry.transcript.position(entry.read), picture)
        entry.read += picture.cells

    def feed(self, room: int, outputs: int, *, guess: bool) -> Feed:
        """Up to `room` tokens to read next, with logits for up to `outputs` of them."""
        entry = self.entry
        assert entry.slot is not None
        room = min([room, *(boundary - entry.read for boundary in self.boundaries if boundary > entry.read)])
        tokens = list(takewhile(lambda token: token >= 0, entry.transcript.tokens[entry.read : entry.read + room]))
        wanted = range(0)
        if len(tokens) == self.unread:
            ahead = self._ahead(guess)[: min(room - len(tokens), outputs - 1, self._tokens_left() - 1)]
            wanted = range(len(tokens) - 1, len(tokens) + len(ahead))
            tokens += ahead
        self._fed = Feed(entry.slot, entry.transcript.position(entry.read), tokens, wanted)
        return self._fed

    def advance(self, rows: list[Logits]) -> None:
        """Samples from the logits of the last feed, for as long as what was fed ahead proves right."""
        fed, start, tokens = self._fed, self.entry.read, self.entry.transcript.tokens
        logits_after = {start + index + 1: row for index, row in zip(fed.outputs, rows, strict=True)}
        fed_end = start + len(fed.tokens)
        right = min(len(tokens), fed_end)
        while right == len(tokens) and right in logits_after and not self.reason:
            sampled = not self._owed
            self._write_next(logits_after[right])
            guessed = right
            while right < min(len(tokens), fed_end) and tokens[right] == fed.tokens[right - start]:
                right += 1
            self._drafted += sampled and right > guessed
        # The last token is read again if need be, since only that gives logits to go on from.
        self.entry.read = right if self.reason else min(right, len(tokens) - 1)
        position = self.entry.transcript.position(self.entry.read)
        if self.entry.read < fed_end and not self._runtime.rewind(fed.slot, position):
            self._runtime.rewind(fed.slot, 0)
            self.entry.read, self.entry.loans = 0, []

    def _ahead(self, guess: bool) -> list[int]:
        if self._owed:
            return list(self._owed)
        if not guess or self._runtime.capacity.recurrent:  # recurrent state cannot take a wrong guess back
            return []
        if self._matcher and (expected := self._expected(self._matcher)):
            self._chosen = -len(expected)
            return expected
        draft = self._drafter.propose(self.entry.transcript, self._chosen)
        return draft[: self._matcher.allows(draft)] if self._matcher and draft else draft

    def _expected(self, matcher: Matcher) -> list[int]:
        guess = self.request.listener.guess()
        return guess[: matcher.allows(guess) if guess else 0] or matcher.expected()

    def _dictated(self) -> list[int]:
        tokens, matcher = self.request.listener.dictate(), self._matcher
        if matcher and not (tokens and matcher.allows(tokens) == len(tokens)):
            tokens = matcher.forced()
        return tokens[: self._tokens_left()]

    def _write_next(self, logits: Logits) -> None:
        token = self._owed.popleft() if self._owed else self._sample(logits)
        alternatives = self.request.logprobs
        self._write(token, None if alternatives is None else score(logits, token, alternatives))
        if not self._owed:
            self._follow_grammar()

    def _sample(self, logits: Logits) -> int:
        matcher = self._matcher
        token = self._sampler.pick(logits, matcher.mask() if matcher else None)
        if token is None or (matcher and token not in self._runtime.vocabulary.ends and not matcher.consume([token])):
            cause = matcher.error if matcher and matcher.error else "no token is allowed"
            raise InvalidOutput(f"the reply reached a dead end: {cause}")
        self._drafter.observe(token)
        self._chosen += 1
        return token

    def _follow_grammar(self) -> None:
        """Writes what the grammar dictates. It rides in the next batch, and costs no pass of its own."""
        matcher = self._matcher
        while not self.reason and not self._owed and (forced := self._dictated()):
            if matcher:
                matcher.consume(forced)
            self._chosen = 0
            self._owed += forced
            self._forced += len(forced)
            while self._owed and self.request.logprobs is None and not self.reason:
                self._write(self._owed.popleft(), None)
        if not self._owed and not self.reason:
            slides = self.request.window_head is not None and self._written < self._max_tokens
            if matcher and matcher.finished:
                self.reason = "stop"
            elif not self._tokens_left() and not slides:
                self.reason = "length"
        if self.reason:
            self._forced -= len(self._owed)
            self._owed.clear()

    def _write(self, token: int, scores: Scores | None) -> None:
        self._written += 1
        self._sampler.note(token)
        self.entry.transcript.extend([token])
        if token in self._runtime.vocabulary.ends or not self.request.listener.hear(token, scores):
            self.reason = "stop"

    def _tokens_left(self) -> int:
        return min(self._runtime.capacity.context - len(self.entry.transcript), self._max_tokens - self._written)

    def _plan_checkpoints(self) -> None:
        """Also after the last end token, since templates rewrite what follows it, and for a regenerated reply."""
        tokens, ends = self.entry.transcript.tokens, self._runtime.vocabulary.ends
        turns = [index + 1 for index, token in enumerate(tokens[:-1]) if token in ends]
        self.entry.reply_from = turns[-1] if turns else len(tokens) - 1
        # The cached part may be split into another number of tokens than the request's.
        asked = (length + len(tokens) - len(self.request.prompt) for length in self.request.boundaries)
        self.boundaries = sorted(n for n in {*asked, *turns[-1:], len(tokens) - 1} if 0 < n < len(tokens))
