"""Estimates how long each subschema's shortest value is, which tells cheap branches from dear and endless ones."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rabbet._schemas.graph.node import Node

ENDLESS = 1 << 30
_SCALAR_SIZES = {"integer": 1, "number": 1, "boolean": 4, "null": 4}


def spell(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def estimate_sizes(root: Node) -> dict[Node, int]:
    sizes, nodes = {root: ENDLESS}, [root]
    for node in nodes:
        for child in _children(node):
            if child not in sizes:
                sizes[child] = ENDLESS
                nodes.append(child)
    # Sizes only fall, so a branch that needs itself ends up dearer than the way out of it.
    falling = True
    while falling:
        falling = False
        for node in reversed(nodes):
            if (size := _size(node.keywords, sizes)) < sizes[node]:
                sizes[node], falling = size, True
    return sizes


def _children(node: Node) -> Iterator[Node]:
    for held in node.keywords.values():
        members = held.values() if isinstance(held, dict) else held if isinstance(held, list) else [held]
        yield from (member for member in members if isinstance(member, Node))


def _size(keywords: Mapping[str, Any], sizes: Mapping[Node, int]) -> int:
    if "enum" in keywords:
        return min((len(str(value)) + 2 for value in keywords["enum"]), default=ENDLESS)
    # What requires keys is meant for objects, even if it only says so elsewhere.
    kinds = keywords.get("type", ["object" if "required" in keywords else "integer"])
    size = min((_size_as(kind, keywords, sizes) for kind in kinds), default=ENDLESS)
    size += sum(sizes[part] for part in keywords.get("allOf", ()))
    return size + sum(min(map(sizes.__getitem__, keywords[key])) for key in ("anyOf", "oneOf") if keywords.get(key))


def _size_as(kind: str, keywords: Mapping[str, Any], sizes: Mapping[Node, int]) -> int:
    if kind == "string":
        return 2 + max(int(keywords.get("minLength", 0)), 8 * ("pattern" in keywords or "format" in keywords))
    if kind == "array":
        count, first = int(keywords.get("minItems", 0)), keywords.get("prefixItems", [])
        rest = max(0, count - len(first)) * (2 + (sizes[keywords["items"]] if "items" in keywords else 1))
        return 2 + sum(2 + sizes[item] for item in first[:count]) + rest
    if kind == "object":
        named, required = keywords.get("properties", {}), keywords.get("required", ())
        missing = max(0, int(keywords.get("minProperties", 0)) - len(required))
        others = missing and missing * (8 + _cheapest_member(keywords, sizes))
        return 2 + others + sum(len(key) + 6 + (sizes[named[key]] if key in named else 1) for key in required)
    return _SCALAR_SIZES[kind]


def _cheapest_member(keywords: Mapping[str, Any], sizes: Mapping[Node, int]) -> int:
    if "additionalProperties" not in keywords:
        return 1
    named = [*keywords.get("properties", {}).values(), *keywords.get("patternProperties", {}).values()]
    return min(sizes[member] for member in [*named, keywords["additionalProperties"]])
