"""One request on its way through the engine: what it feeds the model next, and how much of that stands."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, chain, takewhile

from rabbet._core.events import Dropped, Finish, Timings, Usage
from rabbet._engine.images import ImageChunk
from rabbet._engine.kv.cache import Entry
from rabbet._engine.kv.offload import clip
from rabbet._engine.kv.sliding_window import slide
from rabbet._engine.request import Request
from rabbet._engine.runtime import Feed, Logits, Runtime
from rabbet._engine.speculative.drafter import Offer
from rabbet._engine.speculative.lessons import Lessons
from rabbet._engine.token_generator import TokenGenerator
from rabbet._engine.transcript import Transcript


class Sequence:
    def __init__(self, request: Request, prompt: Transcript, runtime: Runtime) -> None:
        self.request = request
        self.owner = request.owner
        self.entry = Entry(prompt)  # not in the cache until `resume`
        self.writer = TokenGenerator(request, prompt, runtime)
        self.cancelled = threading.Event()
        self.boundaries: list[int] = []  # where checkpoints are due
        self._runtime = runtime
        self._fed = Feed(0, 0, ())
        self._fed_ahead = 0
        self._started_at: float | None = None
        self._read_at: float | None = None  # when the prompt had been read
        self._cached = self._slid = 0

    @property
    def unread(self) -> int:
        return len(self.entry.transcript) - self.entry.read

    @property
    def demand(self) -> int:
        """The tokens that it would add to the next pass, if it drafts as much as last time."""
        return self.unread + self._fed_ahead

    @property
    def reuses(self) -> bool:
        """One that had to make room always goes on from where it was."""
        return self.request.reuse or self._started_at is not None

    @property
    def writing(self) -> bool:
        return self._read_at is not None

    @property
    def full(self) -> bool:
        return len(self.entry.transcript) >= self._runtime.capacity.context

    @property
    def picture(self) -> ImageChunk | None:
        """The image that is next to be read."""
        return self.request.images.get(self.entry.transcript.tokens[self.entry.read])

    def finish(self) -> None:
        writer = self.writer
        writer.end()
        usage = Usage(
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self._cached,
            completion_tokens=len(writer.written),
            forced_tokens=sum(written.forced for written in writer.written),
            drafted_tokens=sum(written.drafted for written in writer.written),
        )
        if writer.dead_end:
            writer.dead_end.usage = usage
            self.request.output_processor.fail(writer.dead_end)
            return
        assert writer.reason
        closed = writer.course.closed if writer.reason == "length" else None
        dropped = Dropped(tokens=self._slid)
        self.request.output_processor.finish(
            Finish(writer.reason, usage, dropped=dropped, closed=closed or (), timings=self._timings())
        )

    def resume(self, entry: Entry, lessons: Lessons) -> None:
        """Takes its place in the cache: at the start, or again after it had to make room."""
        entry.reply_from, self.entry = self.entry.reply_from, entry
        if self._started_at is None:
            self._started_at = time.perf_counter()
            self._cached = len(self.request.prompt) - self.unread  # in the request's tokens, however the cache split it
            entry.reply_from = self._last_turn() or len(entry.transcript) - 1
            if self._runtime.capacity.needs_checkpoints:
                self._plan_checkpoints()
        self.writer.resume(entry.transcript, entry.read, Lessons() if self.request.repeatable else lessons)
        self._keep(min(entry.read, self.writer.shortest), entry.read)

    def suspend(self, transcribe: Callable[[list[int]], Transcript]) -> None:
        """Leaves the cache, with the tokens to go on from: all of them, unless they fill the context."""
        tokens, context = self.entry.transcript.tokens, self._runtime.capacity.context
        if self.full and self.request.window_head is not None:
            kept = slide(tokens, self.request.window_head, context - 1, context)
            self.writer.reachable = max(0, len(self.writer.written) - (len(kept) - self.request.window_head) + 1)
            self._slid, self.boundaries, tokens = self._slid + len(tokens) - len(kept), [], kept
        self.entry = Entry(transcribe(tokens), reply_from=self.entry.reply_from)

    def prefill_image(self) -> None:
        entry, picture = self.entry, self.picture
        assert picture and entry.slot is not None
        self._runtime.prefill_image(entry.slot, entry.transcript.position(entry.read), picture)
        entry.read += picture.cells

    def feed(self, offer: Offer) -> Feed:
        """The tokens to read next, and a draft if the offer leaves room."""
        entry = self.entry
        assert entry.slot is not None
        room = min([offer.tokens, *(boundary - entry.read for boundary in self.boundaries if boundary > entry.read)])
        tokens = list(takewhile(lambda token: token >= 0, entry.transcript.tokens[entry.read : entry.read + room]))
        wanted = []
        if len(tokens) == self.unread:
            runs = self.writer.ahead(replace(offer, tokens=room - len(tokens), rows=offer.rows - 1))
            wanted = list(accumulate(map(len, runs), initial=len(tokens) - 1))
            tokens += chain.from_iterable(runs)
            self._fed_ahead = len(tokens) - self.unread
        self._fed = Feed(entry.slot, entry.transcript.position(entry.read), tokens, wanted)
        return self._fed

    def advance(self, rows: list[Logits]) -> None:
        """Writes from the logits of the last feed, for as long as what was fed ahead proves right."""
        fed, start, tokens, writer = self._fed, self.entry.read, self.entry.transcript.tokens, self.writer
        logits_after = {start + index + 1: row for index, row in zip(fed.outputs, rows, strict=True)}
        fed_end = start + len(fed.tokens)
        if rows and self._read_at is None:
            self._read_at = time.perf_counter()
        right = min(len(tokens), fed_end)
        while right == len(tokens) and (logits := logits_after.pop(right, None)) is not None and not writer.reason:
            writer.shortest, index = right, len(writer.written)
            writer.write_next(logits)
            if writer.shortest < right:
                right = writer.shortest
                break
            guessed = right
            while right < min(len(tokens), fed_end) and tokens[right] == fed.tokens[right - start]:
                right += 1
            if right > guessed and index < len(writer.written):
                writer.written[index].drafted = not writer.written[index].forced
        self._keep(right, fed_end)

    def _timings(self) -> Timings:
        now = time.perf_counter()
        read_at = self._read_at or now
        reading = read_at - (self._started_at or now)
        return Timings(reading=reading, writing=now - read_at, masking=self.writer.course.stopwatch.seconds)

    def _keep(self, right: int, held: int) -> None:
        """Of the `held` tokens that the runtime has, keeps the state of those that are right."""
        entry, runtime = self.entry, self._runtime
        assert entry.slot is not None
        # The last token is read again if need be, since only that gives logits to go on from.
        entry.read = right if self.writer.reason else min(right, len(entry.transcript) - 1)
        if entry.read == held:
            return
        entry.checkpoints = {read: state for read, state in entry.checkpoints.items() if read <= entry.read}
        if not runtime.rewind(entry.slot, entry.transcript.position(entry.read)):
            entry.read = max(entry.checkpoints, default=0)
            restored = entry.read and runtime.restore(entry.slot, entry.checkpoints[entry.read], checkpoint=True)
            if not (restored and runtime.rewind(entry.slot, entry.transcript.position(entry.read))):
                runtime.rewind(entry.slot, 0)
                entry.read, entry.checkpoints = 0, {}
        if entry.blocks and entry.blocks[-1].end > entry.read:
            entry.blocks = clip(entry.blocks, entry.read)
        entry.loans = [loan for loan in entry.loans if loan.end <= entry.read]

    def _last_turn(self) -> int:
        """Where the prompt's last end token leaves off; 0 if it has none."""
        tokens, ends = self.entry.transcript.tokens, self._runtime.vocabulary.ends
        return next((length for length in range(len(tokens) - 1, 0, -1) if tokens[length - 1] in ends), 0)

    def _plan_checkpoints(self) -> None:
        """Also after the last end token, since templates rewrite what follows it, and for a regenerated reply."""
        length = len(self.entry.transcript)
        # The cached part may be split into another number of tokens than the request's.
        asked = (boundary + length - len(self.request.prompt) for boundary in self.request.boundaries)
        self.boundaries = sorted(n for n in {*asked, self.entry.reply_from, length - 1} if 0 < n < length)
