"""What the engine needs of whatever runs the model."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.images import ImageChunk

TILE = 16  # kernels work on up to this many tokens at once, and a part of a tile can cost as much as a whole one
_SATURATED = 0.8


@dataclass(frozen=True)
class Costs:
    """The time that a forward pass takes, where one of a single token takes 1."""

    passes: tuple[float, ...]  # of 1, 2, ... tokens, with one row of logits; beyond them the last tile repeats
    token: float  # each token beyond those
    row: float  # each further row of logits
    cell: float = 0  # what a cell adds to each token of other sequences, where attention does not skip it
    seconds: float = 0  # that 1 stands for, if it was measured

    @classmethod
    def linear(cls, token: float, row: float = 0) -> "Costs":
        return cls(tuple(1 + token * extra for extra in range(TILE)), token, row)

    def of(self, tokens: int) -> float:
        beyond = TILE * max(0, math.ceil((tokens - len(self.passes)) / TILE))
        return self.passes[tokens - beyond - 1] + beyond * self.token

    def scaled(self, factor: float) -> "Costs":
        return Costs(tuple(factor * each for each in self.passes), factor * self.token, factor * self.row)

    def is_saturated(self, tokens: int) -> bool:
        """Whether a pass of this size goes mostly on its tokens, so that a larger one would save little."""
        return tokens > 0 and tokens * self.token >= _SATURATED * self.of(tokens)

    def is_worth_joining(self, cells: int, tokens: int, sequences: int) -> bool:
        """Whether tokens get cheaper if one more sequence, with so many cells, joins passes of so many of each.

        It shares what a pass costs beyond its tokens, but all then attend over its cells.
        """
        overhead = max(0, min(self.of(size) - size * self.token for size in (tokens, len(self.passes))))
        return self.cell * cells <= overhead / tokens / (sequences + 1)


Logits = NDArray[np.float32]
State = NDArray[np.uint8]


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """A cell holds one token's KV state, and a slot names the cells of one sequence."""

    context: int  # tokens in one sequence
    cells: int  # tokens in all running sequences together, shared ones counted once
    slots: int  # running sequences
    batch: int  # tokens in one forward pass
    outputs: int  # rows of logits from one forward pass
    offload_budget: int  # bytes for the state of idle sequences
    one_shot_budget: int = 0  # of those, for short sequences that are not part of a conversation
    offload_limit: int = sys.maxsize  # bytes that the machine has for such state, the latest sequence's included
    costs: Costs
    window: int = 0  # how far back a sliding-window model sees; 0 for all the way
    recurrent: bool = False
    rollback: int = 0  # recurrent state can be rewound into the last feed, if that had at most one token more than this
    separate: bool = False  # whether each slot must have all of the cells to itself

    @property
    def needs_checkpoints(self) -> bool:
        """Whether state is saved and shared only whole. Most such models cannot go back to just any token."""
        return self.recurrent or self.window > 0 or self.separate

    @property
    def copied_cells(self) -> int:
        """How many of the last cells that a sequence shares count as its own too.

        It takes a copy of the window. Windows have a pool of their own, but never a larger one than `cells`.
        """
        return self.window if self.window * (self.slots + 1) + self.batch > self.cells else 0

    def draft_limit(self, pending: int, sequences: int) -> int:
        """The longest draft that could be rolled back, after so many pending tokens in a pass of so many sequences."""
        if not self.recurrent:
            return self.batch
        if self.window and sequences > 1:  # the others could recycle cells that it goes back to, and nothing would tell
            return 0
        return max(0, self.rollback + 1 - pending)


@dataclass(frozen=True)
class Feed:
    """One sequence's share of a batch."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: Sequence[int] = ()  # the indexes into `tokens` after which logits are wanted


class Runtime(Protocol):
    """Holds state for slots 0 to `capacity.slots`. The last one is scratch space. Called from one thread only."""

    vocabulary: Vocabulary
    capacity: Capacity

    @property
    def fingerprint(self) -> str:
        """Equal only for runtimes that can read each other's saved state."""

    def prefill_image(self, slot: int, position: int, image: ImageChunk) -> None: ...

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        """One forward pass. Gives each feed's logits, which last until the next call."""

    def rewind(self, slot: int, position: int) -> bool:
        """Forgets everything from `position` on. False if the sequence cannot go on from there."""

    def share(self, source: int, target: int, start: int, end: int) -> bool:
        """Lets `target` use a range of `source`'s state too: all of it, if the capacity `needs_checkpoints`.

        Only then may some be copied. False if there is no room for that, and `target` has to be emptied.
        """

    def state_size(self, slot: int) -> int:
        """The bytes that `save` would take."""

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        """A copy of the slot's state. A checkpoint is only the part that later tokens overwrite."""

    def restore(self, slot: int, state: State, *, checkpoint: bool = False) -> bool:
        """Replaces the slot's state with a saved one."""

    def warm_up(self) -> None:
        """Takes the memory that passes will need, and reads the weights in."""

    def rest(self) -> None:
        """No pass is due for now."""

    def close(self) -> None: ...
