"""JSON Schema's keywords, and the graph of nodes that a schema of any draft is normalised to."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
JsonSchema = dict[str, Any] | bool

QUOTE = "x-quote"  # rabbet's own: a string must be a passage of the user's text
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

# The keywords that hold one subschema, a list of them, and subschemas by name.
ONE = frozenset({
    "not", "if", "then", "else", "items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames",
    "unevaluatedProperties",
})  # fmt: skip
LISTED = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
NAMED = frozenset({"properties", "patternProperties", "dependentSchemas"})
COUNTS = frozenset(end + what for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties"))
BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_type(value: Any) -> bool:
    return all(name in TYPES for name in value) if isinstance(value, list) else value in TYPES


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


# What each keyword's value must be in draft 2020-12: in words for an error, and as a test.
FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(ONE, ("a schema", lambda value: isinstance(value, dict | bool))),
    **dict.fromkeys((*LISTED, "enum"), ("an array", lambda value: isinstance(value, list))),
    **dict.fromkeys(NAMED, ("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys(COUNTS, ("a count", lambda value: is_number(value) and value >= 0 and value % 1 == 0)),
    **dict.fromkeys((*BOUNDS, *BOUNDS.values()), ("a number", is_number)),
    **dict.fromkeys((*REFERENCES, "pattern"), ("a string", lambda value: isinstance(value, str))),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    **dict.fromkeys(("uniqueItems", QUOTE), ("true or false", lambda value: isinstance(value, bool))),
    "required": ("an array of names", _is_names),
    "dependentRequired": (
        "arrays of names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
    "type": ("a type", is_type),
}
CONSTRAINTS = frozenset({*FORMS, "const", "format", "additionalItems", "dependencies"})
ANNOTATIONS = frozenset({
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "contentEncoding",
    "contentMediaType", "contentSchema", "definitions", "id", "$schema", "$id", "$defs", "$comment", "$anchor",
    "$dynamicAnchor", "$recursiveAnchor", "$vocabulary",
})  # fmt: skip


def is_vendors(key: str) -> bool:
    """Marked as an extension, or commented out."""
    return key.startswith(("x-", "X-", "_", "/", "#", "@")) or ":" in key.rstrip(": ")


@dataclass(eq=False, repr=False)
class Node:
    """A subschema. One that a reference leads to is shared, so the graph may have cycles.

    `keywords` holds assertions and applicators only, as 2020-12 spells them, with a `Node` wherever a subschema stands.
    `true` has no keywords, and `false` is `{"enum": []}`. `type` is a list. `const` is an `enum` of one. `format` is
    there only if the specification defines it. `$ref` and `$dynamicRef` are gone: their targets lead `allOf`.
    """

    path: str  # a JSON Pointer into the schema as it was given
    keywords: dict[str, Any] = field(default_factory=dict)
    source: Any = None  # the subschema as it was given, for messages


Site = tuple[Node, str]
"""One keyword of one node."""


def in_place(node: Node) -> Iterator[Node]:
    """The subschemas that apply to the same value as the node."""
    for keyword, value in node.keywords.items():
        if keyword in ("allOf", "anyOf", "oneOf"):
            yield from value
        elif keyword in ("not", "if", "then", "else"):
            yield value
        elif keyword == "dependentSchemas":
            yield from value.values()


def subschemas(node: Node) -> Iterator[tuple[str, Node]]:
    """Each with the keyword that it stands under."""
    for keyword, value in node.keywords.items():
        if keyword in ONE:
            yield keyword, value
        elif keyword in LISTED or keyword in NAMED:
            yield from ((keyword, part) for part in (value.values() if keyword in NAMED else value))


def descendants(root: Node) -> list[Node]:
    """The node and every subschema below it."""
    return reachable([root], lambda node: (part for _, part in subschemas(node)))


def conjuncts(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, and those that hold with them through `allOf`."""
    return reachable(nodes, lambda node: node.keywords.get("allOf", ()))


def reachable(starts: Iterable[T], below: Callable[[T], Iterable[T]]) -> list[T]:
    """Each once, breadth first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for each in found:
        fresh = [part for part in dict.fromkeys(below(each)) if part not in seen]
        seen.update(fresh)
        found += fresh
    return found
