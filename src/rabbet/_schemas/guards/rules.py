"""Picks the keywords that guards must evaluate, and leaves out those that the grammar has seen to."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

from rabbet._schemas.guards.values import SCALAR_TESTS, comparable, kind_of, matches
from rabbet._schemas.node import Node, Site

IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
UNEVALUATED = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}
_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_ITEMS = ("prefixItems", "items")
_CONTAINS = ("contains", "minContains", "maxContains")
_APPLICATORS = {*IN_PLACE, *_MEMBERS, *_ITEMS, *UNEVALUATED.values(), "contains", "propertyNames"}
# What these lead to binds whenever their node does, so the grammar has enforced the exact part of it.
_BINDING = {"allOf", *_MEMBERS, *_ITEMS}
# Keywords that only have a meaning together.
_GROUPS = {word: group for group in (_MEMBERS, _ITEMS, _CONTAINS, ("if", "then", "else")) for word in group}

# The kind of value that a keyword is about. It holds for every other kind.
ABOUT = {
    **{word: kind for word, (kind, _) in SCALAR_TESTS.items()},
    **{word: kind for kind, word in UNEVALUATED.items()},
    **dict.fromkeys((*_MEMBERS, "propertyNames", "required", "minProperties", "maxProperties"), "object"),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), "object"),
    **dict.fromkeys((*_ITEMS, *_CONTAINS, "uniqueItems", "minItems", "maxItems"), "array"),
}
KNOWN = {*ABOUT, *IN_PLACE, "type", "enum"}


def listed(argument: Any) -> list[Any]:
    """The subschemas in an applicator's argument."""
    if isinstance(argument, dict):
        return list(argument.values())
    return list(argument) if isinstance(argument, list | tuple) else [argument]


def _below(node: Node, words: Any) -> Iterator[Node]:
    for word in words:
        if word in _APPLICATORS and word in node.keywords:
            yield from listed(node.keywords[word])


def walk(root: Node) -> dict[Node, list[Node]]:
    """Every node, with its parents."""
    parents: dict[Node, list[Node]] = defaultdict(list, {root: []})
    waiting = [root]
    while waiting:
        node = waiting.pop()
        for child in _below(node, node.keywords):
            if child not in parents:
                waiting.append(child)
            parents[child].append(node)
    return parents


class Rule:
    """A node's keywords, with a `Rule` wherever a subschema stands: all if `whole`, or else those that need a guard."""

    def __init__(self, book: "Rulebook", node: Node, whole: bool) -> None:
        self._book, self._whole = book, whole
        self.node = node

    @cached_property
    def keywords(self) -> dict[str, Any]:
        return self._book.select(self.node, self._whole)

    @cached_property
    def choices(self) -> tuple[frozenset[str], frozenset[Hashable]]:
        """The kinds and the values in `enum`."""
        values = self.keywords["enum"]
        return frozenset(map(kind_of, values)), frozenset(map(comparable, values))

    @cached_property
    def family(self) -> tuple["Rule", ...]:
        """It and all that apply to the same value, each after those that it depends on."""
        ordered, seen, stack = [], {self}, [(self, self._branches())]
        while stack:
            branch = next(stack[-1][1], None)
            if branch is None:
                ordered.append(stack.pop()[0])
            elif branch not in seen:
                seen.add(branch)
                stack.append((branch, branch._branches()))
        return tuple(ordered)

    def _branches(self) -> Iterator["Rule"]:
        return (branch for word in IN_PLACE if word in self.keywords for branch in listed(self.keywords[word]))

    def for_member(self, step: str | int) -> list["Rule"]:
        """What it asks of the value at a key or an index, apart from `contains` and the unevaluated."""
        words = self.keywords
        if isinstance(step, int):
            prefix = words.get("prefixItems", ())
            return [prefix[step]] if step < len(prefix) else [words["items"]] if "items" in words else []
        found = [rule for pattern, rule in words.get("patternProperties", {}).items() if matches(step, pattern)]
        if step in words.get("properties", ()):
            found.append(words["properties"][step])
        return found or ([words["additionalProperties"]] if "additionalProperties" in words else [])


class Rulebook:
    def __init__(self, root: Node, inexact: frozenset[Site]) -> None:
        self._inexact = inexact
        self._rules: dict[tuple[Node, bool], Rule] = {}
        self._tainted = {node for node, _ in inexact}  # nodes with an inexact keyword in or beneath them
        parents, waiting = walk(root), list(self._tainted)
        while waiting:
            fresh = set(parents[waiting.pop()]) - self._tainted
            self._tainted |= fresh
            waiting += fresh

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
        # The grammar does not say which branch it took, so any that is not binding has to be judged afresh.
        return None if self._tainted.isdisjoint(_below(node, group)) else word not in _BINDING

    def _convert(self, argument: Any, whole: bool) -> Any:
        if isinstance(argument, Node):
            return self.rule(argument, whole)
        if isinstance(argument, dict):
            return {name: self.rule(node, whole) for name, node in argument.items()}
        return [self.rule(node, whole) for node in argument]
