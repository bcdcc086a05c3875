"""A case's arrays, in keywords that llguidance enforces exactly."""

from itertools import permutations

from rabbet._schemas.compiler.cases import Case
from rabbet._schemas.compiler.rules import Json, Lowering
from rabbet._schemas.compiler.scalars import counts, is_exact

MAX_ARRANGED = 4  # different items, whose 65 arrangements are listed


def lower_array(case: Case, lowering: Lowering) -> list[Json]:
    if any(isinstance(value, list) for value in case.excluded):
        lowering.loosen(case, "enum")
    schema: Json = {"type": "array", **counts(case, "Items", lowering)}
    leading = max((len(part.leading) for part in case.items), default=0)
    others = case.item(leading)
    if case.unique and schema.get("maxItems", 2) > 1:
        values = None if leading else _distinct_items(case, lowering)
        if values is not None:
            schema["maxItems"] = min(len(values), schema.get("maxItems", len(values)))
            sizes = range(schema.get("minItems", 0), schema["maxItems"] + 1)
            if not sizes:
                return []
            if len(values) <= MAX_ARRANGED:
                return [{"enum": [list(each) for size in sizes for each in permutations(values, size)]}]
        lowering.loosen(case, "uniqueItems")
    if leading:
        schema["prefixItems"] = [lowering.rule(case.item(index)) for index in range(leading)]
    if others:
        schema["items"] = lowering.rule(others)
    return [schema]


def _distinct_items(case: Case, lowering: Lowering) -> list[str | int | None] | None:
    """Every item that can be, if they are few in kind: words, small integers, booleans and null."""
    terms = case.item(0)
    values = lowering.values(terms)
    if values is None and all(each.kinds <= {"boolean", "null"} for each in lowering.cases(terms)):
        values = [value for value in (True, False, None) if lowering.judge.fits(value, terms)]
    if values is None or not all(isinstance(value, str | int | None) and is_exact(value) for value in values):
        return None
    return [value for _, value in dict.fromkeys((type(value), value) for value in values)]
