"""Normalises a JSON Schema of any draft to a graph of nodes, in draft 2020-12's keywords and without references."""

import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from rabbet._core.errors import SchemaError
from rabbet._json.pointers import step
from rabbet._schemas import errors
from rabbet._schemas.errors import InvalidSchema, brief, display_path
from rabbet._schemas.formats import is_known, pattern_validator
from rabbet._schemas.graph.node import (
    BOUNDS,
    CONSTRAINTS,
    COUNTS,
    FORMS,
    LISTED,
    NAMED,
    ONE,
    REFERENCES,
    TYPES,
    Node,
    in_place,
    reachable,
    subschemas,
)
from rabbet._schemas.graph.references import Document, Place, declares_draft, dynamic_anchor
from rabbet._schemas.lint import (
    NULLABLE,
    Intent,
    check_names,
    format_as_type,
    intents,
    renamed,
    shorthand,
    stray_properties,
)

MAX_NODES = 100_000
MAX_CHAIN = 64  # subschemas that apply to one value, each within or referred to by the last

_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("minContains", "maxContains", "dependentRequired", "dependentSchemas"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), 2019),
    "prefixItems": 2020,
}
_ABOUT_ALL_TYPES = {"enum", "allOf", "anyOf", "oneOf", "not", "if"}

_Scope = tuple[tuple[str, str], ...]  # the path that each dynamic anchor's name is bound to


class Normalised(NamedTuple):
    root: Node
    deviations: dict[str, str]  # by JSON Pointer, each key that is not read as the standard reads it, and how it is


def read(schema: Any, *, literal: bool = False) -> Normalised:
    """Reads the schema as it was meant or, if `literal`, ignores what its draft ignores.

    Raises SchemaError if a part that is in use is malformed or misspelt, or a reference leads nowhere.
    """
    return _Normaliser(schema, literal).read()


def normalise(schema: Any) -> Node:
    return read(schema).root


