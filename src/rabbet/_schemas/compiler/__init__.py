"""Rewrites a schema into the few keywords that llguidance enforces exactly, allowing more where it must, never less.

`expansion` turns choices into cases; `scalars`, `arrays` and `objects` turn cases into rules; `writing` joins those
into one schema; and `blame` names the keywords that are left to guards.
"""

from contextlib import suppress
from typing import NamedTuple

from rabbet._constraints.matcher import BYTES
from rabbet._errors import SchemaError
from rabbet._schemas.compiler.arrays import lower_array
from rabbet._schemas.compiler.blame import blame
from rabbet._schemas.compiler.cases import NUMBERS, Case, conjoin
from rabbet._schemas.compiler.objects import lower_object
from rabbet._schemas.compiler.rules import Json, Lowering, Rule, as_rule
from rabbet._schemas.compiler.scalars import lower_constants, lower_number, lower_string, lower_values
from rabbet._schemas.compiler.values import crossed_kinds
from rabbet._schemas.compiler.writing import write
from rabbet._schemas.node import Node, Site

MAX_COMBINED = 5000  # rules for values that several subschemas apply to, which could multiply without end


class Compiled(NamedTuple):
    rule: str  # llguidance's `%json {...}`
    inexact: frozenset[Site]


def compile(root: Node) -> Compiled:
    """Raises SchemaError if no value can fit."""
    # Most schemas hold nothing that llguidance refuses, and asking it about each part would cost more than the whole.
    hopeful = _compile(root, wary=False)
    with suppress(SchemaError):
        BYTES.start(f"start: {hopeful.rule}")
        return hopeful
    wary = _compile(root, wary=True)
    BYTES.start(f"start: {wary.rule}")
    return wary


def _compile(root: Node, *, wary: bool) -> Compiled:
    lowering = Lowering(wary=wary)
    lowering.rule(conjoin([(root, True)]))
    combined = 0
    for rule in lowering.rules:  # grows as it is read
        combined += len(rule.terms) > 1
        if not rule.terms or (len(rule.terms) > 1 and combined > MAX_COMBINED):
            lowering.loosen_all(rule.terms)
            rule.options = [{}]
        else:
            rule.options = _options(rule, lowering)
    return Compiled(as_rule(write(lowering.rules)), blame(root, lowering.loose))


def _options(rule: Rule, lowering: Lowering) -> list[Json]:
    options: list[Json] = []
    values = []
    for case in lowering.cases(rule.terms):
        if case.values is not None:
            values += [value for value in case.values if lowering.judge.fits(value, rule.terms)]
        elif lowered := _lower(case, lowering):
            lowering.loose.update(case.loose)
            options += [option for option in lowered if len(options) > 64 or option not in options]
    return options + lower_values(values, rule.terms, lowering) if values else options


def _lower(case: Case, lowering: Lowering) -> list[Json]:
    kinds = case.kinds - crossed_kinds(case) if case.limits else case.kinds
    options: list[Json] = []
    if "object" in kinds:
        options += lower_object(case, lowering)
    if "array" in kinds:
        options += lower_array(case, lowering)
    if "string" in kinds:
        options += lower_string(case, lowering)
    if not NUMBERS.isdisjoint(kinds):
        options += lower_number(case, lowering)
    for kind in ("boolean", "null"):
        if kind in kinds:
            options += lower_constants(kind, case)
    return options
