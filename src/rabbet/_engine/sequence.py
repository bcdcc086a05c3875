"""One request's state in the engine. Its decoder owns the reply's tokens, which are appended to the model's input."""

import threading
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, takewhile
from time import perf_counter

from rabbet._constraints.decoder import ConstrainedDecoder, DeadEnd
from rabbet._core.events import Dropped, Finish, FinishReason, Timings, Usage
from rabbet._engine.images import ImageChunk
from rabbet._engine.kv.branches import Prompts, best_branch, shared_lengths
from rabbet._engine.kv.cache import CacheEntry
from rabbet._engine.kv.sliding_window import slide
from rabbet._engine.request import Request
from rabbet._engine.runtime import Logits, Runtime
from rabbet._engine.sampler import Sampler, Scores, score
from rabbet._engine.token_buffer import TokenBuffer

_arrivals = count()


class Status(Enum):
    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()  # waiting again, with some of its work done
    FINISHED = auto()


@dataclass(slots=True)
class TokenInfo:
    scores: Scores | None
    forced: bool  # by the grammar or the output processor, and not sampled
    drafted: bool = False  # a draft had it right, which saved a pass


class Sequence:
    def __init__(self, request: Request, prompt: TokenBuffer, runtime: Runtime) -> None:
        self.request = request
        self.owner = request.owner
        self.status = Status.WAITING
        self.arrival = next(_arrivals)
        self.turn = self.arrival  # its place among all clients' requests, which moves back as its client is served
        self.cells_needed = self.num_uncached = 0  # to start, as of its prompt's last match; 0 if it needs one
        self.tokens = prompt  # what the model sees: the prompt and then the reply, less what a sliding window drops
        self.entry = CacheEntry(prompt, self.owner)  # the KV state of `tokens`, with a slot only while it runs
        self.sampler = Sampler(request.sampling, request.prompt, runtime.vocabulary.suppressed, request.next_sampling)
        self.decoder = ConstrainedDecoder(runtime.vocabulary, request.matcher, request.guard_plan)
        self.appended: list[TokenInfo] = []  # for each of the decoder's tokens that has been appended to `tokens`
        # A sliding window never fills up, so something else has to end a reply that goes on and on.
        self.max_tokens = request.max_tokens or runtime.capacity.context
        self.cancelled = threading.Event()
        self.finish_reason: FinishReason | None = None
        self.dead_end: DeadEnd | None = None  # set if the constraints left no way to go on
        self.num_drafted = 0  # tokens in its latest draft
        self.debt = 0.0  # seconds, see `throttle`
        self.checkpoints_due: list[int] = []  # lengths of `tokens`
        self._rollback_limit = 0  # the reply before this has left the sliding window
        self._runtime = runtime
        self._num_cached = self._num_emitted = self._num_dropped = 0
        self._started_at: float | None = None
        self._prefilled_at: float | None = None

    def requeue_after(self, served: "Sequence") -> None:
        """Its client has had a turn. Only earlier requests count, so that this cannot go on for ever."""
        if served.owner.client == self.owner.client and served.arrival < self.arrival:
            self.turn = next(_arrivals)

    def start(self, entry: CacheEntry) -> None:
        """Takes its place in the KV cache: at first, and again after preemption."""
        entry.reply_from = self.entry.reply_from
        self.entry, self.tokens = entry, entry.tokens  # the cache may split the same text into other tokens
        if self.status is Status.WAITING:
            self._started_at = perf_counter()
            self._num_cached = len(self.request.prompt) - self.num_pending
            if self.request.on_start:
                self.request.on_start(self._num_cached)
            entry.reply_from = self._last_turn_start() or len(self.tokens) - 1
            self.checkpoints_due = self._plan_checkpoints() if self._runtime.capacity.needs_checkpoints else []
        self.status = Status.RUNNING

    # What goes into a pass

    @property
    def num_pending(self) -> int:
        """Tokens with no KV state yet: the rest of the prompt in prefill, and mostly just one in decode."""
        return len(self.tokens.ids) - self.entry.num_computed

    @property
    def is_decoding(self) -> bool:
        return self._prefilled_at is not None

    @property
    def next_position(self) -> tuple[int, int]:
        """The slot and the position of the first pending token."""
        assert self.entry.slot is not None
        return self.entry.slot, self.tokens.position(self.entry.num_computed)

    def next_chunk(self, limit: int) -> list[int]:
        """Pending tokens, as far as the next checkpoint or image."""
        start = self.entry.num_computed
        end = min([start + limit, *(length for length in self._checkpoint_lengths if length > start)])
        return list(takewhile(lambda token: token >= 0, self.tokens.ids[start:end]))

    # What comes out of it

    def end_prefill(self) -> None:
        self._prefilled_at = perf_counter()

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return min(self._runtime.capacity.context - len(self.tokens.ids), self.max_tokens - len(self.appended))

    @property
    def backlog(self) -> list[int]:
        """The decoder's tokens that are not appended yet."""
        return self.decoder.tokens[len(self.appended) :]

    def append(self, logits: Logits | None, *, forced: bool) -> None:
        """Appends the first token of the backlog. The logits give its logprob."""
        token, ends, scores = self.decoder.tokens[len(self.appended)], self._runtime.vocabulary.ends, None
        if logits is not None and self.request.logprobs is not None:
            scores = score(logits, ends if token in ends else {token}, self.request.logprobs)
        self.appended.append(TokenInfo(scores, forced))
        self.tokens.append(token)
        if token in ends:
            self.finish_reason = "stop"

    def emit(self, length: int) -> None:
        """Passes the reply up to `length` to the output processor, which may end it, as at a stop string."""
        for index in range(self._num_emitted, min(length, len(self.appended))):
            self._num_emitted += 1
            if not self.request.output_processor.process_token(self.decoder.tokens[index], self.appended[index].scores):
                self.finish_reason = "stop"
                del self.appended[self._num_emitted :]
                return

    def finish(self) -> None:
        """Tells the output processor how the reply ended."""
        self.emit(0 if self.dead_end else len(self.appended))
        usage = Usage(
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self._num_cached,
            completion_tokens=len(self.appended),
            forced_tokens=sum(token.forced for token in self.appended),
            drafted_tokens=sum(token.drafted for token in self.appended),
        )
        if self.dead_end:
            self.dead_end.usage = usage
            self.request.output_processor.fail(self.dead_end)
            return
        assert self.finish_reason
        now = perf_counter()
        prefilled_at = self._prefilled_at or now
        prefill = prefilled_at - (self._started_at or now)
        timings = Timings(prefill=prefill, decode=now - prefilled_at, masking=self.decoder.stopwatch.seconds)
        closed = self.decoder.closed if self.finish_reason == "length" else None
        dropped = Dropped(tokens=self._num_dropped)
        self.request.output_processor.finish(
            Finish(self.finish_reason, usage, dropped=dropped, closed=closed or (), timings=timings)
        )

    # Rarer cases: rollback, preemption, images and checkpoints

    def roll_back(self) -> bool:
        """Removes the tokens that the decoder has rejected since the last call. False if there are none."""
        length, self.decoder.lowest = self.decoder.lowest, len(self.decoder.tokens)
        if length < self._rollback_limit:
            self.dead_end = DeadEnd("the reply would have to go back further than its window")
            self.finish_reason = "stop"
            return True
        if length >= len(self.appended):
            return False
        self.tokens.truncate(len(self.tokens) - len(self.appended) + length)
        del self.appended[length:]
        self.entry.num_computed = min(self.entry.num_computed, len(self.tokens))
        self.sampler.reset()
        return True

    @property
    def num_settled(self) -> int:
        """Of `tokens`: those that no rollback can remove."""
        return len(self.tokens) - max(0, len(self.appended) - self.decoder.settled)

    @property
    def fills_context(self) -> bool:
        return len(self.tokens.ids) >= self._runtime.capacity.context

    def detach(self) -> None:
        """Leaves its entry to the cache, and keeps the tokens to resume from: all, unless they fill the context."""
        ids, head, context = self.tokens.ids, self.request.window_head, self._runtime.capacity.context
        if self.fills_context and head is not None:
            ids = slide(ids, head, context - 1, context)
            self._rollback_limit = max(0, len(self.appended) - (len(ids) - head) + 1)
            self._num_dropped += len(self.tokens) - len(ids)
            self.checkpoints_due = []
        self.tokens = self.tokens.with_ids(ids)
        self.entry = CacheEntry(self.tokens, self.owner, reply_from=self.entry.reply_from)
        self.debt = 0  # others may wait for the prefill with which it resumes

    @property
    def next_image(self) -> ImageChunk | None:
        """The image that the pending tokens begin with."""
        return self.request.images.get(self.tokens.ids[self.entry.num_computed])

    @property
    def is_checkpoint_due(self) -> bool:
        length = self.entry.num_computed
        return length in self._checkpoint_lengths and length not in self.entry.checkpoints

    @property
    def _checkpoint_lengths(self) -> list[int]:
        point = self.entry.rollback_point
        return [*self.checkpoints_due, point] if point else self.checkpoints_due

    def mark_branch(self, others: Prompts) -> None:
        """Plans a checkpoint where its prompt branches from theirs, unless it is past that place."""
        if not (others and self.request.reuse) or self.is_decoding:
            return
        entry = self.entry
        lengths = (at for at in shared_lengths(self.tokens, others) if entry.num_computed <= at < entry.reply_from)
        if at := best_branch(lengths, {*entry.checkpoints, *self.checkpoints_due}):
            self.checkpoints_due = sorted({*self.checkpoints_due, at})
            # The earlier of two serves more prompts, so it is the one to keep unless the later saves twice as much.
            earlier, later = sorted((entry.branch, at))
            entry.branch = earlier if 2 * earlier > later else later

    def _plan_checkpoints(self) -> list[int]:
        """Where the request asks, at the last turn, which templates rewrite, and at the end, to regenerate from."""
        length = len(self.tokens)
        # The cached prefix may be split into another number of tokens than the request's.
        asked = (boundary + length - len(self.request.prompt) for boundary in self.request.boundaries)
        return sorted(at for at in {*asked, self.entry.reply_from, length - 1} if 0 < at < length)

    def _last_turn_start(self) -> int:
        """The index after the prompt's last end-of-turn token; 0 if it has none."""
        ids, ends = self.tokens.ids, self._runtime.vocabulary.ends
        return next((index for index in range(len(ids) - 1, 0, -1) if ids[index - 1] in ends), 0)
