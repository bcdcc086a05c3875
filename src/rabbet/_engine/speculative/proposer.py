"""What the engine needs of a proposer, and how much of its draft is worth verifying."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from rabbet._constraints.lookahead import Lookahead
from rabbet._engine.runtime import Costs
from rabbet._engine.sequence import Sequence


class Run(NamedTuple):
    """A draft token and those that the grammar would then force. It needs one row of logits, after its last token."""

    tokens: list[int]
    chance: float  # that it is accepted, if all before it are


class Budget(NamedTuple):
    """One sequence's room in a pass."""

    tokens: int
    rows: int  # of logits
    batch_tokens: int  # that are in the pass anyway
    batch_sequences: int  # that share its cost
    split_cost: float = 0  # of having a draft at all, where that takes the sequence out of a shared pass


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


def draft(proposers: list[Proposer], sequence: Sequence, budget: Budget, costs: Costs) -> list[list[int]]:
    """The runs to verify, from the first proposer that has any which are likely to save time."""
    for proposer in proposers if budget.tokens > 0 else ():
        with sequence.decoder.lookahead() as lookahead:
            runs = _within(proposer.propose(sequence, lookahead), budget, costs)
        if runs and (length := _best_length(runs, budget, costs)):
            return [run.tokens for run in runs[:length]]
    return []


def _within(proposed: Iterable[Run], budget: Budget, costs: Costs) -> list[Run]:
    runs, size, chance = list[Run](), 0, 1.0
    for run in islice(proposed, budget.rows):
        if (size := size + len(run.tokens)) > budget.tokens:
            break
        runs.append(run)
        if (chance := chance * run.chance) < costs.token:  # what follows could hardly pay
            break
    return runs


def _best_length(runs: list[Run], budget: Budget, costs: Costs) -> int:
    """How many runs to verify now, for the least expected time.

    What is left out can be drafted in the next pass, so a longer draft saves one pass at most, while a rejection wastes
    all that follows it. The cheapest way through all of the runs is found backwards, by dynamic programming.
    """
    overhead = max(0, 1 - costs.token - costs.row) / budget.batch_sequences
    most = 1 << sum(len(run.tokens) for run in runs).bit_length()
    now, later = _tiling(costs, budget.batch_tokens, most), _tiling(costs, budget.batch_sequences, most)
    remaining, length = [0.0] * len(runs) + [overhead, 0.0], 0  # by the runs that are done when a pass begins
    for start in reversed(range(len(runs))):
        tiling, chance, size, spent = later if start else now, 1.0, 0, overhead
        remaining[start], length = overhead + remaining[start + 1], 0
        for end, (tokens, accepted) in enumerate(runs[start:], start + 1):
            spent += chance * (1 - accepted) * remaining[end]  # the model's own token takes a rejected one's place
            chance, size = chance * accepted, size + len(tokens)
            spent += (1 - chance) * (costs.token * len(tokens) + costs.row)
            if spent > remaining[start] + 1:
                break
            if (cost := spent + budget.split_cost + tiling[size] + chance * remaining[end + 1]) < remaining[start]:
                remaining[start], length = cost, end - start
    return length


@lru_cache(maxsize=256)
def _tiling(costs: Costs, base: int, most: int) -> list[float]:
    """By the number of tokens that join a pass of `base`: what they cost beyond the average."""
    return [costs.of(base + size) - costs.of(base) - costs.token * size for size in range(most + 1)]
