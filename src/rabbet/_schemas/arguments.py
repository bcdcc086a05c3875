"""A tool's parameters as a schema. What may be sound but cannot be enforced, such as a remote `$ref`, is left out."""

import json
from typing import Any, NamedTuple

from rabbet._core.errors import SchemaError
from rabbet._core.messages import Tool
from rabbet._core.salt import salted_cache
from rabbet._json.pointers import part_at, steps_of
from rabbet._schemas.errors import InvalidSchema
from rabbet._schemas.graph.node import LISTED, NAMED
from rabbet._schemas.graph.references import LATEST_URI, declares_draft
from rabbet._schemas.lint import NULLABLE
from rabbet._schemas.schema import Decoder, Schema

_MAX_RELAXED = 64  # places, each of which costs another reading of the schema
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Arguments(NamedTuple):
    schema: Schema[Any]
    decoder: Decoder
    relaxed: tuple[str, ...]  # JSON Pointers to what was left out


def arguments_of(tool: Tool) -> Arguments:
    """Raises SchemaError if the parameters hold a mistake, or if a strict tool's would be left out whole."""
    try:
        arguments = _compiled(json.dumps(tool.enforced))
    except InvalidSchema as error:
        raise SchemaError(f"the tool {tool.name}: {error}", error.path) from error
    if tool.strict and "" in arguments.relaxed:
        raise SchemaError(f"the tool {tool.name} is strict, but no part of its schema can be enforced")
    return arguments


@salted_cache(1024)
def _compiled(text: str) -> Arguments:
    parameters, relaxed = json.loads(text) | {"type": "object"}, list[str]()
    parameters.pop(NULLABLE, None)
    while len(relaxed) < _MAX_RELAXED:
        try:
            schema = Schema(parameters)
        except InvalidSchema as error:
            if not error.path.endswith("/format") or declares_draft(parameters):
                raise
            # Tools made from OpenAPI documents often have `dateTime` or `UUID`, which their users cannot edit.
            parameters["$schema"] = LATEST_URI
        except SchemaError as error:
            relaxed.append(error.path)
            if not _leave_out(parameters, steps_of(error.path)):
                break
        else:
            if not schema.compiled.decoder().shape.objects:
                break
            plain = schema.compiled.root.keywords.keys() <= {"type", "properties", "required"}
            takes_none = plain and parameters.get("properties") == {} and not parameters.get("required")
            decoded = Schema(_NO_PARAMETERS) if takes_none else schema
            return Arguments(schema, decoded.compiled.decoder(), tuple(relaxed))
    anything = Schema({"type": "object"})
    return Arguments(anything, anything.compiled.decoder(), ("",))


def _leave_out(part: Any, steps: list[str]) -> bool:
    """Drops a keyword, or lets a subschema allow anything."""
    try:
        part = part_at(part, steps[:-1])
        last: Any = int(steps[-1]) if isinstance(part, list) else steps[-1]
        is_subschema = len(steps) > 1 and steps[-2] in NAMED | LISTED | {"$defs", "definitions"}
        if (is_subschema or isinstance(part, list)) and part[last] is not True:
            part[last] = True
        else:
            del part[last]
    except (LookupError, ValueError, TypeError):
        return False
    return True
