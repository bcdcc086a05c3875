"""Reads a schema from a JSON or YAML file, or from the part of one that is named after a `#`."""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rabbet._core.errors import SchemaError
from rabbet._json.pointers import steps_of
from rabbet._schemas.documents import choices, chosen, schema_in
from rabbet._schemas.errors import brief
from rabbet._schemas.mistakes import suggestion
from rabbet._schemas.sources import JsonSchema

_FENCED = re.compile(r"(\s*```\w*)(.*)```", re.DOTALL)  # as copied from Markdown
_STRING, _COMMENT, _LAST_COMMA = r'"(?:[^"\\]|\\.)*+"?', r"//[^\n]*|/\*.*?\*/", r",(?=\s*[]}])"


def read_file(source: str | os.PathLike[str]) -> JsonSchema:
    given = os.fspath(source)
    name = " ".join(f"{given:.200}".split())
    file, fragment = _split(given)
    try:
        document = _parsed(Path(os.path.expanduser(file)))  # noqa: PTH111 - Path's raises for an unknown user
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


def _parsed(file: Path) -> Any:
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
    from rabbet._schemas.yaml_text import parse_yaml  # PyYAML is slow to import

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
    pointer, part = "/" + fragment.removeprefix("/"), document
    for name in steps_of(pointer):
        members = {str(at): each for at, each in enumerate(part)} if isinstance(part, list) else part
        if not isinstance(members, dict) or name not in members:
            hint = suggestion(name, members) if isinstance(members, dict) else ""
            raise SchemaError(f"the file has no {brief(name)} there{hint}")
        part = members[name]
    return pointer
