"""When a request does better to wait, although there is room for it."""

from rabbet._engine.fairness import Loads
from rabbet._engine.kv.cache import WORTH_A_PASS, PrefixMatch
from rabbet._engine.runtime import Capacity, Costs
from rabbet._engine.sequence import Sequence, Status

_SHORT_REPLY = 64  # tokens: the least that sharing passes is expected to last
_USUAL_REPLY = 128  # tokens
_PATIENCE = 2  # a request waits for none that takes more than so many times as long as itself


def is_saturated(sequence: Sequence, running: list[Sequence], costs: Costs) -> bool:
    """Whether background requests fill a pass. More only slow it, as attention runs over all of their cells."""
    background = [other for other in _sharing_passes(sequence, running) if other.request.background]
    return any(other.owner == sequence.owner for other in background) and costs.is_saturated(_tokens(background))


def is_being_prefilled(sequence: Sequence, match: PrefixMatch, running: list[Sequence]) -> bool:
    """Whether a running sequence is about to compute much of this prompt, which can then be shared."""
    for other in running:
        computed = other.entry.num_computed
        is_prefilling = other.num_pending >= WORTH_A_PASS or any(at > computed for at in other.checkpoints_due)
        if is_prefilling and other.owner.scope == sequence.owner.scope:
            theirs, ours = other.tokens.common_prefixes(sequence.tokens)
            if theirs[-1] > computed and ours[-1] >= match.covered + WORTH_A_PASS:
                return True
    return False


def would_slow_others(sequence: Sequence, running: list[Sequence], loads: Loads, capacity: Capacity) -> bool:
    """Whether all would end later if it started now. A reply that has begun never waits for that."""
    if not capacity.costs.cell or sequence.status is Status.PREEMPTED:
        return False
    sharing = _sharing_passes(sequence, running)
    if loads.victim_for(sequence):  # it has less than its fair share
        sharing = [other for other in sharing if other.owner == sequence.owner]
    if not (ahead := [other for other in sharing if _is_ahead(other, sequence, capacity.costs)]):
        return False
    # Its prefill attends over their cells too, and gains nothing. That is spread over all the tokens that then share
    # passes, and a long reply is likely to go on for as long again.
    theirs = sum(other.cells_needed + len(other.appended) for other in ahead)
    shared_tokens = (len(ahead) + 1) * max(_SHORT_REPLY, min(len(other.appended) for other in ahead))
    cells = sequence.cells_needed + _SHORT_REPLY + theirs * sequence.num_uncached // shared_tokens
    return not capacity.costs.is_worth_joining(cells, min(capacity.batch, _tokens(ahead)), len(ahead))


def _is_ahead(other: Sequence, sequence: Sequence, costs: Costs) -> bool:
    """Never a later request, since those could go on for ever. Only its own owner's replies may be of any length."""
    if other.owner == sequence.owner:
        is_near = other.num_pending <= _PATIENCE * (sequence.cells_needed + _SHORT_REPLY)
        return other.arrival < sequence.arrival and is_near
    return other.arrival < sequence.queued and _time_alone(other, costs) <= _PATIENCE * _time_alone(sequence, costs)


def _time_alone(sequence: Sequence, costs: Costs) -> float:
    return sequence.num_uncached * costs.token + max(_USUAL_REPLY, len(sequence.appended))


def _sharing_passes(sequence: Sequence, running: list[Sequence]) -> list[Sequence]:
    return [other for other in running if other.owner.adapter == sequence.owner.adapter]


def _tokens(sequences: list[Sequence]) -> int:
    """That they would put in a pass."""
    return sum(sequence.num_pending + sequence.num_drafted for sequence in sequences)