class _Normaliser:
    def __init__(self, schema: Any, literal: bool) -> None:
        self._document, self._literal = Document(schema), literal
        # One that names its draft is valid by it whatever it misspells, and is often not its user's to edit.
        self._refuses_typos = not literal and not declares_draft(schema)
        self._text = json.dumps(schema)
        self._dynamic = '"$dynamicRef"' in self._text or '"$recursiveRef"' in self._text
        self._nodes: dict[tuple[str, _Scope], Node] = {}
        self._unread: list[tuple[Node, Place, _Scope]] = []
        self._intents: dict[int, dict[str, Intent]] = {}
        self._deviations: dict[str, str] = {}

    def read(self) -> Normalised:
        root = self._node(self._document.root, ())
        while self._unread:
            self._fill(*self._unread.pop())
        sizes: dict[Node, tuple[int, int]] = {}
        for node in self._nodes.values():
            _check_size(node, (), sizes)
        if self._refuses_typos:
            listed = {name for node in self._nodes.values() for name in node.keywords.get("properties", ())}
            check_names(reachable([root], _outside_choices), listed)
        return Normalised(root, self._deviations)

    def _node(self, place: Place, scope: _Scope) -> Node:
        if self._dynamic:  # a subschema is cloned for each scope that it is reached in
            scope = tuple(sorted((self._document.dynamic_anchors.get(place.resource.uri, {}) | dict(scope)).items()))
        node = self._nodes.get((place.path, scope))
        if node is None:
            if len(self._nodes) >= MAX_NODES:
                raise SchemaError(f"the schema has more than {MAX_NODES} subschemas", place.path)
            node = self._nodes[place.path, scope] = Node(place.path, source=place.schema)
            self._unread.append((node, place, scope))
        return node

    def _fill(self, node: Node, place: Place, scope: _Scope) -> None:
        if isinstance(place.schema, bool):
            node.keywords = {} if place.schema else {"enum": []}
            return
        if not isinstance(place.schema, dict):
            raise errors.malformed(place.path, place.schema)
        meant, keys = self._meant(place)
        keywords, targets = node.keywords, []
        for older, keyword, value in ((key, *each) for key in meant for each in _modern(key, meant)):
            at = step(keys.get(older, older))
            if keyword in FORMS and not FORMS[keyword][1](value):
                raise errors.malformed(place.path + at, value, keyword)
            if keyword in REFERENCES:
                targets.append(self._node(self._target(keyword, value, place, place.path + at, scope), scope))
            elif keyword in keywords:  # `enum` beside `const`, or `dependencies` beside what took its place
                targets.append(Node(node.path, {keyword: self._value(keyword, at, value, place, scope)}))
            else:
                keywords[keyword] = self._value(keyword, at, value, place, scope)
        if strays := {} if self._literal else self._strays(meant, keys.values(), place):
            keywords.setdefault("properties", {}).update(self._value("properties", "", strays, place, scope))
            keywords.setdefault("type", ["object"])
        if marked := self._marked(meant.get("properties", {}) | strays):
            keywords["required"] = list(dict.fromkeys([*keywords.get("required", ()), *marked]))
        if targets:
            keywords["allOf"] = [*targets, *keywords.get("allOf", ())]
        if meant.get(NULLABLE) is True:
            _allow_null(node)

    def _meant(self, place: Place) -> tuple[dict[str, Any], dict[str, str]]:
        """The subschema's constraints under their standard names, and the key that each was given under."""
        schema, draft = place.schema, place.resource.draft
        meant, keys, beside_reference = {}, {}, draft <= 7 and "$ref" in schema
        for key, (keyword, value, misspelt) in self._intents_of(schema).items():
            if misspelt and self._refuses_typos:
                raise errors.misspelt(place.path, key, schema[key], value if key == keyword else keyword)
            ignored = _SINCE.get(key, 0) > draft or (beside_reference and key != "$ref")
            if (ignored and self._literal) or (key != keyword and schema.get(keyword) is not None):
                continue
            meant[keyword], keys[keyword] = value, key
            if keyword == NULLABLE:
                self._deviations[place.path + step(key)] = "null is allowed" if value is True else "null is not added"
            elif key != keyword or (value is not schema[key] and value != schema[key]):
                self._deviations[place.path + step(key)] = f"read as {brief({keyword: value})[1:].removesuffix('}')}"
            elif ignored:
                self._deviations[place.path + step(key)] = "enforced, though the schema's draft ignores it"
        unset = (key for key in schema if schema[key] is None and key not in self._intents_of(schema))
        self._deviations |= {place.path + step(key): "read as not set" for key in unset if key in CONSTRAINTS}
        if implied := format_as_type(schema):
            meant.setdefault("format", implied)
        return meant, keys

    def _intents_of(self, schema: dict[str, Any]) -> dict[str, Intent]:
        if id(schema) not in self._intents:  # each is kept alive by the document or by its node
            self._intents[id(schema)] = intents(schema, literal=self._literal)
        return self._intents[id(schema)]

    def _strays(self, meant: dict[str, Any], taken: Collection[str], place: Place) -> dict[str, Any]:
        """One that a reference leads to is a definition."""
        paths = {key: place.path + step(key) for key in stray_properties(place.schema, meant) if key not in taken}
        strays = {key: place.schema[key] for key, path in paths.items() if f"#{path}" not in self._referred}
        self._deviations |= {paths[key]: "read as a property" for key in strays}
        return strays

    @cached_property
    def _referred(self) -> set[str]:
        return set(re.findall(r'"\$ref": "([^"]*)"', self._text))

    def _marked(self, properties: dict[str, Any]) -> list[str]:
        """Draft 3 marks a required property in its own subschema, a habit that outlived it."""
        return [
            name
            for name, part in properties.items()
            if isinstance(part, dict)
            and any(each.value is True and each.keyword == "required" for each in self._intents_of(part).values())
        ]

    def _value(self, keyword: str, at: str, value: Any, place: Place, scope: _Scope) -> Any:
        if keyword == "type":
            return list(dict.fromkeys(value)) if isinstance(value, list) else [value]
        if keyword in ONE:
            return self._node(place.child(value, at), scope)
        if keyword in LISTED:
            return [self._node(self._child(place, part, f"{at}/{n}"), scope) for n, part in enumerate(value)]
        if keyword == "pattern":
            _check_pattern(value, place.path + at)
        if keyword == "patternProperties":
            for pattern in value:
                _check_pattern(pattern, place.path + at + step(pattern))
        if keyword in NAMED:
            return {name: self._node(self._child(place, part, at + step(name)), scope) for name, part in value.items()}
        if keyword == "required":
            return list(dict.fromkeys(value))
        if keyword == "dependentRequired":
            return {key: list(dict.fromkeys(needs)) for key, needs in value.items()}
        return int(value) if keyword in COUNTS else value

    def _child(self, place: Place, part: Any, at: str) -> Place:
        """A `"type": "object"` among properties is no shorthand: it has slipped in from the level above."""
        if isinstance(part, str) and not at.endswith("/type"):
            part = shorthand(part)
            self._deviations[place.path + at] = f"read as {brief(part)}"
        return place.child(part, at)

    def _target(self, keyword: str, reference: str, place: Place, path: str, scope: _Scope) -> Place:
        target = self._document.resolve(reference, place.resource)
        if target is None and (target := self._document.resolve(renamed(reference), place.resource)):
            self._deviations[path] = f"read as {brief(renamed(reference))}"
        if target is None:
            raise errors.dangling(path, reference, self._document.root.schema)
        name = reference.partition("#")[2]
        if keyword != "$ref" and dynamic_anchor(target) == name and name in dict(scope):
            return self._document.places[dict(scope)[name]]
        return target


