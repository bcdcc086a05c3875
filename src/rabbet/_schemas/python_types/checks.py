"""Private formats, each of which asks one of Pydantic's own validators about a string.

A name says all that its check needs, so nothing has to be registered or freed. None runs code of the caller's, since
guards run on the engine's thread.
"""

import ipaddress
import json
import re
import secrets
import zoneinfo
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import pydantic
from pydantic_core import SchemaValidator, to_jsonable_python

_PREFIX = f"type-{secrets.token_hex(8)}:"  # which no schema of a user's can guess
_BY_FUNCTION: dict[str, Any] = {
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "ipv4interface": ipaddress.IPv4Interface,
    "ipv6interface": ipaddress.IPv6Interface,
    "ipvanyaddress": pydantic.IPvAnyAddress,
    "ipvanynetwork": pydantic.IPvAnyNetwork,
    "ipvanyinterface": pydantic.IPvAnyInterface,
    "email": pydantic.EmailStr,
    "name-email": pydantic.NameEmail,
    "regex": re.Pattern,
    "text regex": re.Pattern[str],
    "bytes regex": re.Pattern[bytes],
    "zoneinfo": zoneinfo.ZoneInfo,
    "byte size": pydantic.ByteSize,
    "base64": pydantic.Base64Bytes,
    "base64url": pydantic.Base64UrlBytes,
    "base64 text": pydantic.Base64Str,
    "base64url text": pydantic.Base64UrlStr,
}


def type_format(schema: Mapping[str, Any]) -> str:
    """`schema` is a core schema without parts, or only a `type` that `kind_by_function` gave."""
    options = dict(schema)
    if isinstance(pattern := options.get("pattern"), re.Pattern):
        options |= {"pattern": pattern.pattern, "flags": pattern.flags}
    return f"{_PREFIX}{options.pop('type')}:{json.dumps(to_jsonable_python(options, fallback=str))}"


def checked_kind(name: str) -> str | None:
    """The kind of value that a private format is about. None for any other format."""
    return name.split(":", 2)[1] if name.startswith(_PREFIX) else None


def objection(name: str, text: str) -> str | None:
    validator = _validator(name)
    try:
        validator.validate_json(json.dumps(text))
    except pydantic.ValidationError as error:
        return error.errors()[0]["msg"]
    except (ArithmeticError, OSError, RecursionError) as error:  # from `re`, `decimal` and `zoneinfo`
        return str(error)
    return None


def kind_by_function(schema: Mapping[str, Any]) -> str | None:
    """Some types are no more than a function to the core, and are known by it."""
    function = _function(schema)
    if not str(getattr(function, "__module__", "")).startswith("pydantic."):
        return None
    return next((kind for kind in _BY_FUNCTION if _function_of(kind) == function), None)


def _function(schema: Mapping[str, Any]) -> object:
    for part in ("lax_schema", "json_schema"):
        schema = schema.get(part, schema)
    return schema.get("function", {}).get("function") if schema["type"].startswith("function-") else None


@cache
def _function_of(kind: str) -> object:
    try:
        return _function(pydantic.TypeAdapter(_BY_FUNCTION[kind]).core_schema)
    except ImportError:  # the e-mail types need a package of their own
        return None


@lru_cache(maxsize=1024)
def _validator(name: str) -> SchemaValidator | pydantic.TypeAdapter[Any]:
    _, kind, written = name.split(":", 2)
    if kind in _BY_FUNCTION:
        return pydantic.TypeAdapter(_BY_FUNCTION[kind])
    schema = json.loads(written) | {"type": kind}
    if "flags" in schema:
        schema["pattern"] = re.compile(schema["pattern"], schema.pop("flags"))
    config = schema.pop("config", None)
    return SchemaValidator(schema, config)
