"""What the engine needs of a proposer."""

from collections.abc import Iterable
from typing import NamedTuple

from rabbet._constraints.lookahead import Lookahead
from rabbet._engine.sequence import Sequence


class Run(NamedTuple):
    """A draft token and those that the grammar would then force. It needs one row of logits, after its last token."""

    tokens: list[int]
    chance: float  # that it is accepted, if all before it are


class Proposer:
    """Called on the engine's thread, and must not change a sequence. A subclass need only define `propose`."""

    def prepare(self, sequences: list[Sequence]) -> None:
        """Once a step, with every sequence of the coming pass. A draft model runs here, for all of them at once."""

    def propose(self, sequence: Sequence, lookahead: Lookahead) -> Iterable[Run]:
        """What may follow `sequence.tokens`, read only as far as there is room. `lookahead` tries it on the grammar."""
        raise NotImplementedError

    def observe(self, sequence: Sequence, expected: bytes) -> None:
        """A token was appended. If it was sampled, `expected` is the text that the grammar made likely there."""

    def reset(self, sequence: Sequence) -> None:
        """The sequence starts, resumes or was rolled back, so its tokens may differ from those seen before."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has finished, failed or been preempted, as its `status` tells. It may never have started."""

    def close(self) -> None:
        """The engine is closed."""
