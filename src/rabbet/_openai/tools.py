"""Tools as OpenAI's API declares them."""

import re
from collections.abc import Mapping
from typing import Any

from rabbet._core.arguments import check_flag
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.messages import Tool
from rabbet._core.misspellings import closest, misplaced, refuse_misspellings
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.validator import build_validator, plain_copy

_NAME = re.compile(r"[A-Za-z0-9_./:@-]{1,128}")  # MCP gateways put a server's name ahead of its tools'
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_FOR_PARAMETERS = ("input_schema", "json_schema", "args_schema", "schema", "arguments", "params")  # elsewhere


def read_declaration(declaration: Mapping[str, object], where: str) -> Tool:
    refuse_misspellings(declaration, ("type", "function", *_FUNCTION_KEYS), where)
    if (kind := declaration.get("type")) not in ("function", None):
        raise InvalidRequest(f"{where}.type must be function, not {kind!r:.40}", f"{where}.type")
    where += ".function"
    if not isinstance(function := declaration.get("function"), Mapping):
        raise InvalidRequest(f"{where} must be an object with a name and parameters", where)
    # What stands beside the function can only be meant for it, as `strict` often does.
    given: dict[str, Any] = {
        key: value for part in (declaration, function) for key, value in part.items() if value is not None
    }
    check_function_keys(given, where)
    name = checked_name(given.get("name"), f"{where}.name")
    if not isinstance(description := given.get("description", ""), str):
        raise InvalidRequest(f"{where}.description must be a string", f"{where}.description")
    check_flag(f"{where}.strict", strict := given.get("strict", False))
    parameters = checked_parameters(given.get("parameters", {}), name, f"{where}.parameters")
    if strict or has_quotes(parameters):
        try:
            build_validator(parameters)
        except SchemaError as error:
            raise SchemaError(f"the tool {name}: {error}", error.path) from error
    tool = Tool(name, parameters, description, strict)
    arguments_of(tool)  # refuses a mistake now, before a server is asked
    return tool


def check_function_keys(function: Mapping[str, object], where: str) -> None:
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
        raise InvalidRequest(f"{where} must be 1 to 128 of A-Z a-z 0-9 _ . - / : @, not {name!r:.40}", where)
    return name


def checked_parameters(schema: object, name: str, where: str) -> dict[str, Any]:
    """A copy that the caller can no longer change."""
    try:
        copy = plain_copy(dict(schema)) if isinstance(schema, Mapping) else None
    except SchemaError as error:
        raise InvalidRequest(f"the parameters of the tool {name} are refused: {error}", where) from error
    if not isinstance(copy, dict) or copy.get("type", "object") not in ("object", ["object"]):
        raise InvalidRequest(f"the parameters of the tool {name} must be the JSON Schema of an object", where)
    return copy or {"type": "object", "properties": {}}
