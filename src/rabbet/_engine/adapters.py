"""LoRA adapters in the engine. A pass runs under one adapter, or under none, so those that are in use take turns."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from rabbet._engine.request import Owner
from rabbet._engine.sequence import Sequence

# A time slice, in passes of one token. A switch rebuilds llama.cpp's graphs, and the other streams pause for a slice.
SLICE = 16


class Adapters(Protocol):
    """Those that a runtime has loaded."""

    @property
    def digests(self) -> Mapping[str, str]:
        """By name. Equal only for adapters that compute the same."""

    def activate(self, name: str | None) -> None:
        """For all later passes. `None` is the model without an adapter."""


def under_adapter(sequences: list[Sequence], adapter: str | None) -> list[Sequence]:
    """Those that can share a pass."""
    return [sequence for sequence in sequences if sequence.owner.adapter == adapter]


class AdapterSchedule:
    """Round robin by client, and then by adapter, so that using many adapters gains a client nothing."""

    def __init__(self, adapters: Adapters | None) -> None:
        self.active: str | None = None
        self._adapters = adapters
        self._queue: list[Owner] = []
        self._client: str | None = None  # whose slice it is
        self._spent = 0.0

    def choose(self, running: Iterable[Owner]) -> None:
        """Keeps the active adapter until its sequences end, or until its slice does and another is waiting."""
        if not self._adapters or not (owners := dict.fromkeys(running)):
            return
        self._queue = [owner for owner in dict.fromkeys([*self._queue, *owners]) if owner in owners]
        if self._spent < SLICE and any(owner.adapter == self.active for owner in owners):
            return
        self._queue.sort(key=lambda owner: (owner.client == self._client, owner.adapter == self.active))
        first = self._queue[0]
        if first.adapter != self.active:
            self._adapters.activate(first.adapter)
        self.active, self._client, self._spent = first.adapter, first.client, 0

    def charge(self, cost: float) -> None:
        self._spent += cost
