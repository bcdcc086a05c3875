"""Validates a whole value with jsonschema-rs, which is given the graph written back as a 2020-12 schema."""

import json
from collections.abc import Container
from decimal import Decimal
from functools import partial
from typing import Any

import jsonschema_rs

from rabbet._core.errors import SchemaError
from rabbet._schemas.formats import is_format
from rabbet._schemas.graph.node import LISTED, NAMED, ONE, QUOTE, JsonSchema, Node
from rabbet._schemas.graph.normalise import normalise
from rabbet._schemas.python_types.checks import checked_kind, objection
from rabbet._schemas.quotes.keyword import QuoteKeyword

_MAX_INLINE_DEPTH = 16
_UNIONS = ("anyOf", "oneOf")
_MAX_QUOTED_PATTERN = 100
_ANNOTATIONS = {"title": str, "description": str, "default": object, "examples": list}


def build_validator(schema: JsonSchema) -> jsonschema_rs.Validator:
    return graph_validator(normalise(schema))


def graph_validator(root: Node, without: Container[str] = ()) -> jsonschema_rs.Validator:
    """Built from the graph, so that it reads a draft's quirks and a schema's slips as the grammar does."""
    formats: dict[str, Any] = {}

    def noting_formats(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(name := part.get("format"), str) and checked_kind(name):
            formats[name] = partial(is_format, name)
        return part

    schema = json.loads(json.dumps(render(root, without)), parse_float=_as_spelled, object_hook=noting_formats)
    try:
        return jsonschema_rs.Draft202012Validator(
            schema, formats=formats, validate_formats=True, offline=True, keywords={QUOTE: QuoteKeyword}
        )
    except ValueError as error:
        raise SchemaError(f"the schema is malformed: {str(error).splitlines()[0]:.300}", root.path) from error


def validate(validator: jsonschema_rs.Validator, value: Any) -> None:
    """Only `is_valid` remembers what it has checked, so only it stays quick where a schema recurses twice."""
    if not validator.is_valid(value):
        validator.validate(value)


def cause_of(error: jsonschema_rs.ValidationError) -> str:
    match error.kind.name, error.kind.as_dict():
        case "oneOf", _:  # as it is rendered, it fails alike whether none of its branches fits or several do
            return "it must fit exactly one schema of 'oneOf'"
        case "format", {"format": str(name)} if checked_kind(name):
            return objection(name, str(error.instance)) or ""
        case "pattern", {"pattern": str(pattern)} if len(pattern) > _MAX_QUOTED_PATTERN:
            return f"{json.dumps(error.instance, ensure_ascii=False)} does not have the form that the schema asks for"
        case "propertyNames", {"error": jsonschema_rs.ValidationError() as inner}:
            return f"the key {inner.instance!r:.80} is refused: {cause_of(inner)}"
    return error.message


def _as_spelled(number: str) -> float | Decimal:
    """The validator compares integers with a float's binary value, and `1e23` has one below 10 ** 23."""
    return float(number) if abs(float(number)) < 2**53 else Decimal(number)


def render(
    root: Node, without: Container[str] = (), *, plain_unions: bool = True, annotated: bool = False
) -> dict[str, Any]:
    """`without` names keywords to leave out everywhere. `annotated` keeps what tells a model about each value."""
    names: dict[Node, str] = {}
    pending: list[Node] = []

    def subschema(node: Node, parent: Node, depth: int) -> Any:
        if node.keywords == {"enum": []}:
            return False
        if node not in seen and depth < _MAX_INLINE_DEPTH and node.path.startswith(f"{parent.path}/"):
            seen.add(node)
            return body(node, depth + 1) or True
        if node not in names:
            names[node] = str(len(names))
            seen.add(node)
            pending.append(node)
        return {"$ref": f"#/$defs/{names[node]}"}

    def body(node: Node, depth: int) -> dict[str, Any]:
        written = _annotations(node) if annotated else {}
        for keyword, value in node.keywords.items():
            if keyword in without:
                continue
            if keyword in ONE:
                written[keyword] = subschema(value, node, depth)
            elif keyword in LISTED:
                written[keyword] = [subschema(part, node, depth) for part in value]
            elif keyword in NAMED:
                written[keyword] = {name: subschema(part, node, depth) for name, part in value.items()}
            else:
                written[keyword] = value
        return _with_plain_unions(written) if plain_unions else written

    seen = {root}
    schema, definitions = body(root, 0), {}
    for node in pending:
        definitions[names[node]] = body(node, 0)
    return schema | {"$defs": definitions} if definitions else schema


def _annotations(node: Node) -> dict[str, Any]:
    source = node.source if isinstance(node.source, dict) else {}
    return {key: source[key] for key, kind in _ANNOTATIONS.items() if key in source and isinstance(source[key], kind)}


def _with_plain_unions(schema: dict[str, Any]) -> dict[str, Any]:
    """The validator explains a failed union branch by branch, which multiplies its work at each level of a recursive
    one. Of a condition it only asks whether it holds."""
    unions = [{"if": {key: schema[key]}, "else": {key: [False]}} for key in _UNIONS if key in schema]
    rest = {key: value for key, value in schema.items() if key not in _UNIONS}
    return rest | {"allOf": [*schema.get("allOf", ()), *unions]} if unions else schema
