"""Runs an embedding model or a reranker: one thread packs the sequences of all waiting jobs into passes."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rabbet._core.errors import BackendError, RequestFailed

Floats = NDArray[np.float32]

_CLOSED = "the model is closed"
_LINGER = 0.01  # seconds before the runtime rests, so that a run of small requests keeps its threads


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int32]
    second: int = 0  # how many at the end have BERT's second token type


class EncoderRuntime(Protocol):
    width: int  # of a result
    batch: int  # tokens that are worth packing into a pass. A longer sequence has a pass to itself
    slots: int  # the most sequences in a pass

    def encode(self, sequences: Sequence[Tokens]) -> Floats:
        """A row for each."""

    def rest(self) -> None:
        """Called when there is nothing to do."""

    def close(self) -> None: ...


class _Job:
    def __init__(self, sequences: Sequence[Tokens], width: int, client: str) -> None:
        self.sequences, self.client = sequences, client
        self.waiting = deque(sorted(range(len(sequences)), key=lambda index: len(sequences[index].ids)))
        self.rows = np.empty((len(sequences), width), np.float32)
        self.future: Future[Floats] = Future()  # it stays pending, so that it can be cancelled between passes

    def take(self, room: int, *, any_length: bool) -> int | None:
        """The longest if it fits, and else the shortest to fill the gap."""
        if self.waiting and (any_length or len(self.sequences[self.waiting[-1]].ids) <= room):
            return self.waiting.pop()
        if self.waiting and len(self.sequences[self.waiting[0]].ids) <= room:
            return self.waiting.popleft()
        return None

    def finish(self, error: Exception | None = None) -> None:
        self.waiting.clear()
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            self.future.set_exception(error) if error else self.future.set_result(self.rows)


class EncoderEngine:
    """Clients take turns, and so do one client's jobs. So a query waits a pass or two for a corpus, and no longer."""

    def __init__(self, runtime: EncoderRuntime) -> None:
        self._runtime = runtime
        self._jobs: list[_Job] = []  # whose turn it is comes first
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rabbet-encoder", daemon=True)
        self._thread.start()

    def submit(self, sequences: Sequence[Tokens], client: str = "") -> Future[Floats]:
        job = _Job(sequences, self._runtime.width, client)
        with self._changed:
            if self._closed:
                raise BackendError(_CLOSED)
            if sequences:
                self._jobs.append(job)
                self._changed.notify()
            else:
                job.finish()
        return job.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while self._step():
            pass
        for job in self._jobs:
            job.finish(BackendError(_CLOSED))
        self._runtime.close()

    def _step(self) -> bool:
        if not self._wait(_LINGER):
            self._runtime.rest()
            self._wait(None)
        with self._changed:
            if self._closed:
                return False
            taken = self._schedule()
        if taken:
            self._encode(taken)
        return True

    def _wait(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._jobs) or self._closed, timeout)

    def _schedule(self) -> list[tuple[_Job, int]]:
        jobs = [job for job in self._jobs if not job.future.done()]
        taken: list[tuple[_Job, int]] = []
        room, slots = self._runtime.batch, self._runtime.slots
        for job in jobs:
            while len(taken) < slots and (index := job.take(room, any_length=not taken)) is not None:
                taken.append((job, index))
                room -= len(job.sequences[index].ids)
        waiting = (job for job in jobs if job.waiting)
        self._jobs = sorted(waiting, key=lambda job: (job.client == jobs[0].client, job is jobs[0]))
        return taken

    def _encode(self, taken: list[tuple[_Job, int]]) -> None:
        jobs = {job for job, _ in taken}
        try:
            rows = self._runtime.encode([job.sequences[index] for job, index in taken])
        except Exception as error:
            for job in jobs:
                job.finish(error)
            return
        for (job, index), row, finite in zip(taken, rows, np.isfinite(rows), strict=True):
            job.rows[index] = row
            if not finite.all():
                job.finish(RequestFailed(f"the model computed NaN or infinity for the input at index {index}"))
        for job in jobs:
            if not job.waiting:
                job.finish()
