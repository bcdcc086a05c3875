"""Keeps sequences with slow grammars from holding up the rest, since one thread computes the masks of all.

Time beyond an allowance for each token is a debt. A sequence whose debt is well above the least sits out passes, while
a share of the engine's time pays the debts off. So equally slow ones still share passes, and one alone never waits.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rabbet._engine.sequence import Sequence

ALLOWANCE = 0.002  # seconds of CPU time for a token, which no ordinary grammar needs
BURST = 0.1  # seconds of debt that are tolerated, as for a first mask or a garbage collection
SHARE = 0.2  # of the engine's time, for all debts together


class Throttle:
    def __init__(self) -> None:
        self._debts: dict[Sequence, float] = {}
        self._paid_at = time.perf_counter()

    @contextmanager
    def charging(self, sequence: Sequence) -> Iterator[None]:
        """For the work that extends the sequence."""
        began, length = time.thread_time(), len(sequence.appended)
        yield
        excess = time.thread_time() - began - ALLOWANCE * max(1, len(sequence.appended) - length)
        if excess > 0:
            self._debts[sequence] = self._debts.get(sequence, 0) + excess

    def admitted(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that may join the next pass, of which there is one at least."""
        now, debts = time.perf_counter(), self._debts
        paid, self._paid_at = SHARE * (now - self._paid_at) / max(1, len(debts)), now
        paid = max(paid, min((debts.get(sequence, 0) for sequence in sequences), default=0))
        self._debts = {sequence: debt - paid for sequence, debt in debts.items() if debt > paid}
        return [sequence for sequence in sequences if self._debts.get(sequence, 0) <= BURST]

    def release(self, sequence: Sequence) -> None:
        self._debts.pop(sequence, None)
