"""Rewrites a schema into rules that a grammar can enforce, allowing more where it must, never less.

`expansion` turns choices into cases; `scalars`, `arrays` and `objects` turn cases into the options of `rules`;
`pruning` drops those that no value fits; and `blame` names the keywords that are left to guards.
"""

from typing import NamedTuple

from rabbet._schemas.compiler.arrays import lower_array
from rabbet._schemas.compiler.blame import blame
from rabbet._schemas.compiler.cases import NUMBERS, Case, conjoin
from rabbet._schemas.compiler.lowering import Lowering, all_sites
from rabbet._schemas.compiler.objects import lower_object
from rabbet._schemas.compiler.pruning import prune
from rabbet._schemas.compiler.rules import Option, Rule
from rabbet._schemas.compiler.scalars import lower_constants, lower_number, lower_string, lower_values
from rabbet._schemas.compiler.values import Judge, crossed_kinds
from rabbet._schemas.node import Node, Site

MAX_COMBINED = 5000  # rules for values that several subschemas apply to, which could multiply without end


class Compiled(NamedTuple):
    rule: Rule
    inexact: frozenset[Site]  # keywords that the rules allow more than
    guarded: frozenset[Site]  # those, and the keywords about numbers and quotes
    judge: Judge


def compile(root: Node) -> Compiled:
    """Raises SchemaError if no value can fit."""
    lowering = Lowering()
    start = lowering.rule(conjoin([(root, True)]))
    combined = 0
    for rule in lowering.rules:  # grows as it is read
        combined += len(rule.terms) > 1
        if len(rule.terms) > 1 and combined > MAX_COMBINED:
            lowering.loose.update(all_sites(rule.terms))
            rule.options = _options(Rule(()), lowering)
        else:
            rule.options = _options(rule, lowering)
    prune(lowering.rules)
    return Compiled(start, blame(root, lowering.loose), blame(root, lowering.loose | lowering.guarded), lowering.judge)


def _options(rule: Rule, lowering: Lowering) -> list[Option]:
    options: list[Option] = []
    values = []
    for case in lowering.cases(rule.terms):
        if case.values is not None:
            values += [value for value in case.values if lowering.judge.fits(value, rule.terms)]
        elif lowered := _lower(case, lowering):
            lowering.loose.update(case.loose)
            options += lowered
    return list(dict.fromkeys([*options, *lower_values(values, rule.terms, lowering)]))


def _lower(case: Case, lowering: Lowering) -> list[Option]:
    kinds = case.kinds - crossed_kinds(case) if case.limits else case.kinds
    options: list[Option] = []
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
