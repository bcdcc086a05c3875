"""A Python type, described as a JSON Schema."""

import sys
import threading
from typing import Any, NamedTuple
from unittest import mock

import pydantic

from rabbet._core.errors import SchemaError
from rabbet._schemas.python_types.enforced import Enforced
from rabbet._schemas.python_types.shown import Shown

_patching = threading.Lock()


class Description(NamedTuple):
    shown: dict[str, Any]
    enforced: dict[str, Any]
    adapter: pydantic.TypeAdapter[Any]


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
