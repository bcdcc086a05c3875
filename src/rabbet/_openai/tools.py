"""Tools as OpenAI's API declares them. `Tool.as_openai` writes this shape, since chat templates read it too."""

import re
from collections.abc import Mapping
from typing import Any

from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.messages import Tool
from rabbet._core.misspellings import closest, misplaced, refuse_misspellings
from rabbet._openai.values import Json, invalid, optional
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.graph.documents import plain_copy
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.validator import build_validator

_NAME = re.compile(r"[A-Za-z0-9_./:@-]{1,128}")  # MCP gateways put a server's name ahead of its tools'
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_FOR_PARAMETERS = ("input_schema", "json_schema", "args_schema", "schema", "arguments", "params")  # elsewhere


def read_declaration(declaration: Mapping[str, object], where: str) -> Tool:
    """A tool of chat completions, which has its function under the key `function`."""
    refuse_misspellings(declaration, ("type", "function", *_FUNCTION_KEYS), where)
    if (kind := declaration.get("type")) not in ("function", None):
        raise invalid(f"{where}.type", f"must be function, not {kind!r:.40}")
    where += ".function"
    if not isinstance(function := declaration.get("function"), Mapping):
        raise invalid(where, "must be an object with a name and parameters")
    # What stands beside the function can only be meant for it, as `strict` often does.
    given = {key: value for part in (declaration, function) for key, value in part.items() if value is not None}
    tool = read_function(given, where)
    arguments_of(tool)  # refuses a mistake now, before a server is asked
    return tool


def read_function(function: Mapping[str, Any], where: str, name: str = "") -> Tool:
    """The part that chat completions and the Responses API share. A `name` stands in for the function's own."""
    _check_keys(function, where)
    name = name or checked_name(function.get("name"), f"{where}.name")
    description, strict = optional(function, "description", str, where), optional(function, "strict", bool, where)
    schema = function.get("parameters")
    parameters = checked_parameters({} if schema is None else schema, name, f"{where}.parameters")
    if strict or has_quotes(parameters):
        try:
            build_validator(parameters)
        except SchemaError as error:
            raise SchemaError(f"the tool {name}: {error}", error.path) from error
    return Tool(name, parameters, description, strict)


def _check_keys(function: Mapping[str, object], where: str) -> None:
    """Refuses a schema, or a part of one, in a place where it would have no effect."""
    refuse_misspellings(function, _FUNCTION_KEYS, where)
    parameters = function.get("parameters") or {}
    for key in (key for key, value in function.items() if value):
        if key in ("properties", "required") and isinstance(parameters, Mapping) and key not in parameters:
            raise misplaced(f"{where}.{key}", f"{where}.parameters.{key}")
        if not parameters and closest(str(key), _FOR_PARAMETERS):
            raise misplaced(f"{where}.{key}", f"{where}.parameters")


def checked_name(name: object, where: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise invalid(where, f"must be 1 to 128 of A-Z a-z 0-9 _ . - / : @, not {name!r:.40}")
    return name


def checked_parameters(schema: object, name: str, where: str) -> Json:
    """A copy that the caller can no longer change."""
    try:
        copy = plain_copy(dict(schema)) if isinstance(schema, Mapping) else None
    except SchemaError as error:
        raise InvalidRequest(f"the parameters of the tool {name} are refused: {error}", where) from error
    if not isinstance(copy, dict) or copy.get("type", "object") not in ("object", ["object"]):
        raise InvalidRequest(f"the parameters of the tool {name} must be the JSON Schema of an object", where)
    return copy or {"type": "object", "properties": {}}
