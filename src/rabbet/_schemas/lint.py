"""Finds what is nonstandard in a subschema: other validators' keywords, misspellings and misplaced limits.

What has one plain meaning is read as it was meant. The rest is reported, since the standard would silently ignore it.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic.alias_generators import to_snake

from rabbet._core.misspellings import nearest
from rabbet._core.salt import salted_cache
from rabbet._schemas.errors import brief, invalid
from rabbet._schemas.formats import FORMATS, is_known
from rabbet._schemas.graph.node import (
    ANNOTATIONS,
    BOUNDS,
    CONSTRAINTS,
    COUNTS,
    FORMS,
    NAMED,
    ONE,
    QUOTE,
    REFERENCES,
    TYPES,
    Node,
    is_number,
    is_type,
    is_vendors,
)

NULLABLE = "nullable"  # OpenAPI's

_KEYWORDS = CONSTRAINTS | {NULLABLE}
_TYPE_NAMES = {
    **{name: name for name in TYPES},
    "str": "string",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "decimal": "number",
    "file": "string",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "none": "null",
}
_FORMAT_NAMES = {"url": "uri", "guid": "uuid", "full-date": "date", "host-name": "hostname", "ip-address": "ipv4"}
_FORMAT_NAMES |= {f"uuid{version}": "uuid" for version in range(1, 9)}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_TAKE_NUMBERS = {*COUNTS, *BOUNDS, *BOUNDS.values(), "multipleOf"}
_TAKE_TRUTHS = {*ONE, *BOUNDS.values(), "additionalItems", "uniqueItems", "required", QUOTE, NULLABLE}

# Other validators' words. Most depend on the type that they stand beside.
_SYNONYMS = {"constant": "const", "choices": "enum", "regex": "pattern", "x-nullable": NULLABLE, "ref": "$ref"}
_SYNONYMS |= {to_snake(keyword): keyword for keyword in CONSTRAINTS if keyword.isalpha()}  # Gemini's and Pydantic's
_NUMERIC = {"min": "minimum", "minValue": "minimum", "ge": "minimum", "gt": "exclusiveMinimum"}
_NUMERIC |= {"max": "maximum", "maxValue": "maximum", "le": "maximum", "lt": "exclusiveMaximum"}
_SYNONYMS_BY_TYPE = {
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "string": {end + rest: f"{end}Length" for end in ("min", "max") for rest in ("", "Len")},
    "array": {end + rest: f"{end}Items" for end in ("min", "max") for rest in ("", "Len", "Length")}
    | {"unique": "uniqueItems"},
}
_MISSPELT = {"enums": "enum", "enume": "enum", "emum": "enum", "types": "type", "typ": "type", "property": "properties"}
_WORDS = {"cost", "coast", "stems", "terms", "times"}  # one letter from a keyword, and meant as they stand

_DISTINCTIVE = re.compile(r"^[_$@]+|\d+")  # `_id` is not `id`, nor `line2` `line1`
_MAX_COMPARED = 100_000  # pairs of names
_FOR_NUMBERS = {"minLength": 'write "minimum"', "maxLength": 'write "maximum"'}
_MISPLACED = {  # by type, the remedies for keywords that are about another
    "integer": _FOR_NUMBERS,
    "number": _FOR_NUMBERS,
    "string": {"minimum": 'write "minLength"', "maximum": 'write "maxLength"'},
    "array": {"minimum": 'write "minItems"', "maximum": 'write "maxItems"'}
    | dict.fromkeys(("properties", "pattern"), 'move it under "items"'),
}


class Intent(NamedTuple):
    """What one key of a subschema stands for."""

    keyword: str
    value: Any
    misspelt: bool = False


def intents(schema: dict[str, Any], *, literal: bool = False) -> dict[str, Intent]:
    """By key, for those that constrain. If `literal`, no other word stands for a keyword or a format."""
    found = {}
    kind = "" if literal else _sole_type(schema)
    synonyms = _SYNONYMS_BY_TYPE.get(kind, {})
    for key, value in schema.items():
        if key in ANNOTATIONS or (value is None and _may_be_unset(key, schema)):
            continue
        if key in _KEYWORDS and key not in synonyms:
            found[key] = Intent(key, plain_value(key, value))
            if key == "format" and not literal and kind in ("", "string") and not _has_own_format(schema):
                found[key] = _format(value)
            elif key == "enum" and kind in ("integer", "number") and isinstance(value, list):
                found[key] = Intent(key, _as_numbers(value))
        elif not (literal or _means_otherwise(key, value, kind)) and (intent := _unknown(key, value, synonyms)):
            found[key] = intent
    return found


def plain_value(keyword: str, value: Any) -> Any:
    """In the form that the keyword takes, if it can only mean one thing. Otherwise as it is."""
    if keyword == "type":
        return value if is_type(value) else _plain_type(value)
    if isinstance(value, str):
        if keyword in _TAKE_TRUTHS and value.lower() in _TRUTHS:
            return _TRUTHS[value.lower()]
        if keyword == "required" and "," not in value:
            return [value]
        if keyword in _TAKE_NUMBERS:
            return _as_number(value)
        return shorthand(value) if keyword in ONE else value
    if keyword in NAMED and value == []:  # PHP and Lua have one empty value for both
        return {}
    return [] if keyword == "required" and value == {} else value


def shorthand(subschema: Any) -> Any:
    """A type's name stands for a schema of that type."""
    return {"type": subschema} if isinstance(subschema, str) and is_type(_plain_type(subschema)) else subschema


