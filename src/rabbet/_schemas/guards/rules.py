"""Selects the keywords that guards must validate, and leaves out those that the grammar enforces."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

from rabbet._json.values import comparable, kind_of
from rabbet._schemas.formats import is_format, matches
from rabbet._schemas.graph.node import LISTED, NAMED, ONE, QUOTE, Node, Site, descendants, subschemas

IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
UNEVALUATED = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}
_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_ITEMS = ("prefixItems", "items")
_CONTAINS = ("contains", "minContains", "maxContains")
# The subschemas of these apply whenever their parent does, so the grammar has enforced what it can of them.
_UNCONDITIONAL = {"allOf", *_MEMBERS, *_ITEMS}
# Keywords that only have a meaning together.
_GROUPS = {word: group for group in (_MEMBERS, _ITEMS, _CONTAINS, ("if", "then", "else")) for word in group}


class NotAPassage(str):
    """A string that is no passage of the user's text."""


# For each keyword: the kind of value that it applies to, and its test of (value, argument), both `comparable`.
SCALAR_TESTS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "minimum": ("number", operator.ge),
    "maximum": ("number", operator.le),
    "exclusiveMinimum": ("number", operator.gt),
    "exclusiveMaximum": ("number", operator.lt),
    "multipleOf": ("number", lambda number, step: number % step == 0),
    "minLength": ("string", lambda text, least: len(text) >= least),
    "maxLength": ("string", lambda text, most: len(text) <= most),
    "pattern": ("string", lambda text, pattern: matches(pattern, text)),
    "format": ("string", lambda text, name: is_format(name, text)),
    QUOTE: ("string", lambda text, _: not isinstance(text, NotAPassage)),
}

# The kind of value that a keyword applies to. It holds for every other kind.
APPLIES_TO = {
    **{word: kind for word, (kind, _) in SCALAR_TESTS.items()},
    **{word: kind for kind, word in UNEVALUATED.items()},
    **dict.fromkeys((*_MEMBERS, "propertyNames", "required", "minProperties", "maxProperties"), "object"),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), "object"),
    **dict.fromkeys((*_ITEMS, *_CONTAINS, "uniqueItems", "minItems", "maxItems"), "array"),
}
KNOWN = {*APPLIES_TO, *IN_PLACE, "type", "enum"}


class Rule:
    """A node's keywords, with a `Rule` wherever a subschema stands: all if `whole`, or else those that need a guard."""

    def __init__(self, selector: "RuleSelector", node: Node, whole: bool) -> None:
        self._selector, self._whole = selector, whole
        self.node = node

    @cached_property
    def keywords(self) -> dict[str, Any]:
        return self._selector.select(self.node, self._whole)

    @cached_property
    def choices(self) -> tuple[frozenset[str], frozenset[Hashable]]:
        """The kinds and the values in `enum`."""
        values = self.keywords["enum"]
        return frozenset(map(kind_of, values)), frozenset(map(comparable, values))

    @cached_property
    def in_place(self) -> tuple["Rule", ...]:
        """This rule and all that apply to the same value, each after those that it depends on."""
        branches: list[Rule] = []
        for held in (self.keywords[word] for word in IN_PLACE if word in self.keywords):
            branches += held.values() if isinstance(held, dict) else held if isinstance(held, list) else [held]
        return (*dict.fromkeys(rule for branch in branches for rule in branch.in_place), self)


def for_member(keywords: Mapping[str, Any], step: str | int) -> list[Any]:
    """A node's subschemas, or a rule's rules, for a key or an index: all but `contains` and the unevaluated."""
    if isinstance(step, int):
        found, rest = keywords.get("prefixItems", [])[step : step + 1], "items"
    else:
        found = [part for pattern, part in keywords.get("patternProperties", {}).items() if matches(pattern, step)]
        found += [keywords["properties"][step]] if step in keywords.get("properties", ()) else []
        rest = "additionalProperties"
    return found or ([keywords[rest]] if rest in keywords else [])


class RuleSelector:
    """`inexact` are the keywords for which the grammar allows too much."""

    def __init__(self, root: Node, inexact: frozenset[Site]) -> None:
        self._inexact = inexact
        self._rules: dict[tuple[Node, bool], Rule] = {}
        self._above: set[Site] = set()  # keywords with an inexact one somewhere beneath them
        parents: dict[Node, list[Site]] = defaultdict(list)
        for node in descendants(root):
            for word, child in subschemas(node):
                parents[child].append((node, word))
        waiting = [node for node, _ in inexact]
        while waiting:
            fresh = parents.pop(waiting.pop(), [])
            self._above.update(fresh)
            waiting += [node for node, _ in fresh]

    def rule(self, node: Node, whole: bool) -> Rule:
        return self._rules.get((node, whole)) or self._rules.setdefault((node, whole), Rule(self, node, whole))

    def select(self, node: Node, whole: bool) -> dict[str, Any]:
        chosen = {word: True for word in node.keywords if word in KNOWN}
        if not whole:
            needed = {word: need for word in chosen if (need := self._need(node, word)) is not None}
            # What is unevaluated depends on all of the rest.
            chosen = needed if needed.keys().isdisjoint(UNEVALUATED.values()) else chosen
        return {word: self._convert(word, node.keywords[word], deep) for word, deep in chosen.items()}

    def _need(self, node: Node, word: str) -> bool | None:
        """Whether a keyword's subschemas are evaluated whole. None if the keyword needs no guard."""
        group = _GROUPS.get(word, (word,))
        if any((node, other) in self._inexact for other in group):
            return True
        # The grammar does not say which branch it took, so a conditional one is validated whole.
        return word not in _UNCONDITIONAL if any((node, other) in self._above for other in group) else None

    def _convert(self, word: str, argument: Any, whole: bool) -> Any:
        if word in NAMED:
            return {name: self.rule(node, whole) for name, node in argument.items()}
        if word in LISTED:
            return [self.rule(node, whole) for node in argument]
        return self.rule(argument, whole) if word in ONE else argument
