"""Plans how far a recurrent model can roll a draft back. Each token of that costs a copy of every slot's state."""

from collections.abc import Callable
from dataclasses import replace

from rabbet._runtimes.llama_cpp.plan import Footprint, Plan

SHORTEST = 3
_LENGTHS = (SHORTEST, 7, 15, 31)  # with the token before a draft, whole tiles
_OF_WEIGHTS, _ALWAYS = 1 / 3, 64 << 20  # what the copies may take
_OF_ROOM = 1 / 4


def with_rollback(plan: Plan, measure: Callable[[int], Footprint], cache_limit: int | None) -> Plan:
    """The plan with the longest rollback that memory has room for. It never costs context, or a layer on a GPU."""
    best = plan
    for length in _LENGTHS:
        longer = replace(plan, footprint=measure(length))
        if not (longer.footprint.rollback and _is_affordable(longer, plan, cache_limit)):
            break
        best = longer
    return best


def _is_affordable(plan: Plan, without: Plan, cache_limit: int | None) -> bool:
    copies = plan.cache - without.cache
    return (
        plan.fits_gpus
        and copies <= max(_ALWAYS, _OF_WEIGHTS * sum(plan.footprint.weights))
        and without.left - plan.left <= _OF_ROOM * max(0, without.left)
        and (not cache_limit or copies <= _OF_ROOM * (cache_limit - without.cache))
    )
