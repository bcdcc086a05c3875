"""The one thread that owns the runtime. Each step gathers every sequence's tokens into a batch, decodes and samples."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from rabbet._engine.cache import Cache, Match
from rabbet._engine.drafts.drafter import Offer
from rabbet._engine.drafts.lessons import Lessons
from rabbet._engine.request import Request
from rabbet._engine.runtime import Feed, Runtime
from rabbet._engine.sequence import Sequence
from rabbet._engine.snapshot import Snapshot
from rabbet._errors import BackendError, ContextOverflow, InvalidRequest, RabbetError

T = TypeVar("T")

_HEADROOM = 64  # cells for a new sequence's first tokens, so that it need not make room again at once
_WORTH_WAITING = 32  # tokens that another sequence is about to read


class Engine:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._cache = Cache(runtime)
        self._lessons = Lessons()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="rabbet-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Callable[[], None]:
        """Starts a reply, from any thread. Calling the result stops it within one batch."""
        self._check(request)
        sequence = Sequence(request, self._cache.transcribe(request.prompt), self.runtime)
        self._post(lambda: self._waiting.append(sequence))
        return sequence.cancelled.set  # not the sequence, whose state the caller would then keep alive

    def cached_length(self, tokens: list[int]) -> int:
        prompt = self._cache.transcribe(tokens)
        return self._between_steps(lambda: self._cache.find(prompt).covered)

    def snapshot(self, tokens: list[int]) -> Snapshot | None:
        prompt = self._cache.transcribe(tokens)
        return self._between_steps(lambda: self._cache.snapshot(prompt))

    def adopt(self, snapshot: Snapshot) -> None:
        self._between_steps(lambda: self._cache.adopt(snapshot))

    def warm_up(self) -> None:
        self._between_steps(self.runtime.warm_up)

    def close(self) -> None:
        self._closed = True
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, errand: Callable[[], None]) -> None:
        if not self._closed and not self._thread.is_alive():
            raise BackendError("the model was loaded before a fork: load it in the process that uses it")
        self._inbox.put(errand)
        if self._closed:  # checked last, so that nothing is left unanswered in the inbox
            raise BackendError("the model is closed")

    def _between_steps(self, work: Callable[[], T]) -> T:
        result: Future[T] = Future()

        def errand() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        self._post(errand)
        return result.result()

    def _check(self, request: Request) -> None:
        context, size = self.runtime.capacity.context, len(self.runtime.vocabulary.pieces)
        if not request.prompt or request.prompt[-1] < 0:
            raise InvalidRequest("the prompt is empty, or ends in an image")
        if len(request.prompt) >= context:
            raise ContextOverflow(len(request.prompt), context)
        if (token := max(request.sampling.logit_bias, default=0)) >= size:
            raise InvalidRequest(f"logit_bias names token {token}, but the model has only {size}", "logit_bias")

    def _work(self) -> None:
        while self._take_requests():
            try:
                self._step()
                if not (self._running or self._waiting) and self._inbox.empty():
                    self.runtime.rest()
            except Exception as error:  # whatever went wrong, the callers must hear of it and the thread must live
                self._fail_running(error)
        for sequence in [*self._running, *self._waiting]:
            sequence.request.listener.fail(BackendError("the model is closed"))
        self._cache.idle.clear()
        self.runtime.close()

    def _take_requests(self) -> bool:
        while not self._inbox.empty() or not (self._running or self._waiting or self._closed):
            self._inbox.get()()
        return not self._closed or not self._inbox.empty()

    def _step(self) -> None:
        self._drop_cancelled()
        self._admit()
        self._read_a_picture()
        if batch := self._gather():
            for sequence, rows in zip(batch, self.runtime.decode(list(batch.values())), strict=True):
                self._attempt(sequence, partial(sequence.advance, rows))

    def _drop_cancelled(self) -> None:
        for sequence in [*self._running, *self._waiting]:
            if sequence.cancelled.is_set():
                sequence.writer.reason = "cancelled"
                self._settle(sequence)

    def _admit(self) -> None:
        for sequence in list(self._waiting):
            if len(self._running) == self.runtime.capacity.slots:
                return
            if sequence.request.patient and self._has_enough_patient():
                continue
            prompt = sequence.entry.transcript
            match = self._cache.find(prompt) if sequence.reuses else Match()
            if sequence.reuses and self._is_being_read(sequence, match):
                continue
            promised = sum(other.unread + _HEADROOM for other in self._running)
            if self._running and self._cache.cells_to_open(prompt, match) + promised > self._cache.free_cells():
                return
            self._waiting.remove(sequence)
            self._running.append(sequence)
            self._start(sequence, match)

    def _has_enough_patient(self) -> bool:
        """Beyond an ample pass, more sequences only slow it: each token's attention runs over all of their cells."""
        return self.runtime.capacity.costs.is_ample(sum(s.demand for s in self._running if s.request.patient))

    def _start(self, sequence: Sequence, match: Match) -> None:
        entry = self._cache.open(sequence.entry.transcript, match)
        self._attempt(sequence, partial(sequence.resume, entry, self._lessons))

    def _is_being_read(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running sequence is about to read much of this prompt, which can then be shared."""
        for other in self._running:
            if other.unread >= _WORTH_WAITING or other.boundaries[-1:] > [other.entry.read]:
                theirs, ours = other.entry.transcript.meetings(sequence.entry.transcript)
                if theirs[-1] > other.entry.read and ours[-1] >= match.covered + _WORTH_WAITING:
                    return True
        return False

    def _read_a_picture(self) -> None:
        """An image is a batch of its own."""
        for sequence in self._running:
            if picture := sequence.picture:
                while self._cache.free_cells() < picture.cells and sequence in self._running:
                    self._suspend(self._running[-1])
                if sequence in self._running:
                    self._attempt(sequence, sequence.read_picture)
                return

    def _attempt(self, sequence: Sequence, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._fail(sequence, error)
        else:
            self._settle(sequence)

    def _gather(self) -> dict[Sequence, Feed]:
        """Replies under way go first, so that a long prompt stalls nobody."""
        while len(self._running) > 1 and self._cache.free_cells() < len(self._running):
            self._suspend(self._running[-1])
        capacity = self.runtime.capacity
        room, outputs = min(capacity.batch, self._cache.free_cells()), capacity.outputs
        batch: dict[Sequence, Feed] = {}
        queue = sorted((s for s in self._running if not s.picture), key=lambda sequence: sequence.unread)
        if writing := [sequence for sequence in queue if sequence.writing]:  # their readers wait for each whole batch
            room = min(room, len(queue) + sum(sequence.unread for sequence in writing) + capacity.batch // 4)
        size = min(room, sum(sequence.unread for sequence in queue))
        for position, sequence in enumerate(queue, 1):
            behind = len(queue) - position  # each of them is owed one token and one row of logits
            try:
                batch[sequence] = feed = sequence.feed(Offer(room - behind, outputs - behind, size, len(queue)))
            except Exception as error:
                self._fail(sequence, error)
                continue
            size += max(0, len(feed.tokens) - sequence.unread)
            room, outputs = room - len(feed.tokens), outputs - len(feed.outputs)
        return batch

    def _suspend(self, sequence: Sequence) -> None:
        """Frees a sequence's cells. It waits at the head of the queue, and goes on from its parked state."""
        entry = sequence.entry
        sequence.suspend(self._cache.transcribe)
        self._running.remove(sequence)
        self._waiting.appendleft(sequence)
        self._cache.close(entry, resumes=True)

    def _settle(self, sequence: Sequence) -> None:
        entry = sequence.entry
        if sequence.writer.reason:
            # The caller hears first: parking can wait, and its failure is not this reply's.
            sequence.finish()
            (self._running if sequence in self._running else self._waiting).remove(sequence)
            if entry.slot is not None:
                self._cache.close(entry)
        elif sequence.full:
            self._suspend(sequence)
        elif entry.read in sequence.boundaries and entry.read not in entry.checkpoints:
            self._cache.checkpoint(entry)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """One reply's fault is no reason to end the others."""
        self._running.remove(sequence)
        sequence.request.listener.fail(error if isinstance(error, RabbetError) else _as_backend_error(error))
        self._cache.discard(sequence.entry)

    def _fail_running(self, cause: Exception) -> None:
        for sequence in self._running:
            sequence.request.listener.fail(_as_backend_error(cause))
        self._running.clear()
        self._cache.reset()


def _as_backend_error(cause: Exception) -> BackendError:
    error = BackendError(f"generation failed: {cause}")
    error.__cause__ = cause
    return error
