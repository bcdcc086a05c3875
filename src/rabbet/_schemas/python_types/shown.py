"""The schema that a model is shown: Pydantic's own, corrected where it would lead to values that the type refuses."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from rabbet._schemas.python_types.patterns import flags_of

Json = dict[str, Any]
Path = list[str | int]

_CLASSES = ("model", "dataclass", "typed-dict")
_DAY, _LOCAL_TIME = "[0-9]{4}-[0-9]{2}-[0-9]{2}", r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
_KEYS = {"integer": {"pattern": "^-?[0-9]+$"}, "number": {"pattern": r"^-?[0-9]+(\.[0-9]+)?$"}}
# To a type `\w` is a letter of any script, and to a server's grammar it is ASCII. Nor does that know flags.
_READ_NARROWLY = re.compile(r"(?<!\\)(?:\\\\)*(?:\\w|\(\?[a-z]+[:)])")
_DESCRIBED = "x-described-pattern"
_ANY_TIME = f"{_LOCAL_TIME}(Z|[+-][0-9]{{2}}:[0-9]{{2}})?"


class Shown(GenerateJsonSchema):
    core_config: Mapping[str, Any] = {}  # of the class that is being described

    def generate_inner(self, schema: Any) -> Json:
        outer = self.core_config
        self.core_config = schema.get("config", outer) if schema["type"] in _CLASSES else outer
        try:
            return super().generate_inner(schema)
        finally:
            self.core_config = outer

    def datetime_schema(self, schema: Any) -> Json:
        return _local(schema, f"^{_DAY}T{_LOCAL_TIME}$") or super().datetime_schema(schema)

    def time_schema(self, schema: Any) -> Json:
        return _local(schema, f"^{_LOCAL_TIME}$") or super().time_schema(schema)

    def str_schema(self, schema: Any) -> Json:
        generated = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern) and (flags := flags_of(pattern)):
            generated["pattern"] = f"(?{flags}){pattern.pattern}"  # Pydantic drops them
        return generated

    def decimal_schema(self, schema: Any) -> Json:
        number, _ = super().decimal_schema(schema)["anyOf"]
        return {"anyOf": [number, {"type": "string", "format": "decimal"}]}

    def dict_schema(self, schema: Any) -> Json:
        return self._with_keys(super().dict_schema(schema), schema)

    # Types of their own to the core from Pydantic 2.14 on.
    frozendict_schema = ordered_dict_schema = counter_schema = dict_schema

    def tagged_union_schema(self, schema: Any) -> Json:
        generated = super().tagged_union_schema(schema)
        tag = generated.get("discriminator", {}).get("propertyName")
        # A tag with a default is optional in its own class, but the union cannot do without it.
        return generated | ({"oneOf": [{**branch, "required": [tag]} for branch in generated["oneOf"]]} if tag else {})

    def default_schema(self, schema: Any) -> Json:
        generated = super().default_schema(schema)
        if schema.get("default_factory") in (list, set):  # which Pydantic does not show
            generated["default"] = []
        if isinstance(default := generated.get("default"), float) and not math.isfinite(default):
            del generated["default"]  # JSON cannot spell it
        return generated

    def model_schema(self, schema: Any) -> Json:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> Json:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> Json:
        return _closed(self._with_aliases(super().typed_dict_schema(schema), schema["fields"]))

    def model_fields_schema(self, schema: Any) -> Json:
        return self._with_aliases(super().model_fields_schema(schema), schema["fields"])

    def dataclass_args_schema(self, schema: Any) -> Json:
        fields = {field["name"]: field for field in schema["fields"]}
        return self._with_aliases(super().dataclass_args_schema(schema), fields)

    def _with_aliases(self, generated: Json, fields: Mapping[str, Any]) -> Json:
        """Pydantic lists a field under its name even where it only looks for it down an `AliasPath`."""
        for name, paths in self._aliased(fields):
            if name in generated["properties"] and all(len(path) > 1 for path in paths):
                if required := name in generated.get("required", ()):
                    generated["required"].remove(name)
                _place(generated, paths[0], generated["properties"].pop(name), required)
        return generated

    def _aliased(self, fields: Mapping[str, Any]) -> Iterator[tuple[str, list[Path]]]:
        """The fields that have an alias, with each place where the type looks for them."""
        for name, field in fields.items():
            if (alias := field.get("validation_alias")) and self.core_config.get("validate_by_alias") is not False:
                yield name, paths_of(alias) + [[name]] * bool(self.core_config.get("validate_by_name"))

    def _with_keys(self, generated: Json, schema: Any) -> Json:
        """Pydantic says nothing of keys that are no strings, or says that they are numbers, which no key is."""
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        names = self._as_key(keys)
        return generated if names == keys else generated | {"propertyNames": names}

    def _as_key(self, keys: Json) -> Json:
        if "$ref" in keys:
            try:
                target = self.get_schema_from_definitions(keys["$ref"]) or {}
            except KeyError:  # still being described
                return keys
            return keys if (names := self._as_key(target)) == target else names
        if "anyOf" in keys:
            return {"anyOf": [self._as_key(option) for option in keys["anyOf"]]}
        if not all(isinstance(value, str) for value in keys.get("enum", ())):
            return {"enum": [value if isinstance(value, str) else json.dumps(value) for value in keys["enum"]]}
        return self._scalar_key(keys) if keys.get("type") in ("integer", "number", "boolean") else keys

    def _scalar_key(self, keys: Json) -> Json:
        return _KEYS.get(keys["type"], {"enum": ["true", "false"]})


def paths_of(alias: Any) -> list[Path]:
    return [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]


def _place(container: Json, path: Path, value: Json, required: bool) -> None:
    step, *rest = path
    fresh = value if not rest else {"type": "object" if isinstance(rest[0], str) else "array"}
    if isinstance(step, str):
        part = container.setdefault("properties", {}).setdefault(step, fresh)
        if required and step not in container.setdefault("required", []):
            container["required"].append(step)
    else:
        if required:
            container["minItems"] = max(container.get("minItems", 0), step + 1 if step >= 0 else -step)
        if step < 0:  # no keyword counts from the end
            return
        items = container.setdefault("prefixItems", [])
        items += [{} for _ in range(len(items), step + 1)]
        part = items[step] = items[step] or fresh
    if rest:
        _place(part, rest, value, required)


def _local(schema: Any, pattern: str) -> Json | None:
    """The formats demand a time zone, which a naive type refuses."""
    return {"type": "string", "pattern": pattern} if schema.get("tz_constraint") == "naive" else None


def _closed(schema: Json) -> Json:
    """A type drops the keys that it does not know, so the model should not spend time on them."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


class Sent(Shown):
    """For another server, whose grammar takes formats and patterns more narrowly than the type does."""

    def datetime_schema(self, schema: Any) -> Json:
        return _zone_optional(schema, f"^{_DAY}[T ]{_ANY_TIME}$") or super().datetime_schema(schema)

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
