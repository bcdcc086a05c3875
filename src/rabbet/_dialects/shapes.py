"""A tool's schema, taken apart into the plain shapes that any notation can spell."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_args
from urllib.parse import quote, unquote

from rabbet._dialects.description import Kind
from rabbet._errors import SchemaError
from rabbet._schemas.pointers import pointer, steps_of
from rabbet._schemas.schema import Schema

Path = tuple[str | int, ...]
WRAPPED = "/$defs/tool"  # where `Shapes.whole` puts the tool's schema

_OWN_KEYWORDS: dict[str, set[str]] = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
_INTRICATE = {
    *_COMBINERS, "$dynamicRef", "not", "if", "prefixItems", "contains", "uniqueItems", "unevaluatedItems",
    "patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties", "dependencies",
    "dependentRequired", "dependentSchemas",
}  # fmt: skip
_ASSERTIONS = _INTRICATE.union(*_OWN_KEYWORDS.values(), {"type", "enum", "const"})


@dataclass(frozen=True)
class Shape:
    """One way to be valid: a kind with its own keywords, or a single value under `const`."""

    kind: Kind
    keywords: Mapping[str, Any]
    path: Path


class Shapes:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root

    def of(self, node: Any, path: Path) -> tuple[list[Shape], list[Path]]:
        """The node's shapes, and the paths of the keywords that they leave out."""
        left_out: list[Path] = []
        return list(self._walk(node, path, left_out, set())), left_out

    def whole(self, path: Path) -> Schema | None:
        """The subschema with its references, if it compiles."""
        root = {key: value for key, value in self._root.items() if key != "$schema"} | {"$id": "urn:tool"}
        return compiled(json.dumps({"$defs": {"tool": root}, "$ref": f"urn:tool#{quote(pointer(path))}"}))

    def _walk(self, node: Any, path: Path, left_out: list[Path], seen: set[Path]) -> Iterator[Shape]:
        if node is False or path in seen:
            return
        seen.add(path)
        if not isinstance(node, Mapping):
            left_out += [] if node is True else [path]
            node = {}
        asserted = {key for key in node if key in _ASSERTIONS and (key != "uniqueItems" or node[key])}
        branches = self._branches(node, path, *asserted) if len(asserted) == 1 else None
        if branches is None:
            left_out += [(*path, key) for key in sorted(asserted & _INTRICATE)]
            yield from _plain_shapes(node, path, left_out)
            return
        shapes = [list(self._walk(*branch, left_out, seen)) for branch in branches]
        if "oneOf" in asserted and _may_overlap(shapes):
            left_out.append((*path, "oneOf"))
        yield from (shape for branch in shapes for shape in branch)

    def _branches(self, node: Mapping[str, Any], path: Path, keyword: str) -> list[tuple[Any, Path]] | None:
        match keyword, node[keyword]:
            case "$ref", str(reference) if reference == "#" or reference.startswith("#/"):
                return self._follow(reference)
            case ("anyOf" | "oneOf", [_, *_] as branches) | ("allOf", [_] as branches):
                return [(branch, (*path, keyword, index)) for index, branch in enumerate(branches)]
        return None

    def _follow(self, reference: str) -> list[tuple[Any, Path]] | None:
        target: Any = self._root
        steps = steps_of(unquote(reference))
        try:
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, ValueError, TypeError):
            return None
        return [(target, tuple(steps))]


@lru_cache(maxsize=1024)
def compiled(schema: str) -> Schema | None:
    try:
        found = Schema(json.loads(schema))
    except SchemaError:
        return None
    return found if found._rule else None


def kind_of(value: object) -> Kind:
    kinds: dict[type, Kind] = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return kinds.get(type(value), "number")


def _plain_shapes(node: Mapping[str, Any], path: Path, left_out: list[Path]) -> Iterator[Shape]:
    values = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(values, list):
        rest = {key: node[key] for key in node if key in _ASSERTIONS - _INTRICATE - {"enum", "const"}}
        others = compiled(json.dumps(rest))
        left_out += [] if others else [path]
        fitting = (value for value in values if not others or others._validator.is_valid(value))
        yield from (Shape(kind_of(value), {"const": value}, path) for value in fitting)
        return
    declared = node.get("type", get_args(Kind))
    names = list(declared) if isinstance(declared, list | tuple) else [declared]
    if not all(name in (*get_args(Kind), "integer") for name in names):
        left_out.append((*path, "type"))
        names = list(get_args(Kind))
    for name in names:
        kind: Kind = "number" if name == "integer" else name
        yield Shape(kind, {"type": name} | {key: node[key] for key in node if key in _OWN_KEYWORDS.get(kind, ())}, path)


def _may_overlap(branches: list[list[Shape]]) -> bool:
    every = [shape for branch in branches for shape in branch]
    if all("const" in shape.keywords for shape in every):
        return len({json.dumps(shape.keywords) for shape in every}) < len(every)
    kinds = [kind for branch in branches for kind in {shape.kind for shape in branch}]
    return len(set(kinds)) < len(kinds)
