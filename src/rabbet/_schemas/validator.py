"""Checks that a schema is well formed, and that a value fits it."""

import json
import math
from collections.abc import Container
from decimal import Decimal
from functools import partial
from typing import Any

import jsonschema_rs

from rabbet._core.errors import SchemaError
from rabbet._json.pointers import pointer
from rabbet._schemas.documents import choices, only_annotates, schema_in
from rabbet._schemas.errors import shown
from rabbet._schemas.formats import is_format
from rabbet._schemas.intent import plain_value
from rabbet._schemas.node import Node
from rabbet._schemas.normalise import normalise
from rabbet._schemas.python_types.checks import checked_kind, objection
from rabbet._schemas.quotes.keyword import QuoteKeyword
from rabbet._schemas.rendering import render
from rabbet._schemas.sources import JsonSchema
from rabbet._schemas.vocabulary import QUOTE

MAX_DEPTH = 100  # levels of JSON, of which a nested object takes two
MAX_SIZE = 4 << 20  # characters of JSON
_MAX_QUOTED_PATTERN = 100


def plain_copy(parameters: JsonSchema) -> JsonSchema:
    """A tool's parameters, without any wrapper, as pure JSON data that their owner can no longer change."""
    copy = checked_schema(json_text(parameters))
    if isinstance(copy, dict) and plain_value("type", copy.get("type", "")) == "object":
        return copy | {"type": "object"}  # also for `OBJECT` and `dict`
    return copy if isinstance(copy, dict) and only_annotates(copy) and not choices(copy) else schema_in(copy)


def json_text(schema: JsonSchema) -> bytes:
    try:
        text = json.dumps(schema, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from error
    if len(text) > MAX_SIZE:
        raise SchemaError(f"the schema is larger than {MAX_SIZE >> 20} MiB")
    return text


def checked_schema(text: bytes) -> JsonSchema:
    copy: JsonSchema = json.loads(text)
    _check_values(copy, ())
    return copy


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


def _check_values(node: object, path: tuple[str | int, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise SchemaError(f"the schema is nested deeper than {MAX_DEPTH} levels", pointer(path))
    for step, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if isinstance(child, dict | list):
            _check_values(child, (*path, step))
        elif isinstance(child, float) and not math.isfinite(child):
            at = pointer((*path, step))
            raise SchemaError(
                f"the schema is not JSON at {shown(at)}: {json.dumps(child)} is no number; leave it out", at
            )
