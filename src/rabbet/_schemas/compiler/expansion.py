"""Expands a schema's choices into a list of cases. Where there would be too many, a keyword is left loose."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

from rabbet._schemas.compiler.cases import (
    ANY,
    CHOICES,
    NEGATION,
    Case,
    Term,
    Terms,
    all_sites,
    constraints_of,
    failures,
    intersect,
    kind_of,
    kinds_named,
    only,
    without_key,
)
from rabbet._schemas.graph.node import NAMED, ONE, Node, Site, subschemas
from rabbet._schemas.validator import graph_validator

MAX_CASES = 32  # that conditions and negations may split a value into: the parser follows them side by side
MAX_BRANCHES = 256  # likewise for branches within branches
MAX_APPLIED = 256  # subschemas that are merged into one case
MAX_STEPS = 40_000  # spent on choices, in the whole schema
MAX_PAIRS = 4096  # of cases in a `oneOf` that are tried for overlap
MAX_NEGATED = 16  # subschemas in a branch that is ruled out by the grammar
_ABOUT_CONTAINERS = (ONE | NAMED | {"prefixItems"}) - {"not", "if", "then", "else"}
_MAX_MERGED = 32
_PLAIN = frozenset({"type", "enum"})

_Split = Callable[[Case], list[Case]]


class Evaluator:
    """Validates known values against terms, and finds the cases that plainly no value fits."""

    def __init__(self) -> None:
        self._validator = cache(graph_validator)
        self._listed: dict[Node, set[tuple[str, Any]]] = {}
        self._empty: dict[tuple[Terms, int], bool] = {}

    def fits(self, value: Any, terms: Terms) -> bool:
        return all(self._holds(node, value) == holds for node, holds in terms)

    def narrowed(self, case: Case, depth: int = 2) -> Case | None:
        """The case without the kinds and candidates that plainly cannot be; None if nothing is left."""
        if case.values is not None:
            # A node with choices may be the very one that is being expanded, and must not prejudge its branches.
            terms = tuple(term for term in case.applied if CHOICES.isdisjoint(term[0].keywords))
            values = tuple(value for value in case.values if kind_of(value) in case.kinds and self.fits(value, terms))
            return case._replace(values=values, kinds=frozenset(map(kind_of, values))) if values else None
        kinds = case.possible_kinds()
        if depth and "object" in kinds and any(self._is_empty(case.member(key), depth - 1) for key in case.required):
            kinds -= {"object"}
        return case._replace(kinds=kinds) if kinds else None

    def is_tagged_union(self, branches: list[list[Case]]) -> bool:
        """Whether all are objects with a required key whose listed words or numbers differ from branch to branch."""
        cases = [case for branch in branches for case in branch]
        if any(case.kinds != {"object"} or case.values is not None for case in cases):
            return False
        return any(self._is_tag(key, branches) for key in dict.fromkeys(cases[0].required))

    def _is_tag(self, key: str, branches: list[list[Case]]) -> bool:
        owners: dict[Any, int] = {}
        for index, branch in enumerate(branches):
            for case in branch:
                tags = _merged(case.member(key)).values if key in case.required else None
                if tags is None or any(
                    isinstance(tag, dict | list) or owners.setdefault(tag, index) != index for tag in tags
                ):
                    return False
        return True

    def _is_empty(self, terms: Terms, depth: int) -> bool:
        """Choices are not looked into, so False means only that it may not be."""
        if (terms, depth) not in self._empty:
            case = _merged(terms)
            contradictory = any(not holds and _covers(node, case) for node, holds in terms)
            self._empty[terms, depth] = contradictory or not self.narrowed(intersect(case, Case(applied=terms)), depth)
        return self._empty[terms, depth]

    def _holds(self, node: Node, value: Any) -> bool:
        keywords, container = node.keywords, isinstance(value, dict | list)
        if container or not keywords.keys() <= _PLAIN:
            return self._validator(node, () if container else _ABOUT_CONTAINERS).is_valid(value)
        kind = kind_of(value)
        if "enum" in keywords and node not in self._listed:
            self._listed[node] = {
                (kind_of(each), each) for each in keywords["enum"] if not isinstance(each, dict | list)
            }
        listed = "enum" not in keywords or (kind, value) in self._listed[node]
        return listed and ("type" not in keywords or kind in kinds_named(keywords["type"]))


def _merged(terms: Terms) -> Case:
    """What the terms that must hold ask, leaving choices aside."""
    case, nodes = ANY, [node for node, holds in terms if holds]
    for node in islice(nodes, _MAX_MERGED):
        case = intersect(case, constraints_of(node))
        nodes += node.keywords.get("allOf", ())
    return case


def _covers(node: Node, case: Case) -> bool:
    """Whether the node plainly holds for all that the case allows."""
    only_type = node.keywords.keys() == {"type"}
    return (node, True) in case.applied or (only_type and case.kinds <= kinds_named(node.keywords["type"]))


class Expander:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._steps = 0

    def cases(self, terms: Terms) -> list[Case]:
        """Together they allow at least every value that fits all the terms."""
        return self._all(ANY, terms)

    def _all(self, case: Case, terms: Iterable[Term]) -> list[Case]:
        cases = [case]
        for term in terms:
            grown: list[Case] = []
            for each in cases:
                grown += self._apply(each, term)
                if len(cases) > 1 and len(grown) > max(len(cases), MAX_CASES):
                    grown = [_without_choices(each, term) for each in cases]
                    break
            cases = grown
        return cases

    def _apply(self, case: Case, term: Term) -> list[Case]:
        node, holds = term
        if len(case.applied) > MAX_APPLIED:
            return [case.loosened(*all_sites((term,)))]
        if term in case.applied:
            return [case]
        if (node, not holds) in case.applied:
            return []
        return self._hold(case, node) if holds else self._fail(case, node)

    def _hold(self, case: Case, node: Node) -> list[Case]:
        case, keywords = intersect(case, constraints_of(node)), node.keywords
        if not case.kinds:
            return []
        if case.values is not None or CHOICES.isdisjoint(keywords):
            return [case]  # known values are validated one by one, which is exact
        cases = self._all(case, [(part, True) for part in keywords.get("allOf", ())])
        for keyword, split in (("anyOf", self._any_of), ("oneOf", self._one_of)):
            if keyword in keywords:
                limit = MAX_BRANCHES + len(keywords[keyword])
                cases = self._split(cases, (node, keyword), partial(split, node), limit)
        if "not" in keywords:
            cases = self._split(cases, (node, "not"), lambda each: self._all(each, [(keywords["not"], False)]))
        if "if" in keywords and ("then" in keywords or "else" in keywords):
            cases = self._split(cases, (node, "if"), partial(self._conditional, node))
        for keyword in ("dependentRequired", "dependentSchemas"):
            for key, needs in keywords.get(keyword, {}).items():
                cases = self._split(cases, (node, keyword), partial(self._dependent, key, needs))
        return cases

    def _split(self, cases: list[Case], site: Site, split: _Split, limit: int = MAX_CASES) -> list[Case]:
        parts: list[Case] = []
        for case in cases:
            affordable = self._steps <= MAX_STEPS
            if affordable:
                found = [case] if case.values is not None else self._possible(split(case))
                # Keys that only a condition or a negation names get no place in the schema's order.
                parts += found if site[1] in ("anyOf", "oneOf") else [each._replace(order=case.order) for each in found]
            if not affordable or len(parts) > max(len(cases), limit if len(cases) == 1 else MAX_CASES):
                return [each.loosened(site) for each in cases]
        return parts

    def _possible(self, cases: Iterable[Case]) -> list[Case]:
        possible = []
        for case in cases:
            self._steps += 1 + (len(case.applied) + len(case.required) * len(case.members)) // 8
            if narrow := self._evaluator.narrowed(case):
                possible.append(narrow)
        return possible

    def _any_of(self, node: Node, case: Case) -> list[Case]:
        return [each for branch in node.keywords["anyOf"] for each in self._all(case, [(branch, True)])]

    def _one_of(self, node: Node, case: Case) -> list[Case]:
        branches = node.keywords["oneOf"]
        options = [self._possible(self._all(case, [(branch, True)])) for branch in branches]
        plain = [each for option in options for each in option]
        if all(each.values is not None for each in plain) or self._evaluator.is_tagged_union(options):
            return plain
        loose = [each.loosened((node, "oneOf")) for each in plain]
        pairs = len(plain) * sum(each.values is None for each in plain)
        if pairs > min(MAX_PAIRS, MAX_STEPS - self._steps):
            return loose
        self._steps += pairs
        exact: list[Case] = []
        for index, option in enumerate(options):
            for each in option:
                rivals = [
                    branches[other]
                    for other in range(len(options) if each.values is None else 0)
                    if other != index
                    and any(self._evaluator.narrowed(intersect(each, rival)) for rival in options[other])
                ]
                ruled_out = self._without(each, rivals)
                if ruled_out is None or len(exact) + len(ruled_out) > len(plain) + MAX_CASES:
                    return loose
                exact += ruled_out
        return exact

    def _without(self, case: Case, nodes: list[Node]) -> list[Case] | None:
        """The case where none of the nodes holds, if that is exact and small."""
        cases = [case]
        for node in nodes:
            if not _is_small(node):
                return None
            cases = self._possible(part for each in cases for part in self._all(each, [(node, False)]))
            if len(cases) > MAX_CASES or any(each.values is None and each.loose != case.loose for each in cases):
                return None
        return cases

    def _conditional(self, node: Node, case: Case) -> list[Case]:
        condition, keywords = node.keywords["if"], node.keywords
        then, otherwise = ([(keywords[name], True)] if name in keywords else [] for name in ("then", "else"))
        met = self._possible(self._all(case, [(condition, True)]))
        unmet = self._without(case, [condition]) if met else [case]
        if unmet is None:
            unmet = [case.loosened((node, "if"))]
            if not otherwise:
                return unmet
        return [
            part
            for cases, terms in ((met, then), (unmet, otherwise))
            for each in cases
            for part in self._all(each, terms)
        ]

    def _dependent(self, key: str, needs: list[str] | Node, case: Case) -> list[Case]:
        if isinstance(needs, Node):
            present = self._all(intersect(case, only("object", required=(key,))), [(needs, True)])
        elif set(needs) <= {key, *case.required}:
            return [case]
        else:
            present = [intersect(case, only("object", required=(*needs, key)))]
        return [intersect(case, without_key(key)), *present]

    def _fail(self, case: Case, node: Node) -> list[Case]:
        self._steps += 1
        case = case._replace(applied=(*case.applied, (node, False)))
        if case.values is not None:
            return [case]
        return self._split([case], (node, NEGATION), lambda each: list(self._failures(each, node)))

    def _failures(self, case: Case, node: Node) -> Iterator[Case]:
        keywords = node.keywords
        for failure in failures(node):
            self._steps += 1
            yield intersect(case, failure)
        for part in keywords.get("allOf", ()):
            yield from self._all(case, [(part, False)])
        if "anyOf" in keywords:
            yield from self._all(case, [(part, False) for part in keywords["anyOf"]])
        if "not" in keywords:
            yield from self._all(case, [(keywords["not"], True)])
        for name, met in (("then", True), ("else", False)):
            if "if" in keywords and name in keywords:
                yield from self._all(case, [(keywords["if"], met), (keywords[name], False)])
        for key, part in keywords.get("dependentSchemas", {}).items():
            yield from self._all(intersect(case, only("object", required=(key,))), [(part, False)])
        if "oneOf" in keywords:
            yield case.loosened((node, NEGATION))


def _without_choices(case: Case, term: Term) -> Case:
    node, holds = term
    if not holds:
        return case.loosened((node, NEGATION))
    return intersect(case, constraints_of(node)).loosened(*((node, word) for word in node.keywords if word in CHOICES))


def _is_small(node: Node) -> bool:
    reached = [node]
    for part in reached:
        reached += [below for _, below in subschemas(part)]
        if len(reached) > MAX_NEGATED:
            return False
    return True
