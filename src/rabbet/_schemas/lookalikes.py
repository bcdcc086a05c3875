"""Finds what looks like a constraint in a schema, and is none."""

import difflib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rabbet._schemas.formats import FORMATS
from rabbet._schemas.node import Node
from rabbet._schemas.normalise import LISTED, NAMED, ONE
from rabbet._schemas.pointers import step
from rabbet._schemas.references import Document

# What a keyword may have become in the graph.
_BECOMES = {
    "$ref": {"allOf"},
    "const": {"enum"},
    "items": {"prefixItems"},
    "additionalItems": {"prefixItems"},
    "dependencies": {"dependentRequired", "dependentSchemas"},
    "minimum": {"exclusiveMinimum"},
    "maximum": {"exclusiveMaximum"},
    "exclusiveMinimum": {"minimum"},
    "exclusiveMaximum": {"maximum"},
}
_CONSTRAINTS = {
    *ONE, *LISTED, *NAMED, *_BECOMES,
    *(end + what for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties")),
    "type", "enum", "required", "pattern", "format", "multipleOf", "uniqueItems", "dependentRequired",
}  # fmt: skip
_BY_LETTERS = {keyword.lower(): keyword for keyword in sorted(_CONSTRAINTS)}
_BY_LETTERS |= {"min": "minimum", "max": "maximum", "regex": "pattern", "choices": "enum", "nullable": "type"}
_ANNOTATIONS = {"title", "description", "default", "examples", "definitions", "deprecated", "$defs", "$id", "id"}


def nodes(root: Node) -> list[Node]:
    """Every subschema that is in use."""
    found, seen = [root], {root}
    for node in found:
        for keyword, value in node.keywords.items():
            below = value.values() if keyword in NAMED else value if keyword in LISTED else [value] * (keyword in ONE)
            fresh = [child for child in dict.fromkeys(below) if child not in seen]
            seen.update(fresh)
            found += fresh
    return found


def lookalikes(schema: Any, root: Node) -> dict[str, str]:
    """By JSON Pointer, why each has no effect."""
    places, read = Document(schema).places, dict[str, set[str]]()
    for node in nodes(root):
        read.setdefault(node.path, set()).update(node.keywords)
    return {
        path + step(keyword): why
        for path, keywords in read.items()
        if path in places
        for keyword, why in _ignored(places[path].schema, keywords)
    }


def _ignored(given: dict[str, Any], read: set[str]) -> Iterator[tuple[str, str]]:
    for keyword, value in given.items():
        if read & {keyword, *_BECOMES.get(keyword, ())} or keyword in _ANNOTATIONS or value == {}:
            continue
        if keyword == "format" and not (isinstance(value, str) and value in FORMATS):
            meant = difflib.get_close_matches(str(value)[:40].lower(), FORMATS, 1, 0.8)
            yield keyword, f"{value!r:.80} is no standard format" + "".join(f"; did you mean {m!r}?" for m in meant)
        elif keyword == "required" and isinstance(value, bool):
            yield keyword, "list the key in the object's own 'required'"
        elif keyword in _CONSTRAINTS:
            yield keyword, f"this draft ignores it {'beside $ref' if '$ref' in given else 'here'}"
        elif similar := _similar(keyword[:40]):
            yield keyword, f"no such keyword; did you mean {similar!r}?"


@lru_cache(maxsize=1024)
def _similar(keyword: str) -> str | None:
    letters = keyword.lower().replace("_", "").replace("-", "")
    close = [] if keyword.startswith("x-") else difflib.get_close_matches(letters, _BY_LETTERS, 1, 0.75)
    return _BY_LETTERS[close[0]] if close else None
