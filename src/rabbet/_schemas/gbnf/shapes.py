"""Subschemas that apply to one value, multiplied out into alternatives that hold no choice any more."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import jsonschema_rs

from rabbet._core.salt import salted_cache
from rabbet._schemas.formats import matches
from rabbet._schemas.node import Node, Site
from rabbet._schemas.vocabulary import TYPES

KEYWORDS = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("prefixItems", "items", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
        "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    ),
}  # fmt: skip
_FLAT = {"type", *KEYWORDS["number"], *KEYWORDS["string"], "minItems", "maxItems", "uniqueItems", "required"}
_MAX_ALTERNATIVES = 200  # llama.cpp follows each of them at every token


@dataclass(frozen=True)
class Shape:
    """Nodes that all hold, in the order in which their keys come."""

    nodes: tuple[Node, ...]

    def sites(self, *keywords: str) -> list[Site]:
        return [(node, keyword) for node in self.nodes for keyword in keywords if keyword in node.keywords]

    def all(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    @cached_property
    def types(self) -> list[str]:
        """With `number`, `integer` is there too."""
        given = [{*names, "integer"} if "number" in names else {*names} for names in self.all("type")]
        banned = {name for node in self.all("not") for name in banned_types(node) or ()}
        return [name for name in TYPES if name not in banned and all(name in names for names in given)]

    @cached_property
    def values(self) -> dict[str, Any] | None:
        """What is left of the enums, if there are any, each under a name that equal values share."""
        if not (enums := [{_identity(value): value for value in enum} for enum in self.all("enum")]):
            return None
        return {name: value for name, value in enums[0].items() if all(name in e for e in enums) and self.fits(value)}

    @cached_property
    def required(self) -> set[str]:
        return {key for keys in self.all("required") for key in keys}

    @cached_property
    def keys(self) -> list[str]:
        named = (node.keywords.get(keyword, ()) for node in self.nodes for keyword in ("properties", "required"))
        return list(dict.fromkeys(key for keys in named for key in keys))

    def fits(self, value: Any) -> bool:
        """As far as the keywords without subschemas can tell."""
        return all(validator.is_valid(value) for validator in self._validators)

    def admits(self, text: str) -> bool:
        return self.fits(text) and (self.values is None or _identity(text) in self.values)

    def under(self, key: str) -> Iterator[Node]:
        """What applies to the value of a key."""
        for keywords in (node.keywords for node in self.nodes):
            found = [keywords["properties"][key]] if key in keywords.get("properties", ()) else []
            found += [node for pattern, node in keywords.get("patternProperties", {}).items() if matches(pattern, key)]
            yield from found or filter(None, [keywords.get("additionalProperties")])

    def at(self, index: int) -> Iterator[Node]:
        """What applies to an item."""
        for keywords in (node.keywords for node in self.nodes):
            yield from keywords.get("prefixItems", [])[index : index + 1] or filter(None, [keywords.get("items")])

    def unchecked(self) -> list[Site]:
        """What `fits` does not look at, of the keywords that bear on the values."""
        kinds = {_type(value) for value in (self.values or {}).values()} & {"array", "object"}
        return self.sites(*(keyword for kind in kinds for keyword in KEYWORDS[kind] if keyword not in _FLAT))

    @cached_property
    def _validators(self) -> list[jsonschema_rs.Validator]:
        flat = [{key: value for key, value in node.keywords.items() if key in _FLAT} for node in self.nodes]
        return [_validator(json.dumps(keywords)) for keywords in [*flat, {"type": self.types}] if keywords]


def merged(nodes: Iterable[Node]) -> Shape:
    found: dict[Node, None] = {}
    pending = list(nodes)[::-1]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node.keywords.get("allOf", [])[::-1]
    return Shape(tuple(node for node in found if node.keywords.keys() - {"allOf"}))


def alternatives(whole: Shape) -> tuple[list[Shape], list[Site]]:
    """Shapes that between them allow at least what `whole` does, and the keywords of logic that they leave out."""
    shapes: list[Shape] = []
    missed: list[Site] = []
    pending: deque[tuple[Shape, frozenset[Site]]] = deque([(whole, frozenset())])
    room = _MAX_ALTERNATIVES
    while pending:
        shape, decided = pending.popleft()
        if not shape.types or shape.values == {}:
            continue
        choices = [site for site in shape.sites("oneOf", "anyOf") if site not in decided]
        if not choices or (decided and room <= 0):
            shapes.append(shape)
            missed += [*choices, *_other_logic(shape)]
            continue
        node, keyword = choices[0]
        branches = _branches(shape, node, keyword)
        room -= len(branches)
        if keyword == "oneOf" and (room < 0 or not all(_apart(*pair) for pair in combinations(branches, 2))):
            missed.append(choices[0])
        pending += [(branch, decided | {choices[0]}) for branch in branches]
    return shapes, missed


def banned_types(negated: Node) -> list[str] | None:
    """The types that a `not` rules out, if that is all that it does."""
    if negated.keywords.get("enum") == []:
        return []
    names = negated.keywords.get("type", TYPES)
    if negated.keywords.keys() - {"type"} or ("integer" in names and "number" not in names):
        return None
    return [*names, "integer"] if "number" in names else list(names)


def _branches(shape: Shape, node: Node, keyword: str) -> list[Shape]:
    """A branch's keys come straight after those of the node that offers it."""
    own = set(merged([node]).nodes)
    at = 1 + max(index for index, part in enumerate(shape.nodes) if part in own)
    rows = (shape.nodes[:at] + merged([branch]).nodes + shape.nodes[at:] for branch in node.keywords[keyword])
    return [Shape(tuple(dict.fromkeys(row))) for row in rows]


def _other_logic(shape: Shape) -> Iterator[Site]:
    yield from (site for site in shape.sites("not") if banned_types(site[0].keywords["not"]) is None)
    yield from (site for site in shape.sites("if") if site[0].keywords.keys() & {"then", "else"})


def _apart(one: Shape, other: Shape, *, look_inside: bool = True) -> bool:
    """Whether it is plain that no value has both shapes."""
    if one.values is not None and other.values is not None:
        return not one.values.keys() & other.values.keys()
    common = _kinds(one) & _kinds(other)
    if common != {"object"} or not look_inside:
        return not common
    return any(
        _apart(merged(one.under(key)), merged(other.under(key)), look_inside=False)
        for key in one.required | other.required
    )


def _kinds(shape: Shape) -> set[str]:
    if shape.values is not None:
        return set(map(_type, shape.values.values()))
    return {"number" if name == "integer" else name for name in shape.types}


def _type(value: Any) -> str:
    return {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}.get(
        type(value), "number"
    )


def _identity(value: Any) -> str:
    """1 and 1.0 are equal, but neither equals true."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(whole, sort_keys=True)


@salted_cache(1024)
def _validator(schema: str) -> jsonschema_rs.Validator:
    keywords = json.loads(schema)
    if "type" in keywords:
        keywords["type"] = sorted(set(keywords["type"]))
    return jsonschema_rs.Draft202012Validator(keywords.get("type") != [] and keywords, validate_formats=True)
