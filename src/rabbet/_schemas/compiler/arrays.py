"""A case's arrays."""

from itertools import permutations

from rabbet._schemas.compiler.cases import Case
from rabbet._schemas.compiler.lowering import Lowering
from rabbet._schemas.compiler.rules import Array, Option
from rabbet._schemas.compiler.scalars import lower_values

MAX_ARRANGED = 4  # different items, whose 65 arrangements are listed


def lower_array(case: Case, lowering: Lowering) -> list[Option]:
    if any(isinstance(value, list) for value in case.excluded):
        lowering.loosen(case, "enum")
    least, most = lowering.counts(case, "Items")
    leading = max((len(part.leading) for part in case.items), default=0)
    if case.unique and (most is None or most > 1):
        values = None if leading else _distinct_items(case, lowering)
        if values is not None:
            most = len(values) if most is None else min(most, len(values))
            if least > most:
                return []
            if len(values) <= MAX_ARRANGED:
                arrangements = [list(each) for size in range(least, most + 1) for each in permutations(values, size)]
                return lower_values(arrangements, case.applied, lowering)
        lowering.loosen(case, "uniqueItems")
    *rules, others = (lowering.rule(case.item(index)) for index in range(leading + 1))
    return [Array(tuple(rules), others, least, most)]


def _distinct_items(case: Case, lowering: Lowering) -> list[str | int | None] | None:
    """Every item that can be, if they are few in kind: words, integers, booleans and null."""
    terms = case.item(0)
    values = lowering.values(terms)
    if values is None and all(each.kinds <= {"boolean", "null"} for each in lowering.cases(terms)):
        values = [value for value in (True, False, None) if lowering.judge.fits(value, terms)]
    if values is None or not all(isinstance(value, str | int | None) for value in values):
        return None
    return [value for _, value in dict.fromkeys((type(value), value) for value in values)]
