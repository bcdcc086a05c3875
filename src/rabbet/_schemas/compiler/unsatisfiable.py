"""Says where and why no value fits a schema."""

from typing import Any

from rabbet._json.pointers import step
from rabbet._schemas.compiler.cases import NEVER, Case, Term, conjoin
from rabbet._schemas.compiler.lowering import Lowering
from rabbet._schemas.compiler.rules import Array, Object, Rule
from rabbet._schemas.errors import InvalidSchema, brief, display_path, invalid, suggestion
from rabbet._schemas.formats import matches
from rabbet._schemas.graph.node import Node, Site, conjuncts

_MAX_TRIED = 32  # keywords, each of which is left out in turn
_MAX_LEVELS = 64
_CONTEXT = {"allOf", "properties", "patternProperties", "prefixItems"}  # without these, their neighbours ask for more
_UNIONS = ("anyOf", "oneOf")
_ENDLESS = "it must hold another of its own kind, without end; make it optional, or allow null or an empty list"

_Cause = tuple[str, str]  # a path, and what is wrong there


def explain_unsatisfiable(root: Node, lowering: Lowering, possible: set[Rule]) -> InvalidSchema:
    path, cause = _Search(lowering, possible).cause([(root, True)])
    return invalid("unsatisfiable: no value fits", path, cause)


class _Search:
    """Follows what a value must hold, down to the keywords that contradict each other."""

    def __init__(self, lowering: Lowering, possible: set[Rule]) -> None:
        self._lowering, self._possible = lowering, possible
        self._known = set(lowering.rules)
        self._passed: list[Rule] = []
        self._trials = Lowering()

    def cause(self, terms: list[Term]) -> _Cause:
        nodes = _holding(terms)
        if empty := next((node for node in nodes if node.keywords.get("enum") == []), None):
            return empty.path, _emptiness(empty.source)
        rule = self._lowering.rule(conjoin(terms))
        path = rule.path or terms[0][0].path
        if rule in self._passed:
            return terms[0][0].path, _ENDLESS
        if len(self._passed) > _MAX_LEVELS:
            return path, "no value fits one of the parts that it must have"
        self._passed.append(rule)
        options = rule.options if rule in self._known else self._lowering.lower(rule.terms).options
        for case in self._lowering.cases(rule.terms):
            for option in options:
                if isinstance(option, Array | Object) and (found := self._within(case, option, path)):
                    return found
        return self._conflict(terms, nodes, path)

    def _fits(self, rule: Rule) -> bool:
        """Of a rule that only this search has needed, just its own options are looked at."""
        return rule in self._possible if rule in self._known else bool(self._lowering.lower(rule.terms).options)

    def _within(self, case: Case, option: Array | Object, path: str) -> _Cause | None:
        if isinstance(option, Array):
            for index, rule in enumerate(option.needs()):
                if "array" in case.kinds and rule.terms == case.item(index) and not self._fits(rule):
                    return self.cause(case.item_terms(index))
            return None
        for key in case.required:
            if "object" in case.kinds and key in option.required and not self._fits(option.named[key]):
                if not self._lowering.evaluator.fits(key, conjoin(list(case.names))):
                    return path, f'{brief(key)} is required, but "propertyNames" forbids it'
                if option.named[key].terms == case.member(key):
                    return _unlisted(case, key) or self.cause(case.member_terms(key))
        return None

    def _conflict(self, terms: list[Term], nodes: list[Node], path: str) -> _Cause:
        sites = [(node, keyword) for node in nodes for keyword in node.keywords if keyword not in _CONTEXT]
        dropped: set[Site] = set()
        for site in sites[:_MAX_TRIED]:
            if not self._has_options(terms, dropped | {site}):
                dropped.add(site)
        left = [site for site in sites if site not in dropped]
        for node, keyword in left:
            if keyword in _UNIONS and (found := self._branches(terms, (node, keyword))):
                return found
        if not left:
            return path, "it must both fit a subschema and not fit it"
        if len({node.path for node, _ in left}) == 1:
            path = left[0][0].path
        said = [_quoted(site, path) for site in left[:6]]
        if len(said) == 1:
            return path, f"{said[0]} rules out every value"
        return path, f"{', '.join(said[:-1])} and {said[-1]} cannot hold together{_remedy(left)}"

    def _branches(self, terms: list[Term], union: Site) -> _Cause | None:
        """The first branch's cause, if each fails even without the others."""
        node, keyword = union
        rest = _without(terms, {union})
        each = [[*rest, (branch, True)] for branch in node.keywords[keyword][:_MAX_TRIED]]
        if keyword == "oneOf" and any(self._lowering.evaluator.narrowed(case) for t in each for case in self._cases(t)):
            return node.path, 'whatever fits one branch of "oneOf" fits another too; use "anyOf", or tell them apart'
        path, cause = self.cause(each[0])
        return path, cause + f" (nor does any other branch of {display_path(node.path + step(keyword))} fit)" * (
            len(each) > 1
        )

    def _cases(self, terms: list[Term]) -> list[Case]:
        return self._trials.cases(conjoin(terms)) if self._has_options(terms, set()) else []

    def _has_options(self, terms: list[Term], dropped: set[Site]) -> bool:
        return bool(self._trials.lower(conjoin(_without(terms, dropped))).options)


