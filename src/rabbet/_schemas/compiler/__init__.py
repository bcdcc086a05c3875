"""Compiles a schema's graph into rules, which the llguidance, GBNF and dialect grammars all print.

The rules allow every valid value. Where they must allow more, the keywords concerned are listed, for guards to enforce.
`expansion` multiplies choices out into `cases`, `lowering` turns those into `rules`, and `unsatisfiable` explains a
schema that no value fits.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jsonschema_rs

from rabbet._schemas.compiler.cases import NEGATION, Terms, all_sites, conjoin
from rabbet._schemas.compiler.lowering import Lowering
from rabbet._schemas.compiler.rules import Array, Object, Option, Rule
from rabbet._schemas.compiler.unsatisfiable import explain_unsatisfiable
from rabbet._schemas.errors import error_at
from rabbet._schemas.graph.node import Node, Site, descendants, reachable, subschemas
from rabbet._schemas.validator import graph_validator

MAX_COMBINED = 5000  # rules for values that several subschemas apply to, which could multiply without end
MAX_NESTING = 500  # llguidance recurses along rules, and overflows the stack on a long chain of them

# Their subschemas hold for a value or a part of it, whatever else is true.
_UNCONDITIONAL = {"allOf", "properties", "patternProperties", "additionalProperties", "prefixItems", "items"}
_NEGATING = {"not", "oneOf", "if"}
_GOVERNED_BY = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}


class Compiled(NamedTuple):
    root: Node
    rule: Rule
    loose: frozenset[Site]  # keywords that even `Rule.exact` allows more than
    inexact: frozenset[Site]  # keywords that guards enforce, since `Rule.options` allow more
    guarded: frozenset[Site]  # those, and the keywords about numbers and quotes
    counted: frozenset[Site]  # what guards enforce too where strings stand between tags
    fits: Callable[[Any, Terms], bool]  # whether a value is valid by a rule's terms
    validator: Callable[[], jsonschema_rs.Validator]  # built on first use


def compile(root: Node) -> Compiled:
    """Raises SchemaError if no value can fit."""
    lowering = Lowering()
    start = lowering.rule(conjoin([(root, True)]))
    combined = 0
    for rule in lowering.rules:  # grows as it is read
        terms = rule.terms
        if len(terms) > 1 and (combined := combined + 1) > MAX_COMBINED:
            lowering.loose.update(all_sites(terms))
            terms = ()
        lowered = lowering.lower(terms)
        rule.options, rule.exact = lowered.options, lowered.exact
    possible = _satisfiable(lowering.rules)
    if start not in possible:
        raise explain_unsatisfiable(root, lowering, possible)
    for rule in lowering.rules:
        rule.options = [option for option in rule.options if possible.issuperset(_needs(option))]
    if len(lowering.rules) > MAX_NESTING:
        _check_nesting(start)
    inexact = lowering.loose | lowering.relaxed
    return Compiled(
        root,
        start,
        loose=frozenset(lowering.loose),
        inexact=sites_to_guard(root, inexact),
        guarded=sites_to_guard(root, inexact | lowering.guarded),
        counted=sites_to_guard(root, lowering.counted),
        fits=lowering.evaluator.fits,
        validator=cache(partial(graph_validator, root)),
    )


def _satisfiable(rules: list[Rule]) -> set[Rule]:
    """The rules that some finite value fits."""
    waiting: dict[Rule, list[tuple[Rule, set[Rule]]]] = {}
    ready: list[Rule] = []
    for rule in rules:
        for option in rule.options:
            needs = set(_needs(option))
            for need in needs:
                waiting.setdefault(need, []).append((rule, needs))
            if not needs:
                ready.append(rule)
    for rule in ready:
        for user, needs in waiting.pop(rule, ()):
            needs.discard(rule)
            if not needs:
                ready.append(user)
    return set(ready)


def _needs(option: Option) -> list[Rule]:
    return option.needs() if isinstance(option, Array | Object) else []


def _check_nesting(root: Rule) -> None:
    seen, stack = {root}, [root.parts()]
    while stack:
        rule = next((part for part in stack[-1] if part not in seen), None)
        if rule is None:
            stack.pop()
            continue
        if len(stack) >= MAX_NESTING:
            raise error_at(rule.path, f"references nest the schema deeper than {MAX_NESTING} values")
        seen.add(rule)
        stack.append(rule.parts())


def sites_to_guard(root: Node, loose: set[Site]) -> frozenset[Site]:
    """A loose keyword below a choice or a condition need not hold, so guards enforce that choice or condition."""
    if not loose:
        return frozenset()
    sites = without_negations(root, loose)
    sites |= {site for site in _sites_above(root, {node for node, _ in sites}) if site[1] not in _UNCONDITIONAL}
    sites = {(node, _GOVERNED_BY.get(keyword, keyword)) for node, keyword in sites}

    def binding(node: Node) -> Iterator[Node]:
        return (part for word, part in subschemas(node) if word in _UNCONDITIONAL and (node, word) not in sites)

    bound = set(reachable([root], binding))
    return frozenset((node, keyword) for node, keyword in sites if node in bound and keyword in node.keywords)


def without_negations(root: Node, loose: set[Site]) -> set[Site]:
    """Replaces each loose negation of a node with the keywords that negate it."""
    negated = {node for node, keyword in loose if keyword == NEGATION}
    negating = {site for site in _sites_above(root, negated) if site[1] in _NEGATING} if negated else set()
    return {site for site in loose if site[1] != NEGATION} | negating


def _sites_above(root: Node, nodes: set[Node]) -> set[Site]:
    parents: dict[Node, list[Site]] = {}
    for node in descendants(root):
        for keyword, part in subschemas(node):
            parents.setdefault(part, []).append((node, keyword))
    above = reachable(nodes, lambda node: (parent for parent, _ in parents.get(node, ())))
    return {site for node in above for site in parents.get(node, ())}


def check_record(compiled: Compiled) -> None:
    """Raises SchemaError if a schema with properties and no `type` fits no object, since no other value was meant."""
    root = compiled.root
    is_record = {"properties"} <= root.keywords.keys() <= {"properties", "required", "additionalProperties"}
    if is_record and not any(isinstance(option, Object) for option in compiled.rule.options):
        compile(Node(root.path, root.keywords | {"type": ["object"]}, root.source))
