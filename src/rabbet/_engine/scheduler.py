"""The engine's thread, and its step: schedule a batch, run the model on it, postprocess the logits."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import chain
from queue import SimpleQueue
from typing import TypeVar

from rabbet._core.errors import BackendError, ContextOverflow, InvalidRequest, RabbetError, RequestFailed
from rabbet._core.salt import salted
from rabbet._engine.adapters import Adapters, AdapterSchedule, under_adapter
from rabbet._engine.chunks import Chunks
from rabbet._engine.deferral import is_background_saturated, is_being_prefilled, would_share_more, would_slow_others
from rabbet._engine.fairness import Loads, rotated
from rabbet._engine.kv.branches import Prompts, prompts_of
from rabbet._engine.kv.cache import CacheEntry, KVCache, PrefixMatch
from rabbet._engine.kv.snapshot import Snapshot
from rabbet._engine.request import Owner, Request
from rabbet._engine.runtime import Feed, Logits, Runtime
from rabbet._engine.sequence import Sequence, Status
from rabbet._engine.speculative.proposer import Proposer
from rabbet._engine.speculative.selection import Drafts, select, select_apart
from rabbet._engine.throttle import Throttle, charging
from rabbet._engine.token_generator import TokenGenerator

T = TypeVar("T")
Batch = dict[Sequence, Feed]

_HEADROOM = 64  # cells kept free for each running sequence, so that admitting one does not preempt another at once


class Engine:
    """Owns the one thread that may use the runtime. Other threads reach it through a queue of calls."""

    def __init__(self, runtime: Runtime, proposers: Iterable[Proposer] = (), adapters: Adapters | None = None) -> None:
        self.runtime = runtime
        self.adapters = dict(adapters.digests) if adapters else {}
        # Of the saved state, for each adapter and for none.
        self.fingerprints: dict[str | None, str] = {None: runtime.fingerprint}
        self.fingerprints.update({name: f"{runtime.fingerprint} {digest}" for name, digest in self.adapters.items()})
        self.cache = KVCache(runtime)
        self._proposers = list(proposers)
        self.scheduler = Scheduler(runtime, self.cache, self._proposers, AdapterSchedule(adapters))
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._loop, name="rabbet-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Callable[[], None]:
        """Queues a request, from any thread. Calling the result cancels it within one step."""
        self.validate(request)
        sequence = Sequence(request, self.cache.new_buffer(request.prompt), self.runtime)
        self._post(lambda: self.scheduler.add(sequence))
        return sequence.cancelled.set  # not the sequence, whose KV state the caller would then keep alive

    def step(self) -> None:
        batch = self.scheduler.schedule()
        logits = self.run(batch)
        self.scheduler.postprocess(batch, logits)

    def run(self, batch: Batch) -> list[list[Logits]]:
        """One forward pass."""
        return self.runtime.decode(list(batch.values())) if batch else []

    # The thread, and how others reach it. The step itself goes on in `Scheduler`

    def _loop(self) -> None:
        while self._take_calls():
            try:
                self.step()
                if self.scheduler.is_idle and self._calls.empty():
                    self.runtime.rest()
            except Exception as error:  # whatever went wrong, the callers must hear of it and the thread must live
                self.scheduler.fail_running(error)
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            sequence.request.output_processor.fail(BackendError("the model is closed"))
        self.cache.idle.clear()
        for proposer in self._proposers:
            proposer.close()
        self.runtime.close()

    def _take_calls(self) -> bool:
        """Blocks while there is nothing to do. False once the engine is closed."""
        while not self._calls.empty() or (self.scheduler.is_idle and not self._closed):
            self._calls.get()()
        return not self._closed or not self._calls.empty()

    def _post(self, call: Callable[[], None]) -> None:
        if not self._closed and not self._thread.is_alive():
            raise BackendError("the model was loaded before a fork: load it in the process that uses it")
        self._calls.put(call)
        if self._closed:  # checked last, so that no caller waits for a call that will never be taken
            raise BackendError("the model is closed")

    def validate(self, request: Request) -> None:
        context, size = self.runtime.capacity.context, len(self.runtime.vocabulary.pieces)
        if not request.prompt or request.prompt[-1] < 0:
            raise InvalidRequest("the prompt is empty, or ends in an image")
        if len(request.prompt) >= context:
            raise ContextOverflow(len(request.prompt), context)
        if (token := max(request.sampling.logit_bias, default=0)) >= size:
            raise InvalidRequest(f"logit_bias names token {token}, but the model has only {size}", "logit_bias")

    def between_steps(self, work: Callable[[], T]) -> T:
        """Does `work` on the engine's thread, and waits for its result."""
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        self._post(call)
        return result.result()

    def cached_length(self, tokens: list[int], salt: str | None, adapter: str | None = None) -> int:
        prompt = self.cache.new_buffer(tokens)
        return self.between_steps(lambda: self.cache.match(prompt, salt, adapter).covered)

    def snapshot(self, tokens: list[int], salt: str | None, adapter: str | None = None) -> Snapshot | None:
        prompt = self.cache.new_buffer(tokens)
        return self.between_steps(lambda: self.cache.snapshot(prompt, salt, adapter))

    def adopt(self, snapshot: Snapshot, salt: str | None, adapter: str | None = None) -> None:
        self.between_steps(lambda: self.cache.adopt(snapshot, salt, adapter))

    def warm_up(self) -> None:
        self.between_steps(self.runtime.warm_up)

    def close(self) -> None:
        self._closed = True
        self._calls.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()


