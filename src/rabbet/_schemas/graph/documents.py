"""Finds the schema in what a user gives for one: a dict or a file, bare or inside a tool, a request or an API.

A document that holds no schema is refused, since by the standard it would allow anything.
"""

import json
import math
import os
import re
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

from rabbet._core.errors import SchemaError
from rabbet._json.pointers import part_at, pointer, step, steps_of
from rabbet._schemas.errors import InvalidSchema, brief, display_path, suggestion
from rabbet._schemas.formats import is_known
from rabbet._schemas.graph.node import ANNOTATIONS, FORMS, JsonSchema, is_vendors
from rabbet._schemas.graph.references import bundled, declares_draft
from rabbet._schemas.lint import intents, is_typed, plain_value

_ALSO_FIELDS = ("function", "format", "text", "json")  # which count only around a record or another wrapper
_FORMATS = ("response_format", "json_schema", "schema", "toolSpec", *_ALSO_FIELDS)
_PARAMETERS = ("parameters", "input_schema", "inputSchema", "outputSchema", "parametersJsonSchema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function", "custom")
_BESIDE_FORMAT = {"type", "name", "description", "strict", "title", "cache_control"}
_COLLECTIONS = ("/$defs", "/definitions", "/components/schemas")
_NAMES_SHOWN = 5
_FENCED = re.compile(r"(\s*```\w*)(.*)```", re.DOTALL)  # as copied from Markdown
_STRING, _COMMENT, _LAST_COMMA = r'"(?:[^"\\]|\\.)*+"?', r"//[^\n]*|/\*.*?\*/", r",(?=\s*[]}])"
MAX_DEPTH = 100  # levels of JSON, of which a nested object takes two
MAX_SIZE = 4 << 20  # characters of JSON


def schema_in(document: Any) -> JsonSchema:
    """The document itself, or the one schema that it holds."""
    if isinstance(document, bool) or document == {} or is_typed(document):
        return cast(JsonSchema, document)
    if document == {"type": "json_object"}:
        return {"type": "object"}
    if held := _wrapped(document) or ({} if _constrains(document) else _collected(document)):
        if len(held) > 1:
            raise _several(document, held)
        return _described(chosen(document, *held.values()), document)
    if isinstance(document, dict) and (_constrains(document) or _says_anything_fits(document)):
        return document
    raise InvalidSchema(f"this is no JSON Schema: {_what_it_is(document)}")


def plain_copy(parameters: JsonSchema) -> JsonSchema:
    """A tool's parameters, without any wrapper, as pure JSON data that their owner can no longer change."""
    copy = checked_schema(json_text(parameters))
    if isinstance(copy, dict) and plain_value("type", copy.get("type", "")) == "object":
        return copy | {"type": "object"}  # also for `OBJECT` and `dict`
    return copy if isinstance(copy, dict) and only_annotates(copy) and not choices(copy) else schema_in(copy)


