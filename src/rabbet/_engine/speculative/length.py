"""Chooses how much of a chain of guesses to feed.

What is left out now can be drafted in the next pass, so a longer draft saves one pass at most, while a miss wastes all
that follows it. The cheapest way along the whole chain is found backwards from its end.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rabbet._engine.runtime import Costs


class Run(NamedTuple):
    """A guessed token and those that it would force. Logits are needed after it."""

    tokens: list[int]
    chance: float  # that it is right, if all before it are


def best_length(runs: Sequence[Run], costs: Costs, batch: int, sequences: int) -> int:
    """`batch` counts the tokens that are in this pass anyway, and `sequences` those that share its cost."""
    overhead = max(0, 1 - costs.token - costs.row) / sequences
    most = 1 << sum(len(run.tokens) for run in runs).bit_length()
    now, later = (_tiling(costs, base, most) for base in (batch, sequences))
    remaining, length = [0.0] * len(runs) + [overhead, 0.0], 0  # by the runs that are settled when a pass begins
    for start in reversed(range(len(runs))):
        tiling, chance, size, spent = later if start else now, 1.0, 0, overhead
        remaining[start], length = overhead + remaining[start + 1], 0
        for end, (tokens, hit) in enumerate(runs[start:], start + 1):
            spent += chance * (1 - hit) * remaining[end]  # the model's own token takes a wrong one's place
            chance, size = chance * hit, size + len(tokens)
            spent += (1 - chance) * (costs.token * len(tokens) + costs.row)
            if spent > remaining[start] + 1:
                break
            if (cost := spent + tiling[size] + chance * remaining[end + 1]) < remaining[start]:
                remaining[start], length = cost, end - start
    return length


@lru_cache(maxsize=256)
def _tiling(costs: Costs, base: int, most: int) -> list[float]:
    """By the tokens that join a pass: what they cost beyond the average."""
    return [costs.of(base + size) - costs.of(base) - costs.token * size for size in range(most + 1)]
