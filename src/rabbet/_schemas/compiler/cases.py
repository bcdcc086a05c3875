"""A case is one way for a value to be valid, with no choices left in it. Its parts may have choices of their own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rabbet._schemas.formats import matches
from rabbet._schemas.node import Node, Site

Term = tuple[Node, bool]
"""A node, and whether it must hold or must fail."""
Terms = tuple[Term, ...]

NEVER: Term = (Node("", {"enum": []}), True)
ALWAYS: Term = (Node(""), True)
NEGATION = "!"  # stands for a keyword in a site, where it is the node's failing that is not enforced exactly

CHOICES = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas"})
NUMBERS = frozenset({"integer", "fraction"})
KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}
LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_KIND_OF_TYPE = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


class Members(NamedTuple):
    named: Mapping[str, Term]
    patterned: Mapping[str, Term] = {}
    others: Term = ALWAYS


class Items(NamedTuple):
    leading: Terms
    others: Term = ALWAYS


class Case(NamedTuple):
    kinds: frozenset[str] = KINDS
    values: tuple[Any, ...] | None = None  # candidates, which are yet to be held against the terms
    excluded: tuple[Any, ...] = ()
    limits: Mapping[str, Any] = {}  # by keyword
    factors: tuple[float, ...] = ()
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    items: tuple[Items, ...] = ()
    unique: bool = False
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    order: tuple[str, ...] = ()  # the keys that have a place in the schema's order
    names: Terms = ()
    applied: Terms = ()
    loose: tuple[Site, ...] = ()  # keywords that the case allows more than

    def member(self, key: str) -> Terms:
        terms: list[Term] = []
        for part in self.members:
            found = [part.named[key]] if key in part.named else []
            if part.patterned:
                found += [term for pattern, term in part.patterned.items() if matches(pattern, key)]
            terms += found or [part.others]
        return conjoin(terms)

    def item(self, index: int) -> Terms:
        return conjoin([part.leading[index] if index < len(part.leading) else part.others for part in self.items])

    def sites(self, *keywords: str) -> list[Site]:
        """Where the case's demands under these keywords come from."""
        return [
            (node, keyword if holds else NEGATION)
            for node, holds in self.applied
            for keyword in keywords
            if keyword in node.keywords
        ]

    def loosened(self, *sites: Site) -> "Case":
        return self._replace(loose=self.loose + sites)


ANY = Case()


def conjoin(terms: list[Term]) -> Terms:
    """Equal demands give equal terms, so that they share a rule of the grammar."""
    kept: dict[Term, None] = {}
    for node, holds in terms:
        while len(node.keywords) == 1 and len(node.keywords.get("allOf", ())) == 1:
            node = node.keywords["allOf"][0]
        if node.keywords and node.keywords.get("enum") != []:
            kept[node, holds] = None
        elif holds == bool(node.keywords):
            return (NEVER,)
    return tuple(kept)


def meet(one: Case, other: Case) -> Case:
    """What both allow."""
    if one is ANY:
        return other
    limits = dict(one.limits)
    for keyword, limit in other.limits.items():
        limits[keyword] = (max if keyword in LOWER else min)(limit, limits.get(keyword, limit))
    shorter = other.values is not None and (one.values is None or len(other.values) < len(one.values))
    return Case(
        one.kinds & other.kinds,
        other.values if shorter else one.values,
        one.excluded + other.excluded,
        limits,
        one.factors + other.factors,
        one.patterns + other.patterns,
        one.formats + other.formats,
        one.items + other.items,
        one.unique or other.unique,
        one.members + other.members,
        one.required + other.required,
        one.order + other.order,
        one.names + other.names,
        one.applied + other.applied,
        one.loose + other.loose,
    )


def kinds_named(types: list[str]) -> frozenset[str]:
    return frozenset(types) - {"number"} | NUMBERS if "number" in types else frozenset(types)


def kind_of(value: Any) -> str:
    return _KIND_OF_TYPE.get(type(value)) or ("integer" if value.is_integer() else "fraction")


def only(kind: str, **demands: Any) -> Case:
    return Case(NUMBERS if kind == "number" else frozenset({kind}), **demands)


def without_key(key: str) -> Case:
    return Case(members=(Members({key: NEVER}),))
