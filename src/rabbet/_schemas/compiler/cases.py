"""A case is one way for a value to be valid, with no choices left in it. Its parts may have choices of their own."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import inf
from operator import add
from typing import Any, NamedTuple

from rabbet._schemas.formats import matches
from rabbet._schemas.graph.node import QUOTE, Node, Site, conjuncts, in_place, reachable

Term = tuple[Node, bool]
"""A node, and whether it must hold or must fail."""
Terms = tuple[Term, ...]

NEVER: Term = (Node("", {"enum": []}), True)
ALWAYS: Term = (Node(""), True)
NEGATION = "!"  # stands for a keyword in a site, where it is the node's failing that is not enforced exactly

CHOICES = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas"})
NUMBERS = frozenset({"integer", "fraction"})
KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_KIND_OF_TYPE = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_OPPOSITE_BOUND = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUND |= {opposite: bound for bound, opposite in _OPPOSITE_BOUND.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_OPPOSITE_COUNT = {one + what: other + what for what in _COUNTED for one, other in (("min", "max"), ("max", "min"))}
_LIMITS = {*BOUNDS, *_OPPOSITE_COUNT}
_NOT_NEGATED = {
    "multipleOf": "number",
    **dict.fromkeys(("pattern", "format", QUOTE), "string"),
    **dict.fromkeys(("items", "contains", "uniqueItems", "unevaluatedItems"), "array"),
    **dict.fromkeys(("patternProperties", "additionalProperties", "propertyNames", "unevaluatedProperties"), "object"),
}


class Members(NamedTuple):
    named: Mapping[str, Term]
    patterned: Mapping[str, Term] = {}
    others: Term = ALWAYS


class Items(NamedTuple):
    leading: Terms
    others: Term = ALWAYS


class Case(NamedTuple):
    kinds: frozenset[str] = KINDS
    values: tuple[Any, ...] | None = None  # candidates, which are yet to be validated against the terms
    limits: Mapping[str, Any] = {}  # by keyword
    unique: bool = False
    # The rest are tuples, which `intersect` joins.
    excluded: tuple[Any, ...] = ()
    factors: tuple[float, ...] = ()
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    items: tuple[Items, ...] = ()
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    order: tuple[str, ...] = ()  # the keys that have a place in the schema's order
    names: Terms = ()
    applied: Terms = ()
    loose: tuple[Site, ...] = ()  # keywords that the case allows more than

    def member(self, key: str) -> Terms:
        return conjoin(self.member_terms(key))

    def member_terms(self, key: str) -> list[Term]:
        terms: list[Term] = []
        for part in self.members:
            found = [part.named[key]] if key in part.named else []
            if part.patterned:
                found += [term for pattern, term in part.patterned.items() if matches(pattern, key)]
            terms += found or [part.others]
        return terms

    def item(self, index: int) -> Terms:
        return conjoin(self.item_terms(index))

    def item_terms(self, index: int) -> list[Term]:
        return [part.leading[index] if index < len(part.leading) else part.others for part in self.items]

    def possible_kinds(self) -> frozenset[str]:
        """Without those whose lower limit lies above their upper one."""
        if not (limits := self.limits):
            return self.kinds
        crossed = {kind for of, kind in _COUNTED.items() if limits.get(f"min{of}", 0) > limits.get(f"max{of}", inf)}
        if len(set(self.required)) > limits.get("maxProperties", inf):
            crossed.add("object")
        for low, high in product(limits.keys() & BOUNDS[:2], limits.keys() & BOUNDS[2:]):
            if limits[low] > limits[high] or (limits[low] == limits[high] and (low, high) != ("minimum", "maximum")):
                crossed |= NUMBERS
        return self.kinds - crossed

    def counts(self, what: str, limit: int, loose: set[Site]) -> tuple[int, int | None]:
        """The least and greatest `Length`, or number of `Items` or `Properties`. One over the limit joins `loose`."""
        least, most = self.limits.get(f"min{what}", 0), self.limits.get(f"max{what}")
        if least > limit:
            least = 0
            loose.update(self.sites(f"min{what}"))
        if most is not None and most > limit:
            most = None
            loose.update(self.sites(f"max{what}"))
        return least, most

    def sites(self, *keywords: str) -> list[Site]:
        """Where the case's constraints under these keywords come from. A negated maximum gives a minimum."""
        return [
            (node, keyword if holds else NEGATION)
            for node, holds in self.applied
            for keyword in keywords
            if keyword in node.keywords or (not holds and _OPPOSITE_COUNT.get(keyword) in node.keywords)
        ]

    def loosened(self, *sites: Site) -> "Case":
        return self._replace(loose=self.loose + sites)


