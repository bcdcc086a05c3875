"""When a request does better to wait, although there is room for it."""

from rabbet._engine.adapters import under_adapter
from rabbet._engine.fairness import Loads
from rabbet._engine.kv.cache import WORTH_A_PASS, PrefixMatch
from rabbet._engine.runtime import Capacity, Costs
from rabbet._engine.sequence import Sequence, Status
from rabbet._engine.throttle import is_throttled

_SHORT_REPLY = 64  # tokens: the least that sharing passes is expected to last
_USUAL_REPLY = 128  # tokens
_MUCH_LONGER = 2  # times
_NEGLIGIBLE = 0.045  # of a token's cost: too little a loss to wait for


def is_background_saturated(sequence: Sequence, running: list[Sequence], costs: Costs) -> bool:
    """Whether background requests fill a pass. More only slow it, as attention runs over all of their cells."""
    background = [other for other in under_adapter(running, sequence.owner.adapter) if other.request.background]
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


def would_share_more(sequence: Sequence, started: Sequence) -> bool:
    """Whether it needs fewer cells beside the one that has started than its last match found."""
    if not sequence.cells_needed or sequence.owner.scope != started.owner.scope:
        return False
    _, ours = started.tokens.common_prefixes(sequence.tokens)
    return ours[-1] >= len(sequence.tokens) - sequence.cells_needed + WORTH_A_PASS


def would_slow_others(sequence: Sequence, running: list[Sequence], loads: Loads, capacity: Capacity) -> bool:
    """Whether all would end later if it started now. A reply that has begun never waits for that."""
    costs = capacity.costs
    if not costs.cell or sequence.status is Status.PREEMPTED:
        return False
    sharing = under_adapter(running, sequence.owner.adapter)
    own, others = _own_ahead(sequence, sharing), _others_ahead(sequence, sharing, loads, costs)
    if not (ahead := own + others):
        return False
    # Its prefill attends over their cells, and gains nothing. That loss is spread over the replies that share passes.
    # The cells of a long reply are left out, or the loss would grow as it waits, and it could wait for ever.
    theirs = sum(other.cells_needed + min(len(other.appended), _USUAL_REPLY) for other in ahead)
    cells = sequence.cells_needed + _SHORT_REPLY + theirs * sequence.num_uncached // _tokens_to_come(ahead)
    if costs.cell * (theirs if own else min(theirs, cells)) < _NEGLIGIBLE * costs.token:
        return False
    return not costs.is_worth_joining(cells, min(capacity.batch, _tokens(ahead)), len(ahead))


def _own_ahead(sequence: Sequence, sharing: list[Sequence]) -> list[Sequence]:
    """Of its owner's, it waits neither for later requests, which could go on for ever, nor for much longer prompts."""
    longest = _MUCH_LONGER * (sequence.cells_needed + _SHORT_REPLY)
    earlier = (other for other in sharing if other.owner == sequence.owner and other.arrival < sequence.arrival)
    return [other for other in earlier if other.num_pending <= longest]


def _others_ahead(sequence: Sequence, sharing: list[Sequence], loads: Loads, costs: Costs) -> list[Sequence]:
    """Of other owners', it waits for those whose turn came first, while they keep to a fair share of the time."""
    longest = _MUCH_LONGER * _cost_alone(sequence, costs)
    earlier = (other for other in sharing if other.owner != sequence.owner and other.turn < sequence.turn)
    quick = (other for other in earlier if _cost_alone(other, costs) <= longest and not is_throttled(other))
    return [other for other in quick if not loads.exceeds_share(other, sequence)]


def _tokens_to_come(ahead: list[Sequence]) -> int:
    """In all of their replies. One that has outlasted a usual reply is likely to go on for as long again."""
    return len(ahead) * max(_SHORT_REPLY, min(len(other.appended) for other in ahead) - _USUAL_REPLY)


def _cost_alone(sequence: Sequence, costs: Costs) -> float:
    """In passes of one token. A reply counts as a usual one until it is longer."""
    return sequence.num_uncached * costs.token + max(_USUAL_REPLY, len(sequence.appended))


def _tokens(sequences: list[Sequence]) -> int:
    """That they would put in a pass."""
    return sum(sequence.num_pending + sequence.num_drafted for sequence in sequences)
