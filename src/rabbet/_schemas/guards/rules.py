"""Picks the keywords that guards must evaluate, and leaves out those that the grammar has seen to."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

from rabbet._schemas.formats import matches
from rabbet._schemas.graph.node import Node, Site, subschemas
from rabbet._schemas.guards.values import SCALAR_TESTS, comparable, kind_of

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


def _listed(argument: Any) -> list["Rule"]:
    return (
        list(argument.values())
        if isinstance(argument, dict)
        else argument
        if isinstance(argument, list)
        else [argument]
    )


def walk(root: Node) -> dict[Node, list[Site]]:
    """Every node, with the keywords that lead to it."""
    parents: dict[Node, list[Site]] = defaultdict(list, {root: []})
    waiting = [root]
    while waiting:
        node = waiting.pop()
        for word, child in subschemas(node):
            if child not in parents:
                waiting.append(child)
            parents[child].append((node, word))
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
        return (branch for word in IN_PLACE if word in self.keywords for branch in _listed(self.keywords[word]))

    def for_member(self, step: str | int) -> list["Rule"]:
        """What it asks of the value at a key or an index, apart from `contains` and the unevaluated."""
        words = self.keywords
        if isinstance(step, int):
            prefix = words.get("prefixItems", ())
            return [prefix[step]] if step < len(prefix) else [words["items"]] if "items" in words else []
        found = [rule for pattern, rule in words.get("patternProperties", {}).items() if matches(pattern, step)]
        if step in words.get("properties", ()):
            found.append(words["properties"][step])
        return found or ([words["additionalProperties"]] if "additionalProperties" in words else [])


class Rulebook:
    def __init__(self, root: Node, inexact: frozenset[Site]) -> None:
        self._inexact = inexact
        self._rules: dict[tuple[Node, bool], Rule] = {}
        self._above: set[Site] = set()  # keywords with an inexact one somewhere beneath them
        parents, waiting = walk(root), [node for node, _ in inexact]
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
        # The grammar does not say which branch it took, so any that is not binding has to be judged afresh.
        return word not in _BINDING if any((node, other) in self._above for other in group) else None

    def _convert(self, argument: Any, whole: bool) -> Any:
        if isinstance(argument, Node):
            return self.rule(argument, whole)
        if isinstance(argument, dict):
            return {name: self.rule(node, whole) for name, node in argument.items()}
        return [self.rule(node, whole) for node in argument]
