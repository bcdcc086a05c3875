"""Spells out the choices in a schema as a list of cases. Where there would be too many, a keyword is left loose."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from rabbet._schemas.compiler.cases import ANY, CHOICES, NEGATION, Case, Term, Terms, meet, only, without_key
from rabbet._schemas.compiler.keywords import demands, failures
from rabbet._schemas.compiler.values import Judge
from rabbet._schemas.node import Node, Site
from rabbet._schemas.normalise import subschemas

MAX_CASES = 32  # that conditions and negations may split a value into: the parser follows them side by side
MAX_BRANCHES = 256  # likewise for branches within branches
MAX_APPLIED = 256  # subschemas that are merged into one case
MAX_STEPS = 40_000  # spent on choices, in the whole schema
MAX_PAIRS = 4096  # of cases in a `oneOf` that are tried for overlap
MAX_NEGATED = 16  # subschemas in a branch that is ruled out by the grammar

_Split = Callable[[Case], list[Case]]


class Expander:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._steps = 0

    def cases(self, terms: Terms) -> list[Case]:
        """Together they allow at least every value that fits all the terms."""
        return self._all(ANY, terms, placed=True)

    def _all(self, case: Case, terms: Iterable[Term], *, placed: bool = False) -> list[Case]:
        cases = [case]
        for term in terms:
            grown: list[Case] = []
            for each in cases:
                grown += self._apply(each, term, placed=placed)
                if len(cases) > 1 and len(grown) > max(len(cases), MAX_CASES):
                    grown = [_without_choices(each, term, placed=placed) for each in cases]
                    break
            cases = grown
        return cases

    def _apply(self, case: Case, term: Term, *, placed: bool) -> list[Case]:
        node, holds = term
        if len(case.applied) > MAX_APPLIED:
            return [case.loosened(*whole_term(term))]
        if term in case.applied:
            return [case]
        if (node, not holds) in case.applied:
            return []
        return self._hold(case, node, placed=placed) if holds else self._fail(case, node)

    def _hold(self, case: Case, node: Node, *, placed: bool) -> list[Case]:
        case, keywords = meet(case, demands(node, placed=placed)), node.keywords
        if not case.kinds:
            return []
        if case.values is not None or CHOICES.isdisjoint(keywords):
            return [case]  # known values are judged one by one, which is exact
        cases = self._all(case, [(part, True) for part in keywords.get("allOf", ())], placed=placed)
        for keyword, split in (("anyOf", self._any_of), ("oneOf", self._one_of)):
            if keyword in keywords:
                limit = MAX_BRANCHES + len(keywords[keyword])
                cases = self._split(cases, (node, keyword), partial(split, node, placed), limit)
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
                parts += [case] if case.values is not None else self._possible(split(case))
            if not affordable or len(parts) > max(len(cases), limit if len(cases) == 1 else MAX_CASES):
                return [each.loosened(site) for each in cases]
        return parts

    def _possible(self, cases: Iterable[Case]) -> list[Case]:
        possible = []
        for case in cases:
            self._steps += 1 + (len(case.applied) + len(case.required) * len(case.members)) // 8
            if narrow := self._judge.narrowed(case):
                possible.append(narrow)
        return possible

    def _any_of(self, node: Node, placed: bool, case: Case) -> list[Case]:
        return [each for branch in node.keywords["anyOf"] for each in self._all(case, [(branch, True)], placed=placed)]

    def _one_of(self, node: Node, placed: bool, case: Case) -> list[Case]:
        branches = node.keywords["oneOf"]
        options = [self._possible(self._all(case, [(branch, True)], placed=placed)) for branch in branches]
        plain = [each for option in options for each in option]
        if all(each.values is not None for each in plain) or self._judge.tells_apart(options):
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
                    if other != index and any(self._judge.narrowed(meet(each, rival)) for rival in options[other])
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
            present = self._all(meet(case, only("object", required=(key,))), [(needs, True)])
        elif set(needs) <= {key, *case.required}:
            return [case]
        else:
            present = [meet(case, only("object", required=(*needs, key)))]
        return [meet(case, without_key(key)), *present]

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
            yield meet(case, failure)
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
            yield from self._all(meet(case, only("object", required=(key,))), [(part, False)])
        if "oneOf" in keywords:
            yield case.loosened((node, NEGATION))


def whole_term(term: Term) -> list[Site]:
    node, holds = term
    return [(node, keyword) for keyword in node.keywords] if holds else [(node, NEGATION)]


def _without_choices(case: Case, term: Term, *, placed: bool) -> Case:
    node, holds = term
    if not holds:
        return case.loosened((node, NEGATION))
    return meet(case, demands(node, placed=placed)).loosened(*(site for site in whole_term(term) if site[1] in CHOICES))


def _is_small(node: Node) -> bool:
    reached = [node]
    for part in reached:
        reached += [below for _, below in subschemas(part)]
        if len(reached) > MAX_NEGATED:
            return False
    return True
