"""Keeps sequences with slow grammars from holding up the rest, since one thread computes the masks of all.

Time beyond an allowance for each token is a debt. A sequence whose debt is well above the least sits out passes, while
a share of the engine's time pays the debts off. So equally slow ones still share passes, and one alone never waits.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rabbet._engine.sequence import Sequence
from rabbet._engine.speculative.proposer import Run

ALLOWANCE = 0.002  # seconds of CPU time for a token, which no ordinary grammar needs
BURST = 0.1  # seconds of debt that are tolerated, as for a first mask or a garbage collection
SHARE = 0.2  # of the engine's time, for all debts together


@contextmanager
def charging(sequence: Sequence) -> Iterator[None]:
    """For the work that extends the sequence, or adds a run to its draft."""
    began, length = time.thread_time(), len(sequence.appended)
    yield
    sequence.debt += max(0, time.thread_time() - began - ALLOWANCE * max(1, len(sequence.appended) - length))


def charged(sequence: Sequence, draft: Iterable[Run]) -> Iterator[Run]:
    """For a draft that is worked out as it is read."""
    runs = iter(draft)
    while True:
        with charging(sequence):
            run = next(runs, None)
        if not run:
            return
        yield run


def is_throttled(sequence: Sequence) -> bool:
    return sequence.debt > BURST


class Throttle:
    def __init__(self) -> None:
        self._paid_at = time.perf_counter()

    def admitted(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that may join the next pass, of which there is one at least."""
        now, debtors = time.perf_counter(), [sequence for sequence in sequences if sequence.debt]
        paid, self._paid_at = SHARE * (now - self._paid_at) / max(1, len(debtors)), now
        paid = max(paid, min((sequence.debt for sequence in sequences), default=0))
        for sequence in debtors:
            sequence.debt = max(0, sequence.debt - paid)
        return [sequence for sequence in sequences if not is_throttled(sequence)]