ANY = Case()


def conjoin(terms: list[Term]) -> Terms:
    """Equal constraints give equal terms, so that they share a rule of the grammar."""
    kept: dict[Term, None] = {}
    for node, holds in terms:
        while len(node.keywords) == 1 and len(node.keywords.get("allOf", ())) == 1:
            node = node.keywords["allOf"][0]
        if node.keywords and node.keywords.get("enum") != []:
            kept[node, holds] = None
        elif holds == bool(node.keywords):
            return (NEVER,)
    return tuple(kept)


def all_sites(terms: Terms) -> list[Site]:
    return [(node, keyword) for node, holds in terms for keyword in (node.keywords if holds else [NEGATION])]


def intersect(one: Case, other: Case) -> Case:
    """What both allow."""
    if one is ANY:
        return other
    limits = dict(one.limits)
    for keyword, limit in other.limits.items():
        limits[keyword] = (max if keyword in _LOWER else min)(limit, limits.get(keyword, limit))
    shorter = other.values is not None and (one.values is None or len(other.values) < len(one.values))
    values = other.values if shorter else one.values
    return Case(one.kinds & other.kinds, values, limits, one.unique or other.unique, *map(add, one[4:], other[4:]))


def kinds_named(types: list[str]) -> frozenset[str]:
    return frozenset(types) - {"number"} | NUMBERS if "number" in types else frozenset(types)


def kind_of(value: Any) -> str:
    return _KIND_OF_TYPE.get(type(value)) or ("integer" if value.is_integer() else "fraction")


def only(kind: str, **constraints: Any) -> Case:
    return Case(NUMBERS if kind == "number" else frozenset({kind}), **constraints)


def without_key(key: str) -> Case:
    return Case(members=(Members({key: NEVER}),))


def constraints_of(node: Node) -> Case:
    """What the node asks of a value, leaving its choices aside."""
    given = node.keywords
    found: dict[str, Any] = {"applied": ((node, True),)}
    if "type" in given:
        found["kinds"] = kinds_named(given["type"])
    if "enum" in given:
        found["values"] = tuple(given["enum"])
    if len(given) < len(found):
        return Case(**found)
    found["limits"] = {keyword: given[keyword] for keyword in given if keyword in _LIMITS}
    for keyword, field in (("multipleOf", "factors"), ("pattern", "patterns"), ("format", "formats")):
        if keyword in given:
            found[field] = (given[keyword],)
    if "items" in given or "prefixItems" in given:
        found["items"] = (Items(tuple((item, True) for item in given.get("prefixItems", ())), _term(node, "items")),)
    if "properties" in given or "patternProperties" in given or "additionalProperties" in given:
        named, patterned = _terms(node, "properties"), _terms(node, "patternProperties")
        found["members"] = (Members(named, patterned, _term(node, "additionalProperties")),)
    if "propertyNames" in given:
        found["names"] = (_term(node, "propertyNames"),)
    required = tuple(given.get("required", ()))
    order = (*given.get("properties", ()), *required)
    case = Case(**found, required=required, order=order, unique=given.get("uniqueItems", False))
    if "contains" in given:
        case = _add_contains(case, node)
    for keyword in ("unevaluatedProperties", "unevaluatedItems"):
        if keyword in given and given[keyword].keywords:
            case = _add_unevaluated(case, node, keyword)
    return case


