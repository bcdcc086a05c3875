"""Gets each tool's whole schema into the prompt, although many templates drop parts of one or fail on it."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from rabbet._core.errors import TemplateError
from rabbet._core.messages import Message
from rabbet._core.salt import current_salt
from rabbet._templates.escaping import Escaper
from rabbet._templates.template import PROBE_TIME, Json, RunTemplate, TemplateCapabilities, date_variables

Path = tuple[str | int, ...]

_NOTE = "The parameters also follow this schema:"
_MAX_NOTES = 4096
_NAMED = {"properties", "patternProperties", "dependentSchemas"}
_DEFINITIONS = {"$defs", "definitions"}
_UNMARKED = {"type", "required", "$ref"}  # templates act on their values
_NESTED = {"items", "additionalProperties"}
_ALTERNATIVES = {"anyOf", "oneOf", "allOf", "prefixItems"}
_UNINFORMATIVE = {"title", "$schema", "$id", "$comment"}  # they tell a model nothing
_MARK = re.compile(r"7391\d{5}5")
_WORD = re.compile(r"\w+")


class ToolSchemas:
    def __init__(self, run: RunTemplate, escaper: Escaper) -> None:
        self._run = run
        self._escaper = escaper
        self._notes: dict[bytes, tuple[str, bool]] = {}  # by a digest of the tool

    def adapt(self, given: Mapping[str, Any], capabilities: TemplateCapabilities, variables: Json) -> Json:
        """The tool, escaped. What the template drops of its schema, or fails on, is added to its description."""
        tool = self._escaper.escape_tool(given)
        key = hashlib.sha256(ascii((current_salt(), tool, variables)).encode()).digest()
        if (cached := self._notes.get(key)) is None:
            if len(self._notes) > _MAX_NOTES:
                self._notes.clear()
            cached = self._notes[key] = self._note(tool, capabilities, variables)
        note, fails = cached
        if fails:
            tool = _with_function(tool, parameters={"type": "object", "properties": {}})
        description = f"{tool['function'].get('description') or ''} {note}".lstrip()
        return _with_function(tool, description=description) if note else tool

    def _note(self, tool: Json, capabilities: TemplateCapabilities, variables: Json) -> tuple[str, bool]:
        """The text to add, and whether the template fails on the schema in any form."""
        settings = date_variables(PROBE_TIME) | variables | {"add_generation_prompt": True}

        def render(schema: Json) -> str:
            tools = [_with_function(tool, parameters=schema)]
            try:
                return self._run([Message("user", "?")], tools, capabilities, settings)
            except TemplateError:
                return ""

        schema = tool["function"].get("parameters") or {}
        usual = render(schema)
        rest = capabilities.shows_tools and (_omitted(schema, usual, render) if usual else schema)
        text = self._escaper.escape_text(f"{_NOTE} {json.dumps(rest, ensure_ascii=False)}") if rest else ""
        return text, not usual


def _with_function(tool: Json, **fields: Any) -> Json:
    return {**tool, "function": {**tool["function"], **fields}}


def with_optional_keys(tool: Json) -> Json:
    """The tool with the optional keys that some templates cannot do without."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": [], **(function.get("parameters") or {})}
    parameters |= _completed_children(parameters)
    return _with_function(tool, description=function.get("description") or "", parameters=parameters)


def _completed_schema(schema: Any) -> Json:
    schema = dict(schema) if isinstance(schema, Mapping) else {}
    given = schema.pop("type", [])
    # Templates that write types in another language know no null, and no object inside a union.
    kinds = [kind for kind in (given if isinstance(given, list) else [given]) if kind != "null"]
    if "object" in kinds:
        schema = {"type": "object", "additionalProperties": {}, **schema}
    elif kinds:
        schema = {"type": kinds[0] if len(kinds) == 1 else kinds, **schema}
    if "default" in schema and ("enum" in schema or "oneOf" in schema) and not isinstance(schema["default"], str):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return {**schema, "description": schema.get("description") or "", **_completed_children(schema)}


