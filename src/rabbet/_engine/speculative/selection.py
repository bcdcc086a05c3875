"""Chooses the draft tokens that a pass verifies, among those of all its sequences."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from operator import itemgetter, mul
from typing import NamedTuple

from rabbet._engine.runtime import Costs
from rabbet._engine.sequence import Sequence
from rabbet._engine.speculative.proposer import Run

Drafts = dict[Sequence, list[Run]]

_LEAST_CHANCE = 0.25  # of a token's cost. A run that is less likely is hardly worth even the rest of a tile


class Budget(NamedTuple):
    """What a pass holds without drafts, and its room for them."""

    size: int  # tokens
    displaceable: int  # of those, prefill that can wait for the next pass
    tokens: int  # that are free
    rows: int  # of logits that are free


class _Selection(NamedTuple):
    runs: int = 0
    tokens: int = 0
    accepted: float = 0  # tokens, as expected


def take_runs(proposed: Iterable[Run], tokens: int, rows: int, costs: Costs) -> list[Run]:
    """Reads a draft as far as it fits and may pay."""
    runs, chance = list[Run](), 1.0
    for run in proposed:
        chance, tokens = chance * run.chance, tokens - len(run.tokens)
        if tokens < 0 or chance < _LEAST_CHANCE * costs.token:
            break
        runs.append(run)
        if len(runs) == rows:
            break
    return runs


def select(drafts: Mapping[Sequence, list[Run]], budget: Budget, costs: Costs, fixed_cost: float = 0) -> Drafts:
    """Takes the likeliest runs of all the drafts, as many as are expected to save most time.

    An accepted token is worth what a token costs in the best pass that these sequences could have to themselves. With
    no prefill beside them, that is the pass that is chosen. With prefill, drafts mostly fill up its last tile.
    `fixed_cost` is that of having any draft at all.
    """
    ranked = [
        (chance, run, sequence)
        for sequence, runs in drafts.items()
        for run, chance in zip(runs, accumulate((run.chance for run in runs), mul), strict=True)
    ]
    ranked.sort(key=itemgetter(0), reverse=True)  # which keeps each draft in order, since its chances only fall
    options = [_Selection()]
    for chance, run, _ in ranked[: budget.rows]:
        runs, tokens, accepted = options[-1]
        if (tokens := tokens + len(run.tokens)) > budget.tokens + budget.displaceable:
            break
        options.append(_Selection(runs + 1, tokens, accepted + chance * len(run.tokens)))
    if len(options) == 1:
        return {}
    certain = sum(sequence.num_pending if sequence.is_decoding else 1 for sequence in drafts)

    def cost_per_token(option: _Selection) -> float:
        rows = len(drafts) - 1 + option.runs
        return (costs.of(certain + option.tokens) + costs.row * rows) / (certain + option.accepted)

    def saving(option: _Selection) -> float:
        displaced = max(0, option.tokens - budget.tokens)
        cost = costs.of(budget.size + option.tokens - displaced) + costs.token * displaced + costs.row * option.runs
        return worth * option.accepted - cost - fixed_cost * bool(option.runs)

    worth, selected = min(map(cost_per_token, options)), Drafts()
    for _, run, sequence in ranked[: max(options, key=saving).runs]:
        selected.setdefault(sequence, []).append(run)
    return selected


def select_apart(drafts: Mapping[Sequence, list[Run]], budget: Budget, costs: Costs) -> Drafts:
    """For a recurrent model, on which only feeds of one length share a pass, and a feed with a draft runs alone."""
    equals, selected = Counter(sequence.num_pending for sequence in drafts), Drafts()
    tokens, rows = budget.tokens + budget.displaceable, budget.rows
    for sequence, runs in drafts.items():
        own_pass = max(0, 1 - costs.token) * (1 - 1 / equals[sequence.num_pending])
        selected |= select({sequence: runs}, Budget(sequence.num_pending, 0, tokens, rows), costs, own_pass)
        taken = selected.get(sequence, [])
        tokens, rows = tokens - sum(len(run.tokens) for run in taken), rows - len(taken)
    return selected
