"""The forms that a schema comes in: a dict, a file or a Python type."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pydantic

from rabbet._errors import SchemaError
from rabbet._schemas.python_types.enforced import Enforced
from rabbet._schemas.python_types.shown import Shown

JsonSchema = dict[str, Any] | bool
_patching = threading.Lock()


class Description(NamedTuple):
    shown: dict[str, Any]
    enforced: dict[str, Any]
    adapter: pydantic.TypeAdapter[Any]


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


def describe_type(kind: Any) -> Description:
    try:
        adapter = _adapter(kind)
        shown, enforced = (adapter.json_schema(schema_generator=generator) for generator in (Shown, Enforced))
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise SchemaError(f"{kind!r:.80} is no JSON Schema, and no type that JSON can hold: {cause}") from error
    return Description(shown, enforced, adapter)


def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    if sys.version_info >= (3, 12):
        return pydantic.TypeAdapter(kind)
    # On 3.11 Pydantic refuses `typing.TypedDict`, only because it cannot see configuration inherited from a base.
    with _patching, mock.patch("pydantic._internal._generate_schema._SUPPORTS_TYPEDDICT", True):
        return pydantic.TypeAdapter(kind)