def _completed_children(schema: Json) -> Json:
    children: Json = {key: _completed_schema(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if isinstance(properties := schema.get("properties"), Mapping):
        children["properties"] = {name: _completed_schema(child) for name, child in properties.items()}
    return children


def _omitted(schema: Json, usual: str, render: Callable[[Json], str]) -> Json:
    """The schema, less all that `render` shows of it. `usual` is what that gives for the schema itself.

    Names, texts and numbers get unique marks, to look for in the output. What cannot carry a mark, such as a type or
    `required`, is changed in all like places at once, to see whether the output changes.
    """
    if any(_squeezed(text) in _squeezed(usual) for text in (json.dumps(schema, ensure_ascii=False), repr(schema))):
        return {}
    marker = _Marker()
    marked = render(marker.marked(schema, (), ()))
    shown = set(_MARK.findall(marked))
    missing = {path for mark, path in marker.marks.items() if mark not in shown} | marker.forbidden
    # Some templates drop a property for its very name, such as "description", and its mark has hidden that.
    lost = Counter(_WORD.findall(_MARK.sub("", marked))) - Counter(_WORD.findall(usual))
    missing.update(path for path in marker.names if path[-1] in lost)
    for paths in marker.unmarked.values():
        if render(_changed(schema, paths)) == usual:
            missing.update(paths)
    rest: Json = _only(schema, (), missing, {path[:size] for path in missing for size in range(len(path))})
    return rest


class _Marker:
    """Copies a schema with a unique mark on each name, text and number, and records where each mark stands."""

    def __init__(self) -> None:
        self.marks: dict[str, Path] = {}
        self.names: list[Path] = []
        self.forbidden: set[Path] = set()  # the schema `false`, which templates that write types show as any value
        self.unmarked: defaultdict[tuple[str, ...], list[Path]] = defaultdict(list)  # by the kind of place

    def marked(self, node: Any, path: Path, place: tuple[str, ...]) -> Any:
        if node is False:
            self.forbidden.add(path)
        if not isinstance(node, Mapping):
            return node
        place = (*place, str(node.get("type")))
        copy = {key: self._keyword(key, value, (*path, key), (*place, key)) for key, value in node.items()}
        if isinstance(node.get("properties"), Mapping) and isinstance(node.get("required"), list):
            names = dict(zip(node["properties"], copy["properties"], strict=True))
            copy["required"] = [names.get(str(name), name) for name in node["required"]]
        return copy

    def _keyword(self, key: str, value: Any, path: Path, place: tuple[str, ...]) -> Any:
        if _is_redundant(key, value, path):
            return value
        if key in _DEFINITIONS and isinstance(value, Mapping):
            return {name: self.marked(child, (*path, name), place) for name, child in value.items()}
        if key in _NAMED and isinstance(value, Mapping):
            self.names += [(*path, name) for name in value]
            return {n + self._mark((*path, n)): self.marked(child, (*path, n), place) for n, child in value.items()}
        if key in _NESTED and (isinstance(value, Mapping) or value is False):
            return self.marked(value, path, place)
        if key in _ALTERNATIVES and isinstance(value, list):
            return [self.marked(child, (*path, index), place) for index, child in enumerate(value)]
        before = len(self.marks)
        copy = value if key in _UNMARKED else self._value(value, path)
        if len(self.marks) == before:
            self.unmarked[place].append(path)
        return copy

    def _value(self, value: Any, path: Path) -> Any:
        if isinstance(value, Mapping):
            return {key: self._value(item, path) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, path) for item in value]
        if isinstance(value, str):
            return value + self._mark(path)
        return int(self._mark(path)) if type(value) in (int, float) else value

    def _mark(self, path: Path) -> str:
        self.marks[mark := f"7391{len(self.marks):05}5"] = path
        return mark


def _is_redundant(key: str, value: Any, path: Path) -> bool:
    """Arguments are always an object, and get no other keys unless the schema asks for them."""
    usual = (key == "additionalProperties" and value is False) or (path == ("type",) and value == "object")
    return key in _UNINFORMATIVE or usual or (value in ("", [], {}) and key not in ("const", "default"))


def _changed(schema: Json, paths: list[Path]) -> Json:
    """A copy in which the keyword at each path is altered or removed."""
    copy: Json = json.loads(json.dumps(schema))
    for *steps, key in paths:
        node: Any = copy
        for step in steps:
            node = node[step]
        if key == "type" and (other := _nearest_type(node)):
            node[key] = other
        else:
            del node[key]
    return copy


def _nearest_type(node: Json) -> str | list[str] | None:
    """A template may show the broad type and not the fine point, or tell a container by its contents."""
    if isinstance(kind := node["type"], list):
        return [each for each in kind if each != "null"] if "null" in kind else None
    return "number" if kind == "integer" else "string" if node.keys() & {"properties", "items"} else None


def _only(node: Any, path: Path, missing: set[Path], above: set[Path]) -> Any:
    """Only the `missing` parts. A list stays whole, since its items are told apart by position."""
    if path in missing or isinstance(node, list):
        return node
    kept = (key for key in node if (*path, key) in missing or (*path, key) in above)
    return {key: _only(node[key], (*path, key), missing, above) for key in kept}


def _squeezed(text: str) -> str:
    return "".join(text.split())
