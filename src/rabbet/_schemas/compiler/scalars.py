"""A case's strings, numbers and known values, in keywords that llguidance enforces exactly."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from rabbet._schemas.compiler.cases import NUMBERS, Case, Terms, kind_of, meet
from rabbet._schemas.compiler.rules import Json, Lowering
from rabbet._schemas.compiler.values import crossed_kinds
from rabbet._schemas.format_regexes import FORMAT_REGEXES, LOOSE_FORMATS
from rabbet._schemas.patterns import any_but, with_ecma_classes

MAX_COUNT = 2**31 - 1
MAX_EXACT = 2**53  # llguidance reads a schema's numbers as floats
MAX_FACTOR = 1024  # its digits without the point: llguidance keeps a state for each remainder
MAX_EXCLUDED = 16  # numbers, each of which splits a range
MAX_EXCLUDED_TEXT = 500  # characters
MAX_REGEXES = 6  # for one string: llguidance takes exponential time to intersect them
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def lower_values(values: Iterable[Any], terms: Terms, lowering: Lowering) -> list[Json]:
    spelled: list[Any] = []
    kinds: set[str] = set()
    for value in values:
        if is_exact(value):
            spelled.append(value)
        else:
            kinds.add("number" if kind_of(value) in NUMBERS else kind_of(value))
    if kinds:
        lowering.loosen_all(terms)
    return [{"enum": spelled}] * bool(spelled) + [{"type": kind} for kind in sorted(kinds)]


def lower_constants(kind: str, case: Case) -> list[Json]:
    if not case.excluded:
        return [{"type": kind}]
    values = [None] if kind == "null" else [True, False]
    return [{"const": value} for value in values if not any(value is each for each in case.excluded)]


def lower_string(case: Case, lowering: Lowering) -> list[Json]:
    schema: Json = {"type": "string", **counts(case, "Length", lowering)}
    regexes = [(with_ecma_classes(pattern), "pattern") for pattern in dict.fromkeys(case.patterns)]
    regexes += [(f"^(?:{FORMAT_REGEXES[name]})$", "format") for name in case.formats if name in FORMAT_REGEXES]
    if not LOOSE_FORMATS.isdisjoint(case.formats):
        lowering.loosen(case, "format")
    if words := [value for value in case.excluded if isinstance(value, str)]:
        if sum(map(len, words)) > MAX_EXCLUDED_TEXT:
            lowering.loosen(case, "enum")
        else:
            regexes.append((any_but(words), "enum"))
    for _, keyword in regexes[MAX_REGEXES:]:
        lowering.loosen(case, keyword)
    regexes = regexes[:MAX_REGEXES]
    return _with_each(schema, [({"pattern": regex}, keyword) for regex, keyword in regexes], case, lowering)


def lower_number(case: Case, lowering: Lowering) -> list[Json]:
    if "integer" not in case.kinds:
        lowering.loosen(case, "type")
    holes = sorted({value for value in case.excluded if kind_of(value) in NUMBERS})
    if len(holes) > MAX_EXCLUDED or not is_exact(holes):
        lowering.loosen(case, "enum")
        holes = []
    if not holes:
        return _lower_range(case, lowering)
    ends = [
        {"exclusiveMinimum": low, "exclusiveMaximum": high}
        for low, high in zip([None, *holes], [*holes, None], strict=True)
    ]
    ranges = [meet(case, Case(limits={name: end for name, end in pair.items() if end is not None})) for pair in ends]
    return [schema for each in ranges for schema in _lower_range(each, lowering)]


def counts(case: Case, what: str, lowering: Lowering) -> Json:
    if not case.limits:
        return {}
    limits = {name: case.limits[name] for name in (f"min{what}", f"max{what}") if name in case.limits}
    if any(limit > MAX_COUNT for limit in limits.values()):
        lowering.loosen(case, f"min{what}", f"max{what}")
    return {name: limit for name, limit in limits.items() if limit <= MAX_COUNT}


def _lower_range(case: Case, lowering: Lowering) -> list[Json]:
    schema: Json = {"type": "number" if "fraction" in case.kinds else "integer"}
    if not case.limits and not case.factors:
        return [schema]
    if crossed_kinds(case) & NUMBERS:
        return []
    bounds = {name: case.limits[name] for name in _BOUNDS if name in case.limits}
    exact = {name: bound for name, bound in bounds.items() if is_exact(bound)}
    if exact != bounds or ("fraction" in case.kinds and _is_narrow(exact)):
        lowering.loosen(case, *_BOUNDS)
    factors = _factors(case)
    if case.factors and not factors:
        lowering.loosen(case, "multipleOf")
    ranges = _with_each(schema, [(exact, "minimum")] * bool(exact), case, lowering)
    if factors:
        parts = [[({"multipleOf": factor}, "multipleOf")] for factor in factors]
        ranges = [option for each in ranges for part in parts for option in _with_each(each, part, case, lowering)]
    # llguidance leaves out numbers that begin a bound's digits, such as 1.2 below 1.25.
    shorter = [value for bound in exact.values() for value in _truncations(bound) if "fraction" in case.kinds]
    missed = [value for value in shorter if lowering.judge.fits(value, case.applied)]
    return ranges + [{"enum": missed}] * bool(missed)


def _is_narrow(bounds: Json) -> bool:
    """llguidance lets a whole exclusive bound through if the other bound is less than 1 away."""
    whole = [bound for name, bound in bounds.items() if name.startswith("exclusive") and bound % 1 == 0]
    return any(0 < abs(bound - other) < 1 for bound in whole for other in bounds.values())


def _factors(case: Case) -> list[float]:
    """The multiples of any of these are the common multiples of the case's factors. Empty if those are too fine."""
    if not case.factors:
        return []
    ratios = [Fraction(repr(factor)) for factor in case.factors]
    top, bottom = math.lcm(*(each.numerator for each in ratios)), math.gcd(*(each.denominator for each in ratios))
    bottom = bottom if "fraction" in case.kinds else 1
    scale = next((10**decimals for decimals in range(9) if 10**decimals % bottom == 0), None)
    if scale is None or top * scale // bottom > MAX_FACTOR:
        return []
    if top == 1 and bottom == scale:
        return [top / bottom]
    # llguidance leaves out multiples with fewer decimals than their factor, such as 0.5 of 0.25.
    coarser = [top / math.gcd(bottom, 10**decimals) for decimals in range(1, 9) if 10**decimals < scale]
    return list(dict.fromkeys([top / bottom, *coarser]))


def _truncations(bound: float) -> list[float]:
    whole, _, digits = f"{bound:.15f}".rstrip("0").partition(".") if "e" in repr(bound) else repr(bound).partition(".")
    return [float(f"{whole}.{digits[:length]}") for length in range(len(digits))] if bound % 1 else []


def _with_each(schema: Json, parts: list[tuple[Json, str]], case: Case, lowering: Lowering) -> list[Json]:
    """Adds the parts that llguidance takes. Each comes with the keyword to leave loose if it does not."""
    for part, keyword in parts:
        joined = (
            schema | part if schema.keys().isdisjoint(part) else schema | {"allOf": [*schema.get("allOf", ()), part]}
        )
        refusal = lowering.refusal(joined)
        if "unsatisfiable" in refusal.lower():
            return []
        if refusal:
            lowering.loosen(case, *(_BOUNDS if keyword in _BOUNDS else [keyword]))
        else:
            schema = joined
    return [schema]


def is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= MAX_EXACT
