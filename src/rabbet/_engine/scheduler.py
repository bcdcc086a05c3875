"""The one thread that owns the runtime. Each step gathers every sequence's tokens into a batch, decodes and samples."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from rabbet._core.errors import BackendError, ContextOverflow, InvalidRequest, RabbetError
from rabbet._core.salt import salted
from rabbet._engine.fairness import Loads, divide, rotated
from rabbet._engine.kv.cache import Cache, Match
from rabbet._engine.kv.snapshot import Snapshot
from rabbet._engine.request import Owner, Request
from rabbet._engine.runtime import Feed, Runtime
from rabbet._engine.sequence import Sequence
from rabbet._engine.speculative.drafter import Offer
from rabbet._engine.speculative.lessons import LessonsBySalt

T = TypeVar("T")

_HEADROOM = 64  # cells for a new sequence's first tokens, so that it need not make room again at once
_WORTH_WAITING = 32  # tokens that another sequence is about to read


class Engine:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._cache = Cache(runtime)
        self._lessons = LessonsBySalt()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self._picture_turns: list[Sequence] = []  # those that run, in the order in which their images are read
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="rabbet-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Callable[[], None]:
        """Starts a reply, from any thread. Calling the result stops it within one batch."""
        self._check(request)
        sequence = Sequence(request, self._cache.transcribe(request.prompt), self.runtime)
        self._post(lambda: self._waiting.append(sequence))
        return sequence.cancelled.set  # not the sequence, whose state the caller would then keep alive

    def cached_length(self, tokens: list[int], salt: str | None) -> int:
        prompt = self._cache.transcribe(tokens)
        return self._between_steps(lambda: self._cache.find(prompt, salt).covered)

    def snapshot(self, tokens: list[int], salt: str | None) -> Snapshot | None:
        prompt = self._cache.transcribe(tokens)
        return self._between_steps(lambda: self._cache.snapshot(prompt, salt))

    def adopt(self, snapshot: Snapshot, salt: str | None) -> None:
        self._between_steps(lambda: self._cache.adopt(snapshot, salt))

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
            sequence.request.output_processor.fail(BackendError("the model is closed"))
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
        passed_over: set[Sequence] = set()
        while self._waiting and self._admit_next(passed_over):
            pass

    def _admit_next(self, passed_over: set[Sequence]) -> bool:
        """Starts the first in line of whoever has fewest running, or preempts for it. False if it has to wait."""
        loads, full = Loads(self._running), len(self._running) == self.runtime.capacity.slots
        for sequence in sorted((s for s in self._waiting if s not in passed_over), key=loads.of):
            if full and not loads.yielding_to(sequence):
                break
            if not (match := self._match_unless_waiting(sequence)):
                passed_over.add(sequence)
                continue
            if not full and self._has_cells_for(sequence, match):
                self._waiting.remove(sequence)
                self._running.append(sequence)
                self._start(sequence, match)
            elif yielding := loads.yielding_to(sequence):
                self._suspend(yielding)
            else:
                break
            return True
        return False

    def _match_unless_waiting(self, sequence: Sequence) -> Match | None:
        """None for one that waits for its own good, and so holds up no other."""
        if sequence.request.patient and self._has_enough_patient(sequence.owner):
            return None
        if not sequence.reuses:
            return Match()
        match = self._cache.find(sequence.entry.transcript, sequence.owner.salt)
        return None if self._is_being_read(sequence, match) else match

    def _has_cells_for(self, sequence: Sequence, match: Match) -> bool:
        promised = sum(other.unread + _HEADROOM for other in self._running)
        needed = self._cache.cells_to_open(sequence.entry.transcript, match)
        return not self._running or needed + promised <= self._cache.free_cells()

    def _has_enough_patient(self, owner: Owner) -> bool:
        """Beyond an ample pass, more sequences only slow it: each token's attention runs over all of their cells."""
        patient = [sequence for sequence in self._running if sequence.request.patient]
        has_a_turn = any(sequence.owner == owner for sequence in patient)
        return has_a_turn and self.runtime.capacity.costs.is_ample(sum(sequence.demand for sequence in patient))

    def _start(self, sequence: Sequence, match: Match) -> None:
        entry = self._cache.open(sequence.entry.transcript, match, sequence.owner)
        self._attempt(sequence, partial(sequence.resume, entry, self._lessons.of(sequence.owner)))

    def _is_being_read(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running sequence is about to read much of this prompt, which can then be shared."""
        for other in self._running:
            if other.owner.salt != sequence.owner.salt:
                continue
            if other.unread >= _WORTH_WAITING or other.boundaries[-1:] > [other.entry.read]:
                theirs, ours = other.entry.transcript.meetings(sequence.entry.transcript)
                if theirs[-1] > other.entry.read and ours[-1] >= match.covered + _WORTH_WAITING:
                    return True
        return False

    def _read_a_picture(self) -> None:
        """An image is a batch of its own."""
        turns = [s for s in dict.fromkeys([*self._picture_turns, *self._running]) if s in self._running]
        for sequence in turns:
            if picture := sequence.picture:
                self._picture_turns = rotated(turns, sequence.owner)
                while self._cache.free_cells() < picture.cells and sequence in self._running:
                    self._suspend(Loads(self._running).heaviest())
                if sequence in self._running:
                    self._attempt(sequence, sequence.prefill_image)
                return
        self._picture_turns = []

    def _attempt(self, sequence: Sequence, work: Callable[[], None]) -> None:
        try:
            with salted(sequence.owner.salt):
                work()
        except Exception as error:
            self._fail(sequence, error)
        else:
            self._settle(sequence)

    def _gather(self) -> dict[Sequence, Feed]:
        """Replies under way and short prompts go first, but half of the room is set aside, so that nobody starves."""
        while len(self._running) > 1 and self._cache.free_cells() < len(self._running):
            self._suspend(Loads(self._running).heaviest())
        capacity = self.runtime.capacity
        room, outputs = min(capacity.batch, self._cache.free_cells()), capacity.outputs
        batch: dict[Sequence, Feed] = {}
        ready = [sequence for sequence in self._running if not sequence.picture]
        queue = sorted(ready, key=lambda sequence: sequence.unread)
        if writing := [sequence for sequence in queue if sequence.writing]:  # their readers wait for each whole batch
            room = min(room, len(queue) + sum(sequence.unread for sequence in writing) + capacity.batch // 4)
        size = min(room, sum(sequence.unread for sequence in queue))
        shares = divide(max(0, room - len(queue)) // 2, [sequence for sequence in ready if sequence.unread > 1])
        for position, sequence in enumerate(queue, 1):
            shares.pop(sequence, None)
            behind = len(queue) - position  # each of them is owed its share, one token more, and one row of logits
            offer = Offer(room - behind - sum(shares.values()), outputs - behind, size, len(queue))
            try:
                with salted(sequence.owner.salt):
                    batch[sequence] = feed = sequence.feed(offer)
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
        self._waiting.insert(0, sequence)
        self._cache.close(entry, resumes=True)

    def _settle(self, sequence: Sequence) -> None:
        entry = sequence.entry
        if sequence.writer.reason:
            # The caller hears first: parking can wait, and its failure is not this reply's.
            with salted(sequence.owner.salt):
                sequence.finish()
            if sequence in self._running:
                self._retire(sequence)
            else:
                self._waiting.remove(sequence)
            if entry.slot is not None:
                self._cache.close(entry)
        elif sequence.full:
            self._suspend(sequence)
        elif entry.read in sequence.boundaries and entry.read not in entry.checkpoints:
            self._cache.checkpoint(entry)

    def _retire(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._waiting = rotated(self._waiting, sequence.owner)
        self._picture_turns = [other for other in self._picture_turns if other is not sequence]

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """One reply's fault is no reason to end the others."""
        self._retire(sequence)
        sequence.request.output_processor.fail(error if isinstance(error, RabbetError) else _as_backend_error(error))
        self._cache.discard(sequence.entry)

    def _fail_running(self, cause: Exception) -> None:
        for sequence in self._running:
            sequence.request.output_processor.fail(_as_backend_error(cause))
        self._running.clear()
        self._cache.reset()


def _as_backend_error(cause: Exception) -> BackendError:
    error = BackendError(f"generation failed: {cause}")
    error.__cause__ = cause
    return error