def json_text(schema: JsonSchema) -> bytes:
    try:
        text = json.dumps(schema, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from error
    if len(text) > MAX_SIZE:
        raise SchemaError(f"the schema is larger than {MAX_SIZE >> 20} MiB")
    return text


def checked_schema(text: bytes) -> JsonSchema:
    copy: JsonSchema = json.loads(text)
    _check_values(copy, ())
    return copy


def _check_values(node: object, path: tuple[str | int, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise SchemaError(f"the schema is nested deeper than {MAX_DEPTH} levels", pointer(path))
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if isinstance(child, dict | list):
            _check_values(child, (*path, key))
        elif isinstance(child, float) and not math.isfinite(child):
            at = pointer((*path, key))
            raise SchemaError(
                f"the schema is not JSON at {display_path(at)}: {json.dumps(child)} is no number; leave it out", at
            )


def chosen(document: Any, path: str) -> JsonSchema:
    """The schema at this JSON Pointer, with all that it refers to."""
    return schema_in(bundled(document, path))


def choices(document: Any) -> dict[str, str]:
    """By name, the JSON Pointers to the schemas that a document holds."""
    return _wrapped(document) or _collected(document)


def only_annotates(document: dict[str, Any]) -> bool:
    return all(_is_annotation(key, value) for key, value in document.items())


def _wrapped(document: Any) -> dict[str, str]:
    """In a response format, a request for one, or a tool."""
    if not isinstance(document, dict) or document.get("type") not in _WRAPPER_TYPES:
        return {}
    if isinstance(document.get("name"), str) and (keys := _holding(document, _PARAMETERS)):
        if document[keys[0]] == {}:
            raise InvalidSchema(f"this is no JSON Schema: it is the tool {brief(document['name'])}, with no parameters")
        return {key: step(key) for key in keys}
    keys = _holding(document, _FORMATS)
    others = {key: value for key, value in document.items() if key not in keys and not is_vendors(key)}
    alone = others.keys() <= _BESIDE_FORMAT and not any(map(is_typed, others.values()))
    if len(keys) != 1 or not (alone or keys == ["response_format"]):
        return {}
    inner = document[keys[0]]
    if keys[0] in _ALSO_FIELDS and not (_wrapped(inner) or _is_record(inner)):
        return {}
    return {keys[0]: step(keys[0])}


def _holding(document: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if isinstance(document.get(key), dict)]


def _collected(document: Any) -> dict[str, str]:
    """Among definitions, in a list of tools, or under the names of types."""
    tools, at = (document.get("tools"), "/tools") if isinstance(document, dict) else (document, "")
    if isinstance(tools, list) and tools and all(map(_wrapped, tools)):
        return {_tool_name(tool) or str(index): f"{at}/{index}" for index, tool in enumerate(tools)}
    if not isinstance(document, dict):
        return {}
    found = {name: path + step(name) for path in _COLLECTIONS for name in _schemas_at(document, path)}
    if found or not all(name[:1].isupper() and _is_record(part) for name, part in document.items()):
        return found
    return {name: step(name) for name in document}


def _schemas_at(document: dict[str, Any], path: str) -> list[str]:
    try:
        return [name for name, part in part_at(document, steps_of(path)).items() if isinstance(part, dict)]
    except (LookupError, TypeError, ValueError, AttributeError):
        return []


def _tool_name(tool: dict[str, Any]) -> str:
    inner = next((tool[key] for key in _holding(tool, ("function", "toolSpec"))), tool)
    return str(inner.get("name", ""))


def _is_record(part: Any) -> bool:
    return is_typed(part) and isinstance(part.get("properties"), dict)


def _described(schema: JsonSchema, wrapper: Any) -> JsonSchema:
    """A format's or a tool's description is meant for the model, which is shown the schema."""
    description = wrapper.get("description") if _wrapped(wrapper) else None
    if description and isinstance(description, str) and isinstance(schema, dict):
        return {"description": description} | schema
    return schema


def _constrains(part: Any) -> bool:
    """Whether it is a schema that asks for something. A record may have keys such as `type` or `items` too."""
    if not isinstance(part, dict):
        return False
    if is_typed(part):
        return True
    found = intents(part)
    meant = {keyword: value for keyword, value, _ in found.values()}
    if meant and "json-schema.org" in str(part.get("$schema")):
        return True
    if isinstance(properties := meant.get("properties"), dict) and any(map(_is_property, properties.values())):
        return True
    if any(key not in found and not _is_annotation(key, value) for key, value in part.items()):
        return any(misspelt for *_, misspelt in found.values())
    if len(part) > 1 and not is_known(meant.get("format")):
        meant.pop("format", None)
    if isinstance(meant.get("required"), bool):
        del meant["required"]
    items = meant.pop("items", [])
    members = items if isinstance(items, list) else [items]
    return bool(meant) or any(isinstance(each, bool) or each == {} or _constrains(each) for each in members)


def _is_property(part: Any) -> bool:
    return _constrains(part) or (isinstance(part, dict) and only_annotates(part))


def _is_annotation(key: str, value: Any) -> bool:
    if key in ("title", "description", "id"):
        return isinstance(value, str | None)
    return key in ANNOTATIONS or is_vendors(key) or (value is None and key in FORMS)


def _says_anything_fits(document: dict[str, Any]) -> bool:
    return only_annotates(document) and (declares_draft(document) or document.keys() == {"description"})


def _several(document: Any, held: dict[str, str]) -> InvalidSchema:
    names = ", ".join(map(brief, list(held)[:_NAMES_SHOWN])) + ", …" * (len(held) > _NAMES_SHOWN)
    kind = "an OpenAPI document, which" if _is_openapi(document) else "no single schema: it"
    remedy = (
        f"give one of them, or choose it after the file's name, as in FILE#{display_path(next(iter(held.values())))}"
    )
    return InvalidSchema(f"this is {kind} holds {len(held)} schemas ({names}); {remedy}")


def _is_openapi(document: Any) -> bool:
    return isinstance(document, dict) and not document.keys().isdisjoint(("openapi", "swagger"))


def _what_it_is(document: Any) -> str:
    if not isinstance(document, dict):
        return f"it must be a JSON object, not {brief(document)}"
    if _is_openapi(document):
        return "it is an OpenAPI document with no named schemas; choose one by its JSON Pointer, as in FILE#/paths/…"
    if only_annotates(document):
        return f'{brief(document)} asks for nothing; give it a "type", or write {{}} to allow any value'
    key, value = next(((k, v) for k, v in document.items() if not k.startswith("$")), next(iter(document.items())))
    if sum(map(is_typed, document.values())) * 2 >= len(document):
        return 'it is a bare map of properties; write {"type": "object", "properties": {…}, "required": […]} around it'
    like = f'{{"type": "object", "properties": {{{brief(key)}: {{"type": "{_type_of(value)}"}}, …}}}}'
    return f"it looks like a sample of the data, and would allow anything; describe its fields, as in {like}"


def _type_of(value: Any) -> str:
    return {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}.get(type(value), "string")


def read_file(source: str | os.PathLike[str]) -> JsonSchema:
    given = os.fspath(source)
    name = " ".join(f"{given:.200}".split())
    file, fragment = _split(given)
    try:
        document = parse_file(Path(os.path.expanduser(file)))  # noqa: PTH111 - Path's raises for an unknown user
        return chosen(document, _pointer(document, fragment)) if fragment else schema_in(document)
    except OSError as error:
        hint = " (a string names a file: parse JSON text first)" if name.startswith("{") else ""
        raise SchemaError(f"cannot read the schema {name}: {error.strerror}{hint}") from error
    except SchemaError as error:
        raise SchemaError(f"{name}: {str(error).replace(' FILE#', f' {file:.200}#')}", error.path) from error
    except RecursionError as error:
        raise SchemaError(f"the schema {name} is nested too deeply") from error
    except ValueError as error:
        raise SchemaError(f"the schema {name} {error}") from error


def _split(given: str) -> tuple[str, str]:
    """A file or a folder may have a `#` in its own name."""
    ends = [len(given), *(at for at, letter in enumerate(given) if letter == "#")]
    end = next((at for at in ends if os.path.isfile(os.path.expanduser(given[:at]))), len(given))  # noqa: PTH111, PTH113
    return given[:end], given[end + 1 :].replace(os.sep, "/")


def parse_file(file: Path) -> Any:
    """Raises ValueError with the rest of a sentence about the file."""
    data, suffix = file.read_bytes(), file.suffix.lower()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError("is not UTF-8 text: save it as UTF-8") from error
    if fenced := _FENCED.fullmatch(text.rstrip()):
        text = _blank(fenced[1]) + fenced[2]
    if not text.strip():
        raise ValueError("is empty")
    if suffix not in (".yaml", ".yml"):
        try:
            return json.loads(_strict(text), object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            if suffix == ".json" or error.doc.lstrip().startswith(("{", "[")):
                raise ValueError(f"is not JSON: {error}") from error
    from rabbet._schemas.graph.yaml_loader import parse_yaml  # PyYAML is slow to import

    return parse_yaml(text)


def _strict(text: str) -> str:
    """Without the comments and trailing commas that editors allow in JSON."""
    for extra in (_COMMENT, _LAST_COMMA):
        text = re.sub(f"({_STRING})|{extra}", lambda found: found[1] or _blank(found[0]), text, flags=re.DOTALL)
    return text


def _blank(text: str) -> str:
    """So that errors name the right line and column."""
    return re.sub(".", " ", text)


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in members:
        if found.setdefault(key, value) != value:
            raise ValueError(f"has the key {brief(key)} twice in one object, so one would be lost")
    return found


def _pointer(document: Any, fragment: str) -> str:
    """A fragment is a JSON Pointer, or a schema's or a tool's name."""
    fragment = unquote(fragment)
    if "/" not in fragment:
        named = choices(document)
        if fragment not in named:
            raise SchemaError(f"the file has no schema named {brief(fragment)}{suggestion(fragment, named)}")
        return named[fragment]
    path, part = "/" + fragment.removeprefix("/"), document
    for name in steps_of(path):
        members = {str(at): each for at, each in enumerate(part)} if isinstance(part, list) else part
        if not isinstance(members, dict) or name not in members:
            hint = suggestion(name, members) if isinstance(members, dict) else ""
            raise SchemaError(f"the file has no {brief(name)} there{hint}")
        part = members[name]
    return path
