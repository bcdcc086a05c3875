"""A runtime that keeps tokens where a real one keeps keys and values, and is as strict about them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.images import ImageChunk
from rabbet._engine.runtime import Capacity, Feed, Logits, State
from rabbet.testing._logits import LogitsFunction


class FakeRuntime:
    def __init__(self, vocabulary: Vocabulary, capacity: Capacity) -> None:
        self.vocabulary = vocabulary
        self.capacity = capacity
        self.batches: list[int] = []  # the number of tokens in each forward pass
        self.replies: dict[int, tuple[LogitsFunction, int]] = {}  # by slot, with the position where the reply begins
        self._slots: defaultdict[int, list[int]] = defaultdict(list)  # -1 where a position is missing
        self._earliest: dict[int, int] = {}  # the position to which a slot's recurrent state can be rewound

    @property
    def fingerprint(self) -> str:
        return f"fake, with {len(self.vocabulary.pieces)} tokens"

    def prefill_image(self, slot: int, position: int, image: ImageChunk) -> None:
        assert position == len(self._slots[slot]), "positions must follow one another"
        image.encode()
        self._slots[slot] += [int.from_bytes(image.digest[:3])] * image.positions

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        self.batches.append(sum(len(feed.tokens) for feed in feeds))
        assert self.batches[-1] <= self.capacity.batch, "the batch is too large"
        assert sum(len(feed.outputs) for feed in feeds) <= self.capacity.outputs, "too many logits are asked for"
        short = (feed for feed in feeds if len(feed.tokens) <= self.capacity.rollback + 1)
        self._earliest = {feed.slot: feed.position + 1 for feed in short}
        return [self._forward(feed) for feed in feeds]

    def rewind(self, slot: int, position: int) -> bool:
        earliest = self._earliest.pop(slot, len(self._slots[slot]))
        if self.capacity.recurrent and 0 < position < earliest:
            return False
        del self._slots[slot][position:]
        return True

    def share(self, source: int, target: int, start: int, end: int) -> bool:
        cells = self._slots[target]
        for position, token in enumerate(self._slots[source][start:end], start):
            if token >= 0:
                cells += [-1] * (position + 1 - len(cells))
                assert cells[position] < 0, "two cells hold one position"
                cells[position] = token
        return True

    def state_size(self, slot: int) -> int:
        return 8 * sum(token >= 0 for token in self._slots[slot])

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        cells = [(position, token) for position, token in enumerate(self._slots[slot]) if token >= 0]
        return np.array(cells, np.int32).reshape(-1).view(np.uint8)

    def restore(self, slot: int, state: State, *, checkpoint: bool = False) -> bool:
        self._earliest.pop(slot, None)
        numbers = state.view(np.int32).tolist()
        cells = dict(zip(numbers[::2], numbers[1::2], strict=True))
        self._slots[slot] = [cells.get(position, -1) for position in range(max(cells, default=-1) + 1)]
        return True

    def warm_up(self) -> None:
        """There are no weights to load."""

    def rest(self) -> None:
        """There are no threads to let go."""

    def close(self) -> None:
        self._slots.clear()

    def _forward(self, feed: Feed) -> list[Logits]:
        tokens = self._slots[feed.slot]
        assert feed.tokens and feed.position == len(tokens), "positions must follow one another"
        tokens += feed.tokens
        logits, reply_start = self.replies[feed.slot]
        return [logits(tokens[reply_start : feed.position + index + 1]) for index in feed.outputs]
