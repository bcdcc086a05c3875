"""The schema for one part of a document, and what the whole schema says of each place in the merged value."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from rabbet._schemas.graph.documents import json_text
from rabbet._schemas.graph.node import JsonSchema, Node, reachable
from rabbet._schemas.graph.references import LATEST_URI, Document
from rabbet._schemas.schema import CompiledSchema, Schema
from rabbet._schemas.validator import graph_validator, render

# These ask something of a whole object or array, which no one part need satisfy.
_OF_THE_WHOLE = (
    "minProperties", "dependentRequired", "dependencies", "contains", "minContains", "maxContains", "default",
)  # fmt: skip
_CONDITIONS = ("not", "if", "then", "else", "dependentSchemas")
_SCALARS = ("string", "number", "integer", "boolean")
_AT_THE_ROOT = ("$schema", "$id", "$defs", "definitions")


class PartSchema(Schema[Any]):
    """Any field may be null, so that the model need not invent what a part does not state. No validator runs."""

    def __init__(self, whole: Schema) -> None:
        super().__init__(True)
        self._whole = whole
        self._is_scalar = not Rules.of(whole).has_members
        enforced = {"$schema": LATEST_URI} | render(whole.compiled.root, plain_unions=False)
        self.compiled = CompiledSchema(*(json_text(self._relaxed(each)) for each in (whole.compiled.json, enforced)))
        self.compiled.misplaced = {}  # the whole schema has been checked

    @cached_property
    def standardized(self) -> Schema[Any]:
        return Schema(self._relaxed(self._whole.standardized.compiled.json)).standardized

    def _relaxed(self, schema: JsonSchema) -> JsonSchema:
        copy: JsonSchema = json.loads(json.dumps(schema))
        for place in reversed(Document(copy).places.values()):
            if isinstance(place.schema, dict):
                _relax(place.schema)
        if not (self._is_scalar and isinstance(copy, dict)):
            return copy
        kept = {keyword: copy.pop(keyword) for keyword in _AT_THE_ROOT if keyword in copy}
        return {**kept, **_nullable(copy)}


def _relax(schema: dict[str, Any]) -> None:
    types = schema.get("type", [])
    is_scalar = types and all(each in (*_SCALARS, "null") for each in (types if isinstance(types, list) else [types]))
    for keyword in _OF_THE_WHOLE + (() if is_scalar else _CONDITIONS):
        schema.pop(keyword, None)
    if "prefixItems" not in schema and not isinstance(schema.get("items"), list):
        schema.pop("minItems", None)
    if "oneOf" in schema and "anyOf" not in schema:  # with nulls, several may fit
        schema["anyOf"] = schema.pop("oneOf")
    if isinstance(properties := schema.get("properties"), dict):
        properties |= {name: _nullable(each) for name, each in properties.items() if isinstance(each, dict)}


def _nullable(schema: dict[str, Any]) -> dict[str, Any]:
    """A constant, such as a union's tag, is not the document's to state."""
    null = {"type": "null"}
    if "const" in schema or len(schema.get("enum", "..")) == 1 or null in schema.get("anyOf", ()):
        return schema
    if isinstance(schema.get("type"), str) and schema.keys().isdisjoint(("enum", "not", "anyOf", "allOf", "$ref")):
        return schema | {"type": list(dict.fromkeys([schema["type"], "null"]))}
    notes = {keyword: schema.pop(keyword) for keyword in ("title", "description") if keyword in schema}
    return notes | {"anyOf": [schema, null]}


class Rules:
    """What the whole schema says of one place, in any of its branches. The validator has the last word."""

    def __init__(self, roots: list[Node]) -> None:
        self._roots = roots
        self._nodes = reachable(roots, _branches)
        self._members: dict[str, Rules] = {}

    @classmethod
    def of(cls, schema: Schema) -> "Rules":
        return cls([schema.compiled.root])

    def member(self, key: str) -> "Rules":
        if key not in self._members:
            named = [listed[key] for listed in self._values("properties") if key in listed]
            self._members[key] = Rules(named or self._values("additionalProperties"))
        return self._members[key]

    @cached_property
    def item(self) -> "Rules":
        return Rules(self._values("items"))

    @cached_property
    def has_members(self) -> bool:
        types = {name for names in self._values("type") for name in names}
        return not self.is_tuple and bool(types & {"object", "array"} or self._values("properties"))

    @cached_property
    def is_tuple(self) -> bool:
        return bool(self._values("prefixItems"))

    @cached_property
    def is_unique(self) -> bool:
        return any(self._values("uniqueItems"))

    @cached_property
    def required(self) -> set[str]:
        return {name for names in self._values("required") for name in names}

    @cached_property
    def allows_null(self) -> bool:
        return self._allows(None)

    @cached_property
    def empty(self) -> list[Any] | dict[str, Any] | None:
        """What stands for a list or an object of which nothing is stated."""
        types = {name for names in self._values("type") for name in names}
        return [] if "array" in types else {} if "object" in types else None

    def _allows(self, value: object) -> bool:
        return not self._roots or any(graph_validator(root).is_valid(value) for root in self._roots)

    def _values(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self._nodes if keyword in node.keywords]


def _branches(node: Node) -> Iterator[Node]:
    for keyword in ("allOf", "anyOf", "oneOf"):
        yield from node.keywords.get(keyword, ())
