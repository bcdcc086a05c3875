"""The schema that a server is sent: the one that is shown, less what would make its grammar narrower than the type."""

import json
import re
from typing import Any

from pydantic.json_schema import JsonSchemaMode

from rabbet._schemas.python_types.shown import DAY, LOCAL_TIME, Json, Shown

# To a type `\w` is a letter of any script, and to a server's grammar it is ASCII. Nor does that know flags.
_READ_NARROWLY = re.compile(r"(?<!\\)(?:\\\\)*(?:\\w|\(\?[a-z]+[:)])")
_DESCRIBED = "x-described-pattern"
_ANY_TIME = f"{LOCAL_TIME}(Z|[+-][0-9]{{2}}:[0-9]{{2}})?"


class Sent(Shown):
    def datetime_schema(self, schema: Any) -> Json:
        return _zone_optional(schema, f"^{DAY}[T ]{_ANY_TIME}$") or super().datetime_schema(schema)

    def time_schema(self, schema: Any) -> Json:
        return _zone_optional(schema, f"^{_ANY_TIME}$") or super().time_schema(schema)

    def str_schema(self, schema: Any) -> Json:
        generated = super().str_schema(schema)
        if _READ_NARROWLY.search(generated.get("pattern", "")):
            generated[_DESCRIBED] = generated.pop("pattern")
        return generated

    def generate(self, schema: Any, mode: JsonSchemaMode = "validation") -> Json:
        described: Json = json.loads(json.dumps(super().generate(schema, mode)), object_hook=_with_pattern_described)
        return described


def _with_pattern_described(part: Json) -> Json:
    """Last of all, or a field's own description would replace it."""
    if isinstance(part.get(_DESCRIBED), str):
        part["description"] = f"{part.get('description', '')} Must match {part.pop(_DESCRIBED)}".lstrip()
    return part


def _zone_optional(schema: Any, pattern: str) -> Json | None:
    """The formats would have the model make up a zone."""
    return {"type": "string", "pattern": pattern} if schema.get("tz_constraint") is None else None
