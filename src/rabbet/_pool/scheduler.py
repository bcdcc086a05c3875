"""Decides when a pool's models are loaded and unloaded, and when a request may use one.

A request for a loaded model goes ahead at once. The others wait in order, and one thread loads their models. If a
model has to take the place of busy ones, those go on taking requests for as long as one that came earlier is running,
since that costs the waiting request nothing. Then they drain: they take no more, so that nobody waits for ever.
"""

import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from rabbet._core.errors import BackendError, InvalidRequest


class Loadable(Protocol):
    @property
    def name(self) -> str: ...

    def plan(self) -> Counter[str]:
        """The most bytes that it holds when loaded, by device. They are within the limits."""

    def load(self) -> None: ...

    def unload(self) -> None: ...


@dataclass(eq=False)
class Lease:
    """One request's use of a model, from when it asks until it has released it."""

    model: Loadable
    arrival: int
    outer: tuple["Lease", ...]  # what the same caller holds meanwhile
    granted: Future[None] = field(default_factory=Future)


class Scheduler:
    def __init__(self, limits: Counter[str], loaded: Iterable[Loadable] = ()) -> None:
        """`limits` are bytes by device. The models that are `loaded` already count for nothing, and so stay."""
        self._limits = limits
        self._clock = count(1)
        self._last_used = dict.fromkeys(loaded, 0)  # of the loaded models
        self._sizes: dict[Loadable, Counter[str]] = {model: Counter() for model in self._last_used}
        self._running: list[Lease] = []
        self._waiting: list[Lease] = []
        self._draining: list[Loadable] = []
        self._changed = threading.Condition()
        self._loader: threading.Thread | None = None  # which runs only while a request waits
        self._closed = False

    def acquire(self, model: Loadable, outer: tuple[Lease, ...] = ()) -> Lease:
        """Never blocks. Release the lease whether or not it has been granted."""
        with self._changed:
            if self._closed:
                raise BackendError("the pool is closed")
            lease = Lease(model, next(self._clock), outer)
            lease.granted.set_running_or_notify_cancel()  # so that only `release` withdraws it
            self._waiting.append(lease)
            self._grant()
            if self._waiting and not self._loader:
                self._loader = threading.Thread(target=self._serve_waiting, name="rabbet-pool", daemon=True)
                self._loader.start()
            self._changed.notify()
        return lease

    def release(self, lease: Lease) -> None:
        with self._changed:
            if lease in self._waiting:
                self._waiting.remove(lease)
            elif lease in self._running:
                self._running.remove(lease)
                # Not while it is busy, or a draining model would lose its place as the least recently used.
                if lease.model in self._last_used and not self._users([lease.model]):
                    self._last_used[lease.model] = next(self._clock)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed, loader = True, self._loader
            self._fail(self._waiting, BackendError("the pool is closed"))
            self._changed.notify()
        if loader:
            loader.join()
        with self._changed:
            loaded, self._last_used = self._last_used, {}
        for model in loaded:
            model.unload()

    # The loader's thread

    def _serve_waiting(self) -> None:
        while step := self._await_step():
            model, victims = step
            try:
                for victim in victims:
                    victim.unload()
                if model in self._sizes:
                    self._load(model)
                else:
                    self._sizes[model] = model.plan()
            except Exception as error:  # whatever went wrong, those who wait must hear of it
                with self._changed:
                    self._fail([lease for lease in self._waiting if lease.model is model], error)

    def _load(self, model: Loadable) -> None:
        model.load()
        with self._changed:
            self._last_used[model] = next(self._clock)
            self._grant()

    def _await_step(self) -> tuple[Loadable, list[Loadable]] | None:
        """The model to plan or to load next, and those to unload first. None once nobody waits."""
        with self._changed:
            while True:
                step = self._choose_step()
                self._grant()
                if step:
                    return step
                if not self._waiting:
                    self._loader = None
                    return None
                self._changed.wait()

    # With the lock held

    def _choose_step(self) -> tuple[Loadable, list[Loadable]] | None:
        self._draining = []
        if unplanned := next((lease.model for lease in self._waiting if lease.model not in self._sizes), None):
            return unplanned, []
        self._break_deadlock()
        for lease in self._waiting:
            if lease.model in self._last_used or (victims := self._victims(lease.model)) is None:
                continue
            if not (users := self._users(victims)):
                for victim in victims:
                    del self._last_used[victim]
                return lease.model, victims
            if all(user.arrival > lease.arrival for user in users):
                self._draining = victims
                break  # or later requests would take the memory that this one waits for
        return None

    def _victims(self, model: Loadable) -> list[Loadable] | None:
        """Those to unload for it: idle ones if that is enough, the least recently used first.

        None if it does not fit beside the models that waiting callers hold, which cannot become idle.
        """
        held = {outer.model for lease in self._waiting for outer in self._held_by(lease)}
        taken = sum((self._sizes[each] for each in {model, *held}), Counter[str]())
        if not taken <= self._limits:
            return None
        busy, victims = {lease.model for lease in self._running}, []
        for other in sorted(self._last_used.keys() - held, key=lambda m: (m in busy, self._last_used[m]), reverse=True):
            if taken + self._sizes[other] <= self._limits:
                taken += self._sizes[other]
            else:
                victims.append(other)
        return victims

    def _break_deadlock(self) -> None:
        """Refuses the latest caller who holds one model and waits for another, if none of them could ever go on."""
        nested = [lease for lease in self._waiting if self._held_by(lease)]
        if nested and all(self._victims(lease.model) is None for lease in nested):
            held = " and ".join(dict.fromkeys(outer.model.name for lease in nested for outer in self._held_by(lease)))
            problem = f"{nested[-1].model.name} does not fit in memory beside {held}"
            self._fail(nested[-1:], InvalidRequest(f"{problem}: leave one model's block before you use the next"))
            self._break_deadlock()

    def _grant(self) -> None:
        """A caller who holds a model is let into a draining one too, as the drain may be waiting for that caller."""
        for lease in self._waiting.copy():
            if lease.model in self._last_used and (lease.model not in self._draining or self._held_by(lease)):
                self._waiting.remove(lease)
                self._running.append(lease)
                self._last_used[lease.model] = next(self._clock)
                lease.granted.set_result(None)

    def _fail(self, leases: list[Lease], error: Exception) -> None:
        for lease in leases.copy():
            self._waiting.remove(lease)
            lease.granted.set_exception(error)

    def _users(self, models: list[Loadable]) -> list[Lease]:
        return [lease for lease in self._running if lease.model in models]

    def _held_by(self, lease: Lease) -> list[Lease]:
        return [outer for outer in lease.outer if outer in self._running]
