"""Checks that a schema is well formed, and that a value fits it."""

import json
import re
from collections.abc import Iterable

import jsonschema_rs

from rabbet._errors import SchemaError
from rabbet._schemas.sources import JsonSchema

MAX_DEPTH = 100  # levels of JSON, of which a nested object takes two
MAX_SIZE = 4 << 20  # characters of JSON
MAX_REFERENCES = 1000  # llguidance recurses along them, and a longer chain overflows the stack
_REFERENCE = re.compile(rb'"\$ref": "([^"]*)"')
_WRAPPER_KEYS = {"type", "name", "description", "strict", "schema", "json_schema"}


def pointer(steps: Iterable[str | int]) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def plain_copy(schema: JsonSchema) -> JsonSchema:
    """The schema as pure JSON data that its owner can no longer change."""
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from error
    if len(text) > MAX_SIZE:
        raise SchemaError(f"the schema is larger than {MAX_SIZE >> 20} MiB")
    copy: JsonSchema = json.loads(text)
    _check_depth(copy, ())
    if len(set(_REFERENCE.findall(text))) > MAX_REFERENCES:
        raise SchemaError(f"the schema has more than {MAX_REFERENCES} different $refs")
    if isinstance(copy, dict) and copy.keys() <= _WRAPPER_KEYS and (inner := copy.keys() & {"schema", "json_schema"}):
        raise SchemaError(f"this is OpenAI's wrapper, which would allow anything: give what its {min(inner)!r} holds")
    return copy


def build_validator(schema: JsonSchema) -> jsonschema_rs.Validator:
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
    except jsonschema_rs.ValidationError as error:
        path = pointer(error.instance_path)
        raise SchemaError(f"the schema is malformed at {path or '/'}: {error.message:.300}", path) from error
    except ValueError as error:
        raise SchemaError(f"the schema is malformed: {error}") from error


def _check_depth(node: object, path: tuple[str | int, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise SchemaError(f"the schema is nested deeper than {MAX_DEPTH} levels", pointer(path))
    for step, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        _check_depth(child, (*path, step))
