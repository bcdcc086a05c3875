"""The memory that several models share. Sizes are in bytes."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rabbet._runtimes.llama_cpp.machine import Gpu, free_memory
from rabbet._runtimes.llama_cpp.plan import FreeMemory


@dataclass(frozen=True, kw_only=True, eq=False)
class Reservation:
    """What one loaded model holds."""

    total: Counter[str]  # by device
    # The system still reports these three as free:
    mapped_weights: int  # which count as cached files
    compute: int  # buffers, whose pages are taken only once a pass touches them
    offload: int  # room for the KV cache of idle chats
    offloaded: Callable[[], int]  # how much of that room is filled by now, and so is no longer reported as free

    def reported_free(self) -> int:
        return self.mapped_weights + self.compute + max(0, self.offload - self.offloaded())


class MemoryBudget:
    """What the system reports as free, less what loaded models have reserved of that.

    Nothing is reserved on a GPU, whose driver counts all that a model takes there.
    """

    def __init__(self, free: Callable[[], int] = free_memory) -> None:
        self.loading = threading.Lock()  # held from plan to reservation, or two loads would plan for the same memory
        self.reservations: list[Reservation] = []
        self._free = free

    def available(self, gpus: tuple[Gpu, ...] = ()) -> FreeMemory:
        """What to plan the next model for."""
        return FreeMemory(self._free(), gpus, reserved=sum(each.reported_free() for each in self.reservations.copy()))

    @contextmanager
    def reserve(self, reservation: Reservation) -> Iterator[None]:
        """Takes no lock, since a model may be closed in the middle of another's load."""
        self.reservations.append(reservation)
        try:
            yield
        finally:
            self.reservations.remove(reservation)


PROCESS_BUDGET = MemoryBudget()  # shared by all models that are loaded without one