def _outside_choices(node: Node) -> Iterator[Node]:
    """A branch or a condition often requires names that it does not list."""
    return (part for keyword, part in subschemas(node) if keyword in ("properties", "items", "allOf"))


def _allow_null(node: Node) -> None:
    if not _ABOUT_ALL_TYPES.isdisjoint(node.keywords):
        node.keywords = {"anyOf": [Node(node.path, node.keywords, node.source), Node(node.path, {"type": ["null"]})]}
    elif "null" not in node.keywords.get("type", TYPES):
        node.keywords["type"].append("null")


def _modern(keyword: str, schema: dict[str, Any]) -> list[tuple[str, Any]]:
    """What the keyword asserts, in 2020-12's words. An old spelling has one meaning, whichever draft is declared."""
    match keyword, (value := schema[keyword]):
        case "const", _:
            return [("enum", [value])]
        case "format", _:
            return [(keyword, value)] if is_known(value) else []
        case ("items" | "prefixItems" | "allOf", []) | ("x-quote", False) | ("nullable", _):
            return []
        case "anyOf" | "oneOf" | "type", []:
            return [("enum", [])]
        case "items", list():
            return [("prefixItems", value)]
        case "additionalItems", _:
            return [("items", value)] if isinstance(schema.get("items"), list) else []
        case "dependencies", dict():
            names = {key: [need] if isinstance(need, str) else need for key, need in value.items()}
            required = {key: need for key, need in names.items() if isinstance(need, list)}
            schemas = {key: need for key, need in value.items() if key not in required}
            return [pair for pair in (("dependentRequired", required), ("dependentSchemas", schemas)) if pair[1]]
        case "dependencies", _:
            return []  # a list of packages, most likely
        case "exclusiveMinimum" | "exclusiveMaximum" | "required", bool():
            return []
        case "minimum" | "maximum", _ if schema.get(BOUNDS[keyword]) is True:
            return [(BOUNDS[keyword], value)]
    return [(keyword, value)]


def _check_pattern(pattern: str, path: str) -> None:
    try:
        pattern_validator(pattern)
    except ValueError as error:
        raise errors.unreadable_pattern(path, pattern) from error


def _check_size(node: Node, above: tuple[Node, ...], sizes: dict[Node, tuple[int, int]]) -> tuple[int, int]:
    """The longest chain of subschemas that apply to the node's value, and how many apply in all.

    The validator follows a reference each time that it is met, and nothing interrupts it.
    """
    if node in above:
        cause = f"from {display_path(above[-1].path)}, and for the same value: refer to it under properties or items"
        raise InvalidSchema(f"the schema at {display_path(node.path)} refers to itself without end, {cause}", node.path)
    if node not in sizes and len(above) < MAX_CHAIN:
        below = [_check_size(part, (*above, node), sizes) for part in in_place(node)]
        sizes[node] = 1 + max((chain for chain, _ in below), default=0), 1 + sum(count for _, count in below)
    chain, count = sizes.get(node, (1, 1))
    if len(above) + chain > MAX_CHAIN:
        raise errors.error_at(node.path, f"more than {MAX_CHAIN} references and subschemas form a chain")
    if count > MAX_NODES:
        raise errors.error_at(node.path, f"references apply more than {MAX_NODES:,} subschemas to one value")
    return chain, count
