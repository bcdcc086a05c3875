"""Finds what a template leaves out of a tool's schema, by rendering variants of that schema.

Names, texts and numbers get marks of their own, to look for in the output. What cannot carry a mark, such as a type or
`required`, is changed in all like places at once, to see whether the output changes.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from rabbet._templates.variables import Json

Path = tuple[str | int, ...]

_NAMED = {"properties", "patternProperties", "dependentSchemas"}
_DEFINITIONS = {"$defs", "definitions"}
_UNMARKED = {"type", "required", "$ref"}  # templates act on their values
_NESTED = {"items", "additionalProperties"}
_ALTERNATIVES = {"anyOf", "oneOf", "allOf", "prefixItems"}
_IDLE = {"title", "$schema", "$id", "$comment"}  # they tell a model nothing
_MARK = re.compile(r"7391\d{5}5")
_WORD = re.compile(r"\w+")


def omitted(schema: Json, usual: str, render: Callable[[Json], str]) -> Json:
    """The schema, less all that `render` shows of it. `usual` is what that gives for the schema itself."""
    if any(
        _squeezed(spelling) in _squeezed(usual) for spelling in (json.dumps(schema, ensure_ascii=False), repr(schema))
    ):
        return {}
    facts = _Facts()
    marked = render(facts.marked(schema, (), ()))
    shown = set(_MARK.findall(marked))
    missing = {path for mark, path in facts.marks.items() if mark not in shown} | facts.forbidden
    # Some templates drop a property for its very name, such as "description", and its mark has hidden that.
    lost = Counter(_WORD.findall(_MARK.sub("", marked))) - Counter(_WORD.findall(usual))
    missing.update(path for path in facts.names if path[-1] in lost)
    for paths in facts.unmarked.values():
        if render(_changed(schema, paths)) == usual:
            missing.update(paths)
    rest: Json = _only(schema, (), missing, {path[:size] for path in missing for size in range(len(path))})
    return rest


class _Facts:
    def __init__(self) -> None:
        self.marks: dict[str, Path] = {}
        self.names: list[Path] = []
        self.forbidden: set[Path] = set()  # the schema `false`, which templates that spell types show as any value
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
        if _says_nothing(key, value, path):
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


def _says_nothing(key: str, value: Any, path: Path) -> bool:
    """Arguments are always an object, and get no other keys unless the schema asks for them."""
    usual = (key == "additionalProperties" and value is False) or (path == ("type",) and value == "object")
    return key in _IDLE or usual or (value in ("", [], {}) and key not in ("const", "default"))


def _changed(schema: Json, paths: list[Path]) -> Json:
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
    """A list stays whole, since its items are told apart by position."""
    if path in missing or isinstance(node, list):
        return node
    kept = (key for key in node if (*path, key) in missing or (*path, key) in above)
    return {key: _only(node[key], (*path, key), missing, above) for key in kept}


def _squeezed(text: str) -> str:
    return "".join(text.split())