def renamed(reference: str) -> str:
    """Converters between drafts rename `definitions`, and forget the references to it."""
    return re.sub(r"^#/(?:(definitions)|\$defs)/", lambda old: "#/$defs/" if old[1] else "#/definitions/", reference)


def format_as_type(schema: dict[str, Any]) -> str | None:
    """`"type": "date"` is a string of that format."""
    name = schema.get("type")
    return _format(name).value if isinstance(name, str) and name not in TYPES and _is_format(name) else None


def stray_properties(schema: dict[str, Any], meant: dict[str, Any]) -> list[str]:
    """Keys that are an object's properties, and stand outside `properties`: all it has, or those that it requires."""
    if meant.get("type", "object") != "object":
        return []
    keys = [key for key, value in schema.items() if is_typed(value) and _may_name_property(key)]
    if not keys or meant.keys() <= {"type", "required", NULLABLE}:
        return keys
    required, listed = meant.get("required"), meant.get("properties", {})
    return [key for key in keys if isinstance(required, list) and key in required and key not in listed]


def is_typed(value: Any) -> bool:
    """Whether it is a subschema beyond doubt."""
    return isinstance(value, dict) and (
        ("type" in value and is_type(value["type"]))
        or isinstance(value.get("$ref"), str)
        or any(isinstance(value.get(keyword), list) for keyword in ("enum", "allOf", "anyOf", "oneOf"))
    )


def misplaced(nodes: Iterable[Node]) -> dict[str, str]:
    """By JSON Pointer, what is wrong with each keyword that was meant to constrain a type that it is not about."""
    found = {}
    for node in nodes:
        kinds = [kind for kind in node.keywords.get("type", ()) if kind != "null"]
        for keyword, remedy in _MISPLACED.get(kinds[0], {}).items() if len(kinds) == 1 else ():
            if node.keywords.get(keyword):
                cause = f'"{keyword}" has no effect on the type {kinds[0]}; {remedy}, or change the type'
                found[f"{node.path}/{keyword}"] = cause
    return found


def check_names(objects: Iterable[Node], listed: set[str]) -> None:
    """Refuses a required name that is not `listed` anywhere, beside an optional one that it nearly spells."""
    compared = 0
    for node in objects:
        required = node.keywords.get("required", ())
        if listed.issuperset(required) or "patternProperties" in node.keywords:
            continue
        optional = node.keywords.get("properties", {}).keys() - set(required)
        for name in required:
            if name in listed or (compared := compared + len(optional)) > _MAX_COMPARED:
                continue
            if (meant := nearest(name, optional)) and _DISTINCTIVE.findall(name) == _DISTINCTIVE.findall(meant):
                cause = f"{brief(name)} is required, but is none of the properties; did you mean {brief(meant)}?"
                raise invalid("misspelt", f"{node.path}/required", cause)