def failures(node: Node) -> Iterator[Case]:
    """Together they allow at least every value that fails one of the node's own keywords."""
    for keyword, value in node.keywords.items():
        if keyword == "type":
            yield Case(KINDS - kinds_named(value))
        elif keyword == "enum":
            yield Case(excluded=tuple(value))
        elif keyword in _OPPOSITE_BOUND:
            yield only("number", limits={_OPPOSITE_BOUND[keyword]: value})
        elif keyword in _LIMITS:
            limit = value - 1 if keyword in _LOWER else value + 1
            yield only(_COUNTED[keyword[3:]], limits={_OPPOSITE_COUNT[keyword]: limit})
        elif keyword == "required":
            yield from (only("object", members=(Members({key: NEVER}),)) for key in value)
        elif keyword == "properties":
            for key, part in value.items():
                yield only("object", required=(key,), members=(Members({key: (part, False)}),))
        elif keyword == "dependentRequired":
            for key, needs in value.items():
                yield from (only("object", required=(key,), members=(Members({need: NEVER}),)) for need in needs)
        elif keyword == "prefixItems":
            for index, part in enumerate(value):
                yield only("array", limits={"minItems": index + 1}, items=(Items((*[ALWAYS] * index, (part, False))),))
        elif keyword in _NOT_NEGATED and (
            value.keywords or keyword == "contains" if isinstance(value, Node) else value
        ):
            yield only(_NOT_NEGATED[keyword], loose=((node, NEGATION),))


def _term(node: Node, keyword: str) -> Term:
    return (node.keywords[keyword], True) if keyword in node.keywords else ALWAYS


def _terms(node: Node, keyword: str) -> dict[str, Term]:
    return {name: (part, True) for name, part in node.keywords.get(keyword, {}).items()}


def _add_contains(case: Case, node: Node) -> Case:
    fewest, most = node.keywords.get("minContains", 1), node.keywords.get("maxContains")
    wanted, limits = node.keywords["contains"], dict(case.limits)
    if (most is not None and most < fewest) or (fewest and wanted.keywords.get("enum") == []):
        return case._replace(kinds=case.kinds - {"array"})
    if not fewest and most is None:
        return case
    limits["minItems"] = max(fewest, limits.get("minItems", 0))
    return case._replace(limits=limits).loosened((node, "contains"))


def _add_unevaluated(case: Case, node: Node, keyword: str) -> Case:
    """Exact if the nodes that always apply to the value evaluate all that those that ever apply do."""
    ever = reachable([node], in_place)
    surely, perhaps = (_unevaluated(node, keyword, parts) for parts in (conjuncts([node]), ever))
    if keyword == "unevaluatedItems" and any("contains" in part.keywords for part in ever):
        perhaps = ANY
    case = intersect(case, perhaps)
    return case if surely == perhaps else case.loosened((node, keyword))


def _unevaluated(node: Node, keyword: str, parts: list[Node]) -> Case:
    """What the keyword asks if these are the nodes that apply."""
    catch_all = "items" if keyword == "unevaluatedItems" else "additionalProperties"
    if any(catch_all in part.keywords or (keyword in part.keywords and part is not node) for part in parts):
        return ANY
    if keyword == "unevaluatedItems":
        count = max(len(part.keywords.get("prefixItems", ())) for part in parts)
        return Case(items=(Items((ALWAYS,) * count, _term(node, keyword)),))
    named, patterned = (
        {name: ALWAYS for part in parts for name in part.keywords.get(word, ())}
        for word in ("properties", "patternProperties")
    )
    return Case(members=(Members(named, patterned, _term(node, keyword)),))
