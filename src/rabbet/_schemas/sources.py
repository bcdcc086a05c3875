"""The forms that a schema comes in: a dict, a file or a Python type."""

import json
import math
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any
from unittest import mock

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from rabbet._errors import SchemaError
from rabbet._schemas.format_regexes import CLOCK, DATE, HEX

JsonSchema = dict[str, Any] | bool
_TIME = rf"{CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?"
_ZONE = f"(Z|[+-]{CLOCK})?"
_SECONDS = r"[0-9]{1,5}(\.[0-9]{1,6})?S"
_HOURS = f"T([0-9]{{1,4}}H([0-9]{{1,2}}M)?({_SECONDS})?|[0-9]{{1,5}}M({_SECONDS})?|{_SECONDS})"
_DURATION = f"^-?P([0-9]{{1,4}}[YMW]([0-9]{{1,3}}D)?({_HOURS})?|[0-9]{{1,6}}D({_HOURS})?|{_HOURS})$"
_patching = threading.Lock()


def read_file(path: str | os.PathLike[str]) -> JsonSchema:
    name = f"{os.fspath(path):.200}"
    try:
        schema = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        hint = " (a string names a file: parse JSON text first)" if name.lstrip().startswith("{") else ""
        raise SchemaError(f"cannot read the schema {' '.join(name.split())}: {error.strerror}{hint}") from error
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"the schema {name} is not JSON: {error}") from error
    if not isinstance(schema, dict | bool):
        raise SchemaError(f"the schema {name} must hold a JSON object")
    return schema


def describe_type(kind: Any) -> tuple[JsonSchema, pydantic.TypeAdapter[Any]]:
    try:
        adapter = _adapter(kind)
        return adapter.json_schema(schema_generator=_AsValidated), adapter
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise SchemaError(f"{kind!r:.80} is no JSON Schema, and no type that JSON can hold: {cause}") from error


class _AsValidated(GenerateJsonSchema):
    """Pydantic's own schemas say less than it checks, and name formats that differ from what it takes."""

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _zoned(super().datetime_schema(schema), schema, f"{DATE}T{_TIME}")

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _zoned(super().time_schema(schema), schema, _TIME)

    def timedelta_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().timedelta_schema(schema)
        return {"type": "string", "pattern": _DURATION} if generated.get("format") == "duration" else generated

    def uuid_schema(self, schema: Any) -> dict[str, Any]:
        version = schema.get("version")
        pattern = f"^{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}$"
        return super().uuid_schema(schema) | ({"pattern": pattern} if version else {})

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        return super().url_schema(schema) | ({"pattern": f"^({schemes})://[A-Za-z]"} if schemes else {})

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        whole_keys = schema.get("keys_schema", {}).get("type") == "int"
        return super().dict_schema(schema) | ({"propertyNames": {"pattern": "^-?[0-9]{1,18}$"}} if whole_keys else {})

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().tagged_union_schema(schema)
        tag = generated.get("discriminator", {}).get("propertyName")
        # A tag with a default is optional in its own class, but the union cannot do without it.
        return generated | ({"oneOf": [{**branch, "required": [tag]} for branch in generated["oneOf"]]} if tag else {})

    def default_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().default_schema(schema)
        if isinstance(default := generated.get("default"), float) and not math.isfinite(default):
            del generated["default"]  # JSON cannot spell it
        return generated

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


def _zoned(generated: dict[str, Any], schema: Any, local: str) -> dict[str, Any]:
    """The formats demand a time zone, which the model would have to invent."""
    if (zone := schema.get("tz_constraint")) not in (None, "naive"):
        return generated
    return {"type": "string", "pattern": f"^{local}{'' if zone else _ZONE}$", "description": "ISO 8601"}


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A type drops the keys that it does not know, so the model should not spend time on them."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    if sys.version_info >= (3, 12):
        return pydantic.TypeAdapter(kind)
    # On 3.11 Pydantic refuses `typing.TypedDict`, only because it cannot see configuration inherited from a base.
    with _patching, mock.patch("pydantic._internal._generate_schema._SUPPORTS_TYPEDDICT", True):
        return pydantic.TypeAdapter(kind)