def _holding(terms: list[Term]) -> list[Node]:
    return conjuncts(node for node, holds in terms if holds)


def _without(terms: list[Term], dropped: set[Site]) -> list[Term]:
    copies = {node: Node(node.path, source=node.source) for node in _holding(terms)}
    for node, copy in copies.items():
        copy.keywords = {keyword: value for keyword, value in node.keywords.items() if (node, keyword) not in dropped}
        if "allOf" in copy.keywords:
            copy.keywords["allOf"] = [copies[part] for part in node.keywords["allOf"]]
    return [(copies[node] if holds else node, holds) for node, holds in terms]


def _unlisted(case: Case, key: str) -> _Cause | None:
    """A required key that a closed object does not list."""
    for part in case.members:
        named = key in part.named or any(matches(pattern, key) for pattern in part.patterned)
        if not named and conjoin([part.others]) == (NEVER,):
            closed, _, keyword = part.others[0].path.rpartition("/")
            asking = next((node.path for node, _ in case.applied if key in node.keywords.get("required", ())), closed)
            where = f" at {display_path(closed)}" * (asking != closed)
            remedy = suggestion(key, part.named) or f'; add it to "properties"{where}'
            return asking, f'{brief(key)} is required, but "{keyword}": false{where} forbids it{remedy}'
    return None


def _emptiness(source: Any) -> str:
    if not isinstance(source, dict):
        return "a value is needed here, and the schema false allows none"
    keyword = next((word for word in ("enum", *_UNIONS, "type") if source.get(word) == []), "enum")
    return f'"{keyword}" is empty; list at least one choice'


def _quoted(site: Site, path: str) -> str:
    node, keyword = site
    source = node.source if isinstance(node.source, dict) else {}
    value = node.keywords[keyword]
    if keyword == "enum" and "const" in source and value == [source["const"]]:
        keyword = "const"
    plain = not isinstance(value, Node | dict) and keyword not in _UNIONS
    if keyword in source and not (plain and isinstance(source[keyword], bool) and keyword.startswith("exclusive")):
        value, plain = source[keyword], True
    return (
        f'"{keyword}"' + (f": {brief(value)}" if plain else "") + f" at {display_path(node.path)}" * (node.path != path)
    )


def _remedy(sites: list[Site]) -> str:
    given = {keyword: node.keywords[keyword] for node, keyword in sites}
    if given.keys() != {"type", "enum"}:
        return ""
    if given["type"] == ["array"]:
        return '; to limit its items, put "enum" under "items"'
    return "; put the values in quotes" if given["type"] == ["string"] else ""
