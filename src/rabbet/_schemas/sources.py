"""The forms that a schema comes in: a dict, a file or a Python type."""

import json
import math
import os
import sys
import threading
from pathlib import Path
from typing import Any
from unittest import mock

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from rabbet._errors import SchemaError

JsonSchema = dict[str, Any] | bool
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
        return adapter.json_schema(schema_generator=_ClosedObjects), adapter
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise SchemaError(f"{kind!r:.80} is no JSON Schema, and no type that JSON can hold: {cause}") from error


class _ClosedObjects(GenerateJsonSchema):
    """A type drops the keys that it does not know, so the model should not spend time on them."""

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


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    if sys.version_info >= (3, 12):
        return pydantic.TypeAdapter(kind)
    # On 3.11 Pydantic refuses `typing.TypedDict`, only because it cannot see configuration inherited from a base.
    with _patching, mock.patch("pydantic._internal._generate_schema._SUPPORTS_TYPEDDICT", True):
        return pydantic.TypeAdapter(kind)
