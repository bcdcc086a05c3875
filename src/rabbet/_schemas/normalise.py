"""A JSON Schema of any draft becomes a graph of nodes."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rabbet._errors import SchemaError
from rabbet._schemas.formats import is_known, pattern_validator
from rabbet._schemas.node import Node
from rabbet._schemas.pointers import step
from rabbet._schemas.references import Document, Place, dynamic_anchor

MAX_NODES = 100_000
MAX_CHAIN = 64  # subschemas that apply to one value, each within or referred to by the last
QUOTE = "x-quote"  # rabbet's own: a string must be a passage of the user's text
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

ONE = frozenset({
    "not", "if", "then", "else", "items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames",
    "unevaluatedProperties",
})  # fmt: skip
LISTED = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
NAMED = frozenset({"properties", "patternProperties", "dependentSchemas"})
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties")}
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("minContains", "maxContains", "dependentRequired", "dependentSchemas"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), 2019),
    "prefixItems": 2020,
}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(ONE, ("a schema", lambda value: isinstance(value, dict | bool))),
    **dict.fromkeys((*LISTED, "enum"), ("an array", lambda value: isinstance(value, list))),
    **dict.fromkeys(NAMED, ("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys(_COUNTS, ("a count", lambda value: _is_number(value) and value >= 0 and value % 1 == 0)),
    **dict.fromkeys((*_BOUNDS, *_BOUNDS.values()), ("a number", _is_number)),
    **dict.fromkeys((*_REFERENCES, "pattern"), ("a string", lambda value: isinstance(value, str))),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(("uniqueItems", QUOTE), ("true or false", lambda value: isinstance(value, bool))),
    "required": ("an array of names", _is_names),
    "dependentRequired": (
        "arrays of names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
    "type": ("a type", lambda value: all(name in TYPES for name in (value if isinstance(value, list) else [value]))),
}

_Scope = tuple[tuple[str, str], ...]  # the path that each dynamic anchor's name is bound to


def normalise(schema: Any) -> Node:
    """Raises SchemaError if a part that is in use is malformed, or a reference leads nowhere."""
    return _Reader(schema).read()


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


def reachable(start: Node, below: Callable[[Node], Iterable[Node]]) -> list[Node]:
    nodes, seen = [start], {start}
    for node in nodes:
        fresh = [part for part in dict.fromkeys(below(node)) if part not in seen]
        seen.update(fresh)
        nodes += fresh
    return nodes


class _Reader:
    def __init__(self, schema: Any) -> None:
        self._document = Document(schema)
        text = json.dumps(schema)
        self._dynamic = '"$dynamicRef"' in text or '"$recursiveRef"' in text
        self._nodes: dict[tuple[str, _Scope], Node] = {}
        self._unread: list[tuple[Node, Place, _Scope]] = []

    def read(self) -> Node:
        root = self._node(self._document.root, ())
        while self._unread:
            self._fill(*self._unread.pop())
        lengths: dict[Node, int] = {}
        for node in self._nodes.values():
            _chain_length(node, (), lengths)
        _check_fan_out(lengths)
        return root

    def _node(self, place: Place, scope: _Scope) -> Node:
        if self._dynamic:  # a subschema is cloned for each scope that it is reached in
            scope = tuple(sorted((self._document.dynamic_anchors.get(place.resource.uri, {}) | dict(scope)).items()))
        node = self._nodes.get((place.path, scope))
        if node is None:
            if len(self._nodes) >= MAX_NODES:
                raise SchemaError(f"the schema has more than {MAX_NODES} subschemas", place.path)
            node = self._nodes[place.path, scope] = Node(place.path)
            self._unread.append((node, place, scope))
        return node

    def _fill(self, node: Node, place: Place, scope: _Scope) -> None:
        if isinstance(place.schema, bool):
            node.keywords = {} if place.schema else {"enum": []}
            return
        if not isinstance(place.schema, dict):
            raise _malformed(place.path, place.schema, "a schema")
        keywords, targets = node.keywords, []
        for keyword, given, value in _modern(place.schema, place.resource.draft):
            if keyword in _FORMS and not _FORMS[keyword][1](value):
                raise _malformed(f"{place.path}/{given}", value, _FORMS[keyword][0])
            if keyword in _REFERENCES:
                targets.append(self._node(self._target(keyword, place, scope), scope))
            elif keyword == "enum" and "enum" in keywords:  # beside a `const`
                targets.append(Node(node.path, {"enum": value}))
            elif keyword in ("dependentRequired", "dependentSchemas") and keyword in keywords:  # beside `dependencies`
                targets.append(Node(node.path, {keyword: self._value(keyword, f"/{given}", value, place, scope)}))
            else:
                keywords[keyword] = self._value(keyword, f"/{given}", value, place, scope)
        if targets:
            keywords["allOf"] = [*targets, *keywords.get("allOf", ())]

    def _value(self, keyword: str, at: str, value: Any, place: Place, scope: _Scope) -> Any:
        if keyword == "type":
            return list(dict.fromkeys(value)) if isinstance(value, list) else [value]
        if keyword in ONE:
            return self._node(place.child(value, at), scope)
        if keyword in LISTED:
            return [self._node(place.child(child, f"{at}/{index}"), scope) for index, child in enumerate(value)]
        if keyword == "pattern":
            _check_pattern(value, place.path + at)
        if keyword == "patternProperties":
            for pattern in value:
                _check_pattern(pattern, place.path + at + step(pattern))
        if keyword in NAMED:
            return {name: self._node(place.child(child, at + step(name)), scope) for name, child in value.items()}
        if keyword == "required":
            return list(dict.fromkeys(value))
        if keyword == "dependentRequired":
            return {key: list(dict.fromkeys(needs)) for key, needs in value.items()}
        return int(value) if keyword in _COUNTS else value

    def _target(self, keyword: str, place: Place, scope: _Scope) -> Place:
        reference = place.schema[keyword]
        target = self._document.resolve(reference, place.resource)
        if target is None:
            path = f"{place.path}/{keyword}"
            cause = "leads nowhere" if reference.startswith("#") else "is outside the schema, and is never fetched"
            raise SchemaError(f"the reference {reference!r:.200} at {path} {cause}", path)
        name = reference.partition("#")[2]
        if keyword != "$ref" and dynamic_anchor(target) == name and name in dict(scope):
            return self._document.places[dict(scope)[name]]
        return target


def _modern(schema: dict[str, Any], draft: int) -> Iterator[tuple[str, str, Any]]:
    """Each keyword that asserts something: 2020-12's name, the name given, and the value.

    An old spelling can only mean one thing, so it is understood whichever draft is declared.
    """
    if draft <= 7 and "$ref" in schema:
        yield "$ref", "$ref", schema["$ref"]
        return
    for keyword, value in schema.items():
        if _SINCE.get(keyword, 0) > draft:
            continue
        if keyword in _RESPELLED:
            yield from ((name, keyword, new) for name, new in _respelled(keyword, value, schema))
        elif keyword in _FORMS:
            yield keyword, keyword, value
    if isinstance(properties := schema.get("properties"), dict):
        # Draft 3 marks a required property in its own subschema, a habit that outlived it.
        marked = [name for name, part in properties.items() if isinstance(part, dict) and part.get("required") is True]
        if marked:
            yield (
                "required",
                "required",
                [*listed, *marked] if isinstance(listed := schema.get("required"), list) else marked,
            )


_RESPELLED = {"const", "format", "type", "items", "additionalItems", "dependencies", "required", QUOTE, *LISTED}
_RESPELLED |= {*_BOUNDS, *_BOUNDS.values()}


def _respelled(keyword: str, value: Any, schema: dict[str, Any]) -> list[tuple[str, Any]]:
    match keyword, value:
        case "const", _:
            return [("enum", [value])]
        case "format", _:
            return [(keyword, value)] if is_known(value) else []
        case ("items" | "prefixItems" | "allOf", []) | ("x-quote", False):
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
        case "minimum" | "maximum", _ if schema.get(_BOUNDS[keyword]) is True:
            return [(_BOUNDS[keyword], value)]
    return [(keyword, value)]


def _check_pattern(pattern: str, path: str) -> None:
    try:
        pattern_validator(pattern)
    except ValueError as error:
        raise _malformed(path, pattern, "a regex") from error


def _chain_length(node: Node, above: tuple[Node, ...], lengths: dict[Node, int]) -> int:
    if node in above:
        raise SchemaError(f"the schema at {node.path or '/'} refers to itself without end", node.path)
    if node not in lengths and len(above) < MAX_CHAIN:
        below = [_chain_length(part, (*above, node), lengths) for part in in_place(node)]
        lengths[node] = 1 + max(below) if below else 1
    if len(above) + lengths.get(node, 1) > MAX_CHAIN:
        raise SchemaError(f"more than {MAX_CHAIN} references and subschemas form a chain at {node.path}", node.path)
    return lengths[node]


def _check_fan_out(nodes: Iterable[Node]) -> None:
    """The validator follows a reference each time that it is met, and nothing interrupts it. Parts come first."""
    applied: dict[Node, int] = {}
    for node in nodes:
        applied[node] = 1 + sum(applied[part] for part in in_place(node))
        if applied[node] > MAX_NODES:
            cause = f"references apply more than {MAX_NODES:,} subschemas to one value"
            raise SchemaError(f"{cause} at {node.path or '/'}", node.path)


def _malformed(path: str, value: Any, expected: str) -> SchemaError:
    return SchemaError(f"the schema is malformed at {path or '/'}: {json.dumps(value):.100} is not {expected}", path)
