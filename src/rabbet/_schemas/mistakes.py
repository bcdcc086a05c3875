"""The errors for what is wrong in a subschema, each with its remedy where one can be told."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rabbet._core.errors import SchemaError
from rabbet._core.misspellings import nearest
from rabbet._json.pointers import part_at, step, steps_of
from rabbet._schemas.errors import InvalidSchema, brief, shown
from rabbet._schemas.node import Node
from rabbet._schemas.vocabulary import CONSTRAINTS, FORMS, TYPES

_UNBALANCED = ("unterminated", "missing )", "unbalanced")  # Python's words for what no dialect of regex takes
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


def misspelt(path: str, key: str, value: Any, meant: str) -> InvalidSchema:
    path += step(key)
    what = f"{brief(value)} is no format" if key == "format" else f"{brief(key)} is no keyword"
    return InvalidSchema(f"the schema is misspelt at {shown(path)}: {what}; write {brief(meant)}", path)


def malformed(path: str, value: Any, keyword: str | None = None) -> InvalidSchema:
    """With no keyword, the value stands where a subschema should."""
    remedy = ""
    if keyword == "type":
        names = [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
        wrong = next((name for name in names if name not in TYPES), "")
        remedy = suggestion(wrong, TYPES) or f"; the types are {', '.join(TYPES)}"
    elif keyword is None and steps_of(path)[-2:-1] == ["properties"] and steps_of(path)[-1] in CONSTRAINTS:
        remedy = '; if it is meant as a keyword, move it out of "properties"'
    expected = FORMS[keyword][0] if keyword else "a schema"
    return InvalidSchema(f"the schema is malformed at {shown(path)}: {brief(value)} is not {expected}{remedy}", path)


def unreadable_pattern(path: str, pattern: str) -> SchemaError:
    """It may be sound in another dialect, unless its brackets do not match."""
    message = f"the schema is malformed at {shown(path)}: {brief(pattern)} is not a regex"
    with suppress(RecursionError, OverflowError, ValueError):
        try:
            re.compile(re.sub(r"\[\^?\]", ".", pattern))  # JavaScript has the classes `[]` and `[^]`
        except re.error as error:
            if error.msg.startswith(_UNBALANCED):
                return InvalidSchema(f"{message}: {error}", path)
    return SchemaError(message, path)


def dangling(path: str, reference: str, document: Any) -> SchemaError:
    """It is a mistake if it names a part that is there, but misspells it. Or else its target is kept elsewhere."""
    start = f"the reference {reference!r:.200} at {shown(path)}"
    if not reference.startswith("#"):
        return SchemaError(f"{start} is outside the schema, and is never fetched", path)
    with suppress(LookupError, TypeError, ValueError):
        *above, last = steps_of(reference)
        if isinstance(names := part_at(document, above), dict) and (meant := nearest(last, names)):
            return InvalidSchema(f"{start} leads nowhere; did you mean {brief(meant)}?", path)
    return SchemaError(f"{start} leads nowhere", path)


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


def suggestion(written: str, words: Iterable[str]) -> str:
    """For the end of a message. A guess will do, since something is wrong for certain."""
    words = list(words)
    meant = nearest(written, words) or next(iter(difflib.get_close_matches(written[:100], words, 1, 0.7)), None)
    return f"; did you mean {brief(meant)}?" if meant else ""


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
                path = f"{node.path}/required"
                cause = f"{brief(name)} is required, but is none of the properties; did you mean {brief(meant)}?"
                raise InvalidSchema(f"the schema is misspelt at {shown(path)}: {cause}", path)
