"""The schema that a server is sent for a reply, so that its grammar allows what a local one would."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pydantic

from rabbet._backends.remote.profiles import RABBET, Profile
from rabbet._json.pointers import part_at, steps_of
from rabbet._openai.values import Json
from rabbet._schemas.compiler.cases import Case
from rabbet._schemas.compiler.lowering import listed_keys
from rabbet._schemas.graph.node import Node, descendants, in_place, reachable, subschemas
from rabbet._schemas.python_types.checks import checked_kind
from rabbet._schemas.python_types.enforced import Enforced
from rabbet._schemas.python_types.shown import Sent
from rabbet._schemas.schema import Schema

_MEMBERS = {"properties", "additionalProperties", "prefixItems", "items"}
_UNIONS = ("anyOf", "oneOf")


def response_schema(schema: Schema, profile: Profile) -> object:
    if schema.adapter:
        return _of_type(schema.adapter, Enforced if profile is RABBET else Sent)
    if schema.compiled.json is True:
        return {}
    return schema.compiled.json if profile is RABBET else _closed(schema.standardized)


@lru_cache(maxsize=64)
def _of_type(adapter: pydantic.TypeAdapter[Any], generator: type[Enforced | Sent]) -> Json:
    """Without the checks that only the type can make."""

    def without_check(part: Json) -> Json:
        if isinstance(name := part.get("format"), str) and checked_kind(name):
            del part["format"]
        return part

    described: Json = json.loads(json.dumps(adapter.json_schema(schema_generator=generator)), object_hook=without_check)
    return described


def _closed(schema: Schema) -> object:
    """Objects that list their properties get no others, wherever saying so cannot rule out a key that is named."""
    alone = reachable([schema.compiled.root], _parts_alone)
    combined = [part for node in alone for part in {part for _, part in subschemas(node)} - {*_parts_alone(node)}]
    shared = descendants(Node("", {"allOf": combined}))[1:]
    copy = json.loads(json.dumps(schema.compiled.json))
    for path in {node.path for node in alone if _lists_its_keys(node)} - {node.path for node in shared}:
        part_at(copy, steps_of(path))["additionalProperties"] = False
    return copy


def _parts_alone(node: Node) -> Iterator[Node]:
    """The subschemas that say all there is to say of their value, given that the node does."""
    words, applied = node.keywords, [*in_place(node)]
    if not applied and words.keys().isdisjoint(("patternProperties", "contains", "enum")):
        yield from (part for keyword, part in subschemas(node) if keyword in _MEMBERS)
    elif len(asserted := words.keys() - {"type"}) == 1 and (asserted <= {*_UNIONS} or len(words.get("allOf", ())) == 1):
        yield from applied


def _lists_its_keys(node: Node) -> bool:
    """Whether the compiler would allow its properties alone. These other keywords could ask for further keys."""
    if any(in_place(node)) or not node.keywords.keys().isdisjoint(("minProperties", "enum")):
        return False
    properties = tuple(node.keywords.get("properties", ()))
    return bool(properties) and set(listed_keys(Case(order=properties, applied=((node, True),)))) == set(properties)
