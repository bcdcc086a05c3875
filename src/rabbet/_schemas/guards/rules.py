"""Selects the keywords that guards must validate, and leaves out those that the grammar enforces."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

from rabbet._json.values import comparable, kind_of
from rabbet._schemas.formats import is_format, matches
from rabbet._schemas.graph.node import QUOTE, Node, Site, descendants, subschemas

IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
UNEVALUATED = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}
_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_ITEMS = ("prefixItems", "items")
_CONTAINS = ("contains", "minContains", "maxContains")
_APPLICATORS = {*IN_PLACE, *_MEMBERS, *_ITEMS, *UNEVALUATED.values(), "contains", "propertyNames"}
# The subschemas of these apply whenever their parent does, so the grammar has enforced what it can of them.
_UNCONDITIONAL = {"allOf", *_MEMBERS, *_ITEMS}
# Keywords that only have a meaning together.
_GROUPS = {word: group for group in (_MEMBERS, _ITEMS, _CONTAINS, ("if", "then", "else")) for word in group}


class NotAPassage(str):
    """A string that is no passage of the user's text."""


def _bound(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """A bound of 0.1 is that decimal exactly, and not the nearest float."""
    return lambda number, bound: compare(number, comparable(bound))


# For each keyword: the kind of value that it applies to, and its test of (value, argument).
SCALAR_TESTS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "minimum": ("number", _bound(operator.ge)),
    "maximum": ("number", _bound(operator.le)),
    "exclusiveMinimum": ("number", _bound(operator.gt)),
    "exclusiveMaximum": ("number", _bound(operator.lt)),
    "multipleOf": ("number", _bound(lambda number, step: number % step == 0)),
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
        ordered, seen, stack = [], {self}, [(self, _branches(self))]
        while stack:
            branch = next(stack[-1][1], None)
            if branch is None:
                ordered.append(stack.pop()[0])
            elif branch not in seen:
                seen.add(branch)
                stack.append((branch, _branches(branch)))
        return tuple(ordered)

    def for_member(self, step: str | int) -> list["Rule"]:
        """The rules for the value at a key or an index, apart from `contains` and the unevaluated."""
        words = self.keywords
        if isinstance(step, int):
            prefix = words.get("prefixItems", ())
            return [prefix[step]] if step < len(prefix) else [words["items"]] if "items" in words else []
        found = [rule for pattern, rule in words.get("patternProperties", {}).items() if matches(pattern, step)]
        if step in words.get("properties", ()):
            found.append(words["properties"][step])
        return found or ([words["additionalProperties"]] if "additionalProperties" in words else [])


def _branches(rule: Rule) -> Iterator[Rule]:
    for held in (rule.keywords[word] for word in IN_PLACE if word in rule.keywords):
        yield from held.values() if isinstance(held, dict) else held if isinstance(held, list) else [held]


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
        return {
            word: self._convert(node.keywords[word], deep) if word in _APPLICATORS else node.keywords[word]
            for word, deep in chosen.items()
        }

    def _need(self, node: Node, word: str) -> bool | None:
        """Whether a keyword's subschemas are evaluated whole. None if the keyword needs no guard."""
        group = _GROUPS.get(word, (word,))
        if any((node, other) in self._inexact for other in group):
            return True
        # The grammar does not say which branch it took, so a conditional one is validated whole.
        return word not in _UNCONDITIONAL if any((node, other) in self._above for other in group) else None

    def _convert(self, argument: Any, whole: bool) -> Any:
        if isinstance(argument, Node):
            return self.rule(argument, whole)
        if isinstance(argument, dict):
            return {name: self.rule(node, whole) for name, node in argument.items()}
        return [self.rule(node, whole) for node in argument]