def _may_name_property(key: str) -> bool:
    reserved = key in CONSTRAINTS or key in ANNOTATIONS or key == "example" or is_vendors(key)
    return not reserved or key in ("title", "description", "id")


def _may_be_unset(key: str, schema: dict[str, Any]) -> bool:
    """Serialisers write null for what is not set. But in YAML, `type: null` with no other limit names a type."""
    if key != "type":
        return key != "const"
    rest = {word: value for word, value in schema.items() if word != key}
    return not CONSTRAINTS.isdisjoint([*rest, *(intent.keyword for intent in intents(rest).values())])


def _plain_type(value: Any) -> Any:
    if isinstance(value, list):
        names = ["null" if name is None else _TYPE_NAMES.get(str(name).lower()) for name in value]
        return names if all(names) else value
    if not isinstance(value, str):
        return "null" if value is None else value
    name = value.strip().lower()
    if name in ("any", "type_unspecified"):
        return list(TYPES)
    return _TYPE_NAMES.get(name) or ("string" if _is_format(name) else value)


def _sole_type(schema: dict[str, Any]) -> str:
    given = schema.get("type") or ""
    if given in TYPES or not given:
        return str(given)
    plain = _plain_type(given)
    names = [name for name in (plain if isinstance(plain, list) else [plain]) if name != "null"]
    return str(names[0]) if len(names) == 1 else ""


def _as_number(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return number if is_number(number := json.loads(text)) and abs(number) < 1e308 else text
    return text


def _as_numbers(values: list[Any]) -> list[Any]:
    """Gemini lists numbers as strings."""
    return list(map(_as_number, values)) if all(isinstance(value, str) for value in values) else values


def _means_otherwise(key: str, value: Any, kind: str) -> bool:
    """Forms have `choices` with labels, fields that are `constant`, and a field that `requires` another."""
    if key == "choices" and isinstance(value, list):
        return kind not in ("", "array", "object") and any(isinstance(each, list | dict) for each in value)
    if key == "constant":
        return kind not in ("", "boolean") and isinstance(value, bool)
    return key == "requires" and kind not in ("", "object")


def _has_own_format(schema: dict[str, Any]) -> bool:
    """A `url` or a `datetime` with a pattern beside it is whatever the pattern says."""
    return "pattern" in schema and str(schema["format"]).lower() in (*_FORMAT_NAMES, "datetime")


def _is_format(name: Any) -> bool:
    return isinstance(name, str) and _format(name).value in FORMATS


def _format(name: Any) -> Intent:
    if not isinstance(name, str) or is_known(name):
        return Intent("format", name)
    if name.lower() in _FORMAT_NAMES:
        return Intent("format", _FORMAT_NAMES[name.lower()])
    near = _nearest(name[:100], FORMATS)
    return Intent("format", near or name, misspelt=bool(near))


def _unknown(key: str, value: Any, synonyms: dict[str, str]) -> Intent | None:
    """It stands for a keyword only if its value suits that keyword."""
    bare = key.strip(" :")
    keyword = synonyms.get(bare) or _SYNONYMS.get(bare) or (bare if bare in _KEYWORDS else None)
    misspelt = keyword is None
    if keyword is None and key not in _WORDS:
        words = frozenset({QUOTE}) if is_vendors(key) else _KEYWORDS
        keyword = _MISSPELT.get(key) or _nearest(key[:100], words)
    if keyword is None or not _suits(keyword, value := plain_value(keyword, value)):
        return None
    return Intent(keyword, _format(value).value if keyword == "format" else value, misspelt)


def _suits(keyword: str, value: Any) -> bool:
    if isinstance(value, bool) and keyword in _TAKE_TRUTHS:
        return True
    if keyword == "format":
        return _is_format(value)
    if keyword in REFERENCES:
        return isinstance(value, str) and value.startswith("#")
    if keyword in NAMED:
        return isinstance(value, dict) and all(isinstance(shorthand(part), dict | bool) for part in value.values())
    if keyword in ("additionalItems", "dependencies"):
        return isinstance(value, dict)
    return FORMS[keyword][1](value) if keyword in FORMS else keyword == "const" and not isinstance(value, dict)


_nearest = salted_cache(4096)(nearest)
