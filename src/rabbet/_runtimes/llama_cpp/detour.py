"""Plain attention works on 256 cells at the least, so the start of a chat is faster with flash attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rabbet._core.errors import BackendError
from rabbet._engine.runtime import TILE, Capacity, Feed, Logits, State
from rabbet._runtimes.llama_cpp.context import Context
from rabbet._runtimes.llama_cpp.layout import transposed
from rabbet._runtimes.llama_cpp.parameters import Kernel
from rabbet._runtimes.llama_cpp.weights import Weights

LONGEST = 256  # tokens
_STEADY = 4  # passes of one token, after which many more are likely


@dataclass
class _Away:
    """The positions of a slot whose state only the side context has."""

    slot: int
    start: int
    end: int


class DetouringContext(Context):
    """While one sequence of under `until` tokens is written a token at a time, a copy of it goes on in a side context.

    Anything else first brings back the state of the tokens that were read there.
    """

    def __init__(
        self, weights: Weights, capacity: Capacity, kernel: Kernel, threads: int, *, until: int, min_batch: int = 0
    ) -> None:
        super().__init__(weights, capacity, kernel, threads, min_batch)
        self._until = until
        self._away: _Away | None = None
        self._steady = 0
        small = replace(capacity, cells=TILE, slots=1, batch=TILE, outputs=TILE)  # with `LONGEST` cells to spare
        try:
            self._side = Context(weights, small, replace(kernel, flash=True), threads) if until else None
        except BaseException:
            super().close()
            raise

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        feed, side = feeds[0], self._side
        end = feed.position + len(feed.tokens)
        suits = len(feeds) == 1 and len(feed.tokens) <= TILE and feed.position and end <= self._until
        if not (side and suits) or (self._away and self._away.slot != feed.slot):
            self.come_back()
            return super().decode(feeds)
        if not self._away:
            self._steady = self._steady + 1 if len(feed.tokens) == 1 else 0
            if self._steady <= _STEADY or not side.restore(0, transposed(super().save(feed.slot))):
                return super().decode(feeds)
            self._away, self._steady = _Away(feed.slot, feed.position, feed.position), 0
        logits = side.decode([replace(feed, slot=0)])
        self._away.end = end
        return logits

    def rewind(self, slot: int, position: int) -> bool:
        if self._side and self._away and self._away.slot == slot:
            if position > self._away.start:
                self._away.end = min(self._away.end, position)
                return self._side.rewind(0, position)
            self._away = None
        return super().rewind(slot, position)

    def share(self, source: int, target: int, start: int, end: int) -> bool:
        self.come_back()
        return super().share(source, target, start, end)

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        self.come_back()
        return super().save(slot, checkpoint=checkpoint)

    def restore(self, slot: int, state: State, *, checkpoint: bool = False) -> bool:
        self.come_back()
        return super().restore(slot, state, checkpoint=checkpoint)

    def warm_up(self) -> None:
        super().warm_up()
        if self._side and not self._away:
            self._side.warm_up()

    def rest(self) -> None:
        self.come_back()  # so that the next reply need not wait for it
        super().rest()

    def come_back(self) -> None:
        away, side, self._away, self._steady = self._away, self._side, None, 0
        if not (away and side and away.end > away.start):
            return
        side.share(0, side.capacity.slots, away.start, away.end)
        state, scratch = transposed(side.save(side.capacity.slots)), self.capacity.slots
        side.rewind(side.capacity.slots, 0)
        if not super().restore(scratch, state):
            raise BackendError("llama.cpp could not take back a sequence's state")
        super().share(scratch, away.slot, away.start, away.end)
        super().rewind(scratch, 0)

    def close(self) -> None:
        if self._side:
            self._side.close()
        super().close()