class Scheduler:
    """Continuous batching with chunked prefill: any pass may hold prefill and decode tokens of many sequences."""

    def __init__(self, runtime: Runtime, cache: KVCache, proposers: list[Proposer], adapters: AdapterSchedule) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._runtime = runtime
        self._cache = cache
        self._adapters = adapters
        self._proposers = [] if runtime.capacity.recurrent and not runtime.capacity.rollback else proposers
        self._generator = TokenGenerator(runtime.capacity.costs, self._proposers)
        self._throttle = Throttle()
        self._image_queue: list[Sequence] = []  # the running ones, in the order in which their images are prefilled

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    @contextmanager
    def _isolated(self, sequence: Sequence) -> Iterator[None]:
        """Work for one sequence: under its cache salt, and failing no other if it raises."""
        try:
            with salted(sequence.owner.salt):
                yield
        except Exception as error:
            self._remove(sequence, Status.FINISHED)
            sequence.request.output_processor.fail(error if isinstance(error, RabbetError) else _failure(error))
            if sequence.entry.slot is not None:
                self._cache.discard(sequence.entry)

    # Before the pass

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        for other in self.running:
            other.mark_branch(self._branching([sequence.entry], other.owner))

    def schedule(self) -> Batch:
        self._drop_cancelled()
        deferred: set[Sequence] = set()
        while self.waiting and self._admit_next(deferred):
            pass
        self._adapters.choose(sequence.owner for sequence in self.running)
        self._prefill_image()
        while len(self.running) > 1 and self._cache.free_cells() < len(self.running):
            self._preempt(Loads(self.running).heaviest())
        return self._build_batch()

    def _admit_next(self, deferred: set[Sequence]) -> bool:
        """Starts the first in line of the client with fewest running, or preempts for it. False if it has to wait."""
        loads, has_slot = Loads(self.running), len(self.running) < self._runtime.capacity.slots
        for sequence in sorted((each for each in self.waiting if each not in deferred), key=loads.of):
            if not (has_slot or loads.victim_for(sequence)):
                break
            if not (match := self._match_or_defer(sequence, loads)):
                deferred.add(sequence)
                continue
            if has_slot and self._has_cells_for(sequence):
                self._start(sequence, match)
            elif victim := loads.victim_for(sequence):
                self._preempt(victim)
            else:
                break
            return True
        return False

    def _match_or_defer(self, sequence: Sequence, loads: Loads) -> PrefixMatch | None:
        """Its longest cached prefix. None if it does better to wait, in which case it holds up no other."""
        running, capacity = self.running, self._runtime.capacity
        if sequence.request.background and is_background_saturated(sequence, running, capacity.costs):
            return None
        if sequence.cells_needed and would_slow_others(sequence, running, loads, capacity):
            return None  # by its last match, since matching at every step would be slow
        match = PrefixMatch()
        if sequence.request.reuse or sequence.status is Status.PREEMPTED:
            match = self._cache.match(sequence.tokens, *sequence.owner.scope)
            if is_being_prefilled(sequence, match, running):
                return None
        sequence.cells_needed = self._cache.cells_needed(sequence.tokens, match)
        sequence.num_uncached = len(sequence.tokens) - match.covered
        return None if would_slow_others(sequence, running, loads, capacity) else match

    def _has_cells_for(self, sequence: Sequence) -> bool:
        reserved = sum(other.num_pending + _HEADROOM for other in self.running)
        return not self.running or sequence.cells_needed + reserved <= self._cache.free_cells()

    def _start(self, sequence: Sequence, match: PrefixMatch) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        for other in self.waiting:
            if would_share_more(other, sequence):
                other.cells_needed = 0
        queued = (other.entry for other in self.waiting)
        others = self._branching(chain(self._cache.running, self._cache.idle, queued), sequence.owner)
        entry = self._cache.allocate(sequence.tokens, match, sequence.owner)
        with self._isolated(sequence):
            sequence.start(entry)
            sequence.mark_branch(others)
            self._generator.start(sequence)
        self._update(sequence)

    def _branching(self, entries: Iterable[CacheEntry], owner: Owner) -> Prompts:
        """The prompts to plan a checkpoint for. Other models share a prefix of any length without one."""
        return prompts_of(entries, owner) if self._runtime.capacity.needs_checkpoints else []

    def _build_batch(self) -> Batch:
        capacity = self._runtime.capacity
        ready = [sequence for sequence in under_adapter(self.running, self._adapters.active) if not sequence.next_image]
        ready = self._throttle.admitted(ready)
        chunks = Chunks(ready, capacity, self._cache.free_cells())
        for proposer in self._proposers:
            proposer.prepare(ready)
        choose = select_apart if capacity.recurrent else select
        drafts = choose(self._propose(chunks, len(ready)), chunks.budget, capacity.costs)
        sizes = chunks.sizes_beside(sum(len(run.tokens) for runs in drafts.values() for run in runs))
        batch = {
            sequence: self._generator.feed(sequence, size, drafts.get(sequence, []))
            for sequence, size in sizes.items()
            if sequence.status is Status.RUNNING
        }
        self._adapters.charge(capacity.costs.of(sum(len(feed.tokens) for feed in batch.values())) if batch else 0)
        return batch

    def _propose(self, chunks: Chunks, sequences: int) -> Drafts:
        """Proposing takes time too, so each goes no further than twice its share of the rows."""
        drafts, budget = Drafts(), chunks.budget
        for sequence in chunks.whole:
            limit = self._runtime.capacity.draft_limit(sequence.num_pending, sequences)
            rows = min(budget.rows, 2 * budget.rows // len(chunks.whole))
            with self._isolated(sequence):
                drafts[sequence] = self._generator.propose(sequence, budget.tokens + budget.displaceable, rows, limit)
        return drafts

    # After the pass

    def postprocess(self, batch: Batch, logits: list[list[Logits]]) -> None:
        for (sequence, feed), rows in zip(batch.items(), logits, strict=True):
            with self._isolated(sequence), charging(sequence):
                self._generator.generate(sequence, feed, rows)
            self._update(sequence)

    def _update(self, sequence: Sequence) -> None:
        """Brings the KV cache and the queues in line with the sequence's new tokens."""
        if sequence.status is not Status.RUNNING:  # it has failed
            return
        self._cache.commit(sequence.entry, finished=sequence.finish_reason is not None, settled=sequence.num_settled)
        if sequence.finish_reason:
            self._finish(sequence)
        elif sequence.fills_context:
            self._preempt(sequence)  # it comes back with its window slid
        elif sequence.is_checkpoint_due:
            self._cache.checkpoint(sequence.entry)

    def _finish(self, sequence: Sequence) -> None:
        # The caller hears first: offloading can wait, and its failure is not this reply's.
        with self._isolated(sequence):
            sequence.finish()
        if sequence.status is not Status.FINISHED:
            self._remove(sequence, Status.FINISHED)
            if sequence.entry.slot is not None:
                self._cache.free(sequence.entry)

    def _remove(self, sequence: Sequence, status: Status) -> None:
        """Takes it off its queue, for good or until there is room again."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif status is Status.PREEMPTED:
            self.running.remove(sequence)
            self.waiting.insert(0, sequence)
        else:
            self.running.remove(sequence)
            self.waiting = rotated(self.waiting, sequence.owner)
            for other in self.waiting:
                other.requeue_after(sequence)
            self._image_queue = [other for other in self._image_queue if other is not sequence]
        sequence.status = status
        for proposer in self._proposers:
            with suppress(Exception):  # the queues and the cache must stay in step, and drafts only affect speed
                proposer.release(sequence)

    # Rarer cases: preemption, images, cancellation and failure

    def _preempt(self, sequence: Sequence) -> None:
        """Frees its cells. It waits at the head of the queue, and resumes from its offloaded state."""
        entry = sequence.entry
        self._remove(sequence, Status.PREEMPTED)
        sequence.detach()
        self._cache.free(entry, preempted=True)

    def _prefill_image(self) -> None:
        """An image needs a pass of its own. Each step runs one at most, and owners take turns."""
        queue = [each for each in dict.fromkeys([*self._image_queue, *self.running]) if each.status is Status.RUNNING]
        for sequence in queue:
            if (image := sequence.next_image) and sequence.owner.adapter == self._adapters.active:
                self._image_queue = rotated(queue, sequence.owner)
                while self._cache.free_cells() < image.cells and sequence in self.running:
                    self._preempt(Loads(self.running).heaviest())
                if sequence in self.running:
                    with self._isolated(sequence):
                        self._runtime.prefill_image(*sequence.next_position, image)
                        sequence.entry.advance(image.cells)
                    self._adapters.charge(self._runtime.capacity.costs.of(image.cells))
                    self._update(sequence)
                return
        self._image_queue = []

    def _drop_cancelled(self) -> None:
        for sequence in [*self.running, *self.waiting]:
            if sequence.cancelled.is_set():
                sequence.finish_reason = "cancelled"
                self._finish(sequence)

    def fail_running(self, cause: Exception) -> None:
        """For a failure of the runtime itself. Waiting sequences still get their turn."""
        for sequence in self.running[:]:
            self._remove(sequence, Status.FINISHED)
            sequence.request.output_processor.fail(_failure(cause, BackendError))
        self._cache.reset()


def _failure(cause: Exception, kind: type[BackendError] = RequestFailed) -> BackendError:
    error = kind(f"generation failed: {cause}")
    error.__cause__ = cause
    return error
