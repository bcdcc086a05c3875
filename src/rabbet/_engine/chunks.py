"""Chunked prefill: how many of each sequence's pending tokens go into a pass."""

import math

from rabbet._engine.fairness import prefill_shares
from rabbet._engine.runtime import TILE, Capacity
from rabbet._engine.sequence import Sequence
from rabbet._engine.speculative.selection import Budget

_BESIDE_DECODE = 4  # prefill then takes one such part of a batch, since a long pass would stall the others' streams


class Chunks:
    """Sequences with fewest pending tokens go first, but half of the room is set aside for long prompts."""

    def __init__(self, ready: list[Sequence], capacity: Capacity, free_cells: int) -> None:
        room = min(_room(ready, capacity), free_cells)
        shares = prefill_shares(max(0, room - len(ready)) // 2, ready)
        self._owed = {sequence: len(sequence.next_chunk(1 + shares.get(sequence, 0))) for sequence in ready}
        self._sizes: dict[Sequence, int] = {}
        left = room - sum(self._owed.values())
        for sequence in sorted(ready, key=lambda sequence: sequence.num_pending):
            self._sizes[sequence] = size = len(sequence.next_chunk(self._owed[sequence] + left))
            left -= size - self._owed[sequence]
        # The sequences whose pending tokens all fit. Only they get logits, and may be followed by a draft.
        self.whole = [sequence for sequence, size in self._sizes.items() if size == sequence.num_pending]
        displaceable = sum(map(self._displaceable, ready))
        self.budget = Budget(room - left, displaceable, tokens=left, rows=capacity.outputs - len(self.whole))

    def sizes_beside(self, draft_tokens: int) -> dict[Sequence, int]:
        """The longest prompts give way where the drafts take more than is free."""
        sizes, excess = dict(self._sizes), max(0, draft_tokens - self.budget.tokens)
        for sequence in reversed(self._sizes):
            sizes[sequence] -= (displaced := min(excess, self._displaceable(sequence)))
            excess -= displaced
        return sizes

    def _displaceable(self, sequence: Sequence) -> int:
        size = self._sizes[sequence]
        return size - self._owed[sequence] if size < sequence.num_pending else 0


def _room(ready: list[Sequence], capacity: Capacity) -> int:
    """A reply that has much to compute again, after a rollback or preemption, counts as prefill."""
    chunk = capacity.batch // _BESIDE_DECODE
    decoding = [sequence for sequence in ready if sequence.is_decoding and sequence.num_pending <= chunk]
    if len(decoding) in (0, len(ready)):
        return capacity.batch
    tokens = len(ready) + sum(sequence.num_pending for sequence in decoding) + chunk
    return min(capacity.batch, TILE * math.ceil(tokens / TILE))
