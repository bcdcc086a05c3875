"""The errors for what is wrong in a schema, each with a remedy where one is known."""

import difflib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rabbet._core.errors import SchemaError
from rabbet._core.misspellings import nearest
from rabbet._json.pointers import part_at, step, steps_of
from rabbet._schemas.graph.node import CONSTRAINTS, FORMS, TYPES

_UNBALANCED = ("unterminated", "missing )", "unbalanced")  # Python's words for what no dialect of regex takes


class InvalidSchema(SchemaError):
    """A mistake of the schema's author, as opposed to a valid schema that cannot be enforced."""


def brief(value: Any) -> str:
    """As JSON for a message: short, on one line, and harmless in a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    text = text if text.isprintable() else json.dumps(value)
    return text if len(text) <= 80 else f"{text[:79]}…"


def display_path(path: str) -> str:
    """A JSON Pointer for a message."""
    return (path or "/") if path.isprintable() else json.dumps(path)


def error_at(path: str, cause: str) -> SchemaError:
    return SchemaError(f"{cause} at {display_path(path)}", path)


def invalid(how: str, path: str, cause: str) -> InvalidSchema:
    return InvalidSchema(f"the schema is {how} at {display_path(path)}: {cause}", path)


def misspelt(path: str, key: str, value: Any, meant: str) -> InvalidSchema:
    what = f"{brief(value)} is no format" if key == "format" else f"{brief(key)} is no keyword"
    return invalid("misspelt", path + step(key), f"{what}; write {brief(meant)}")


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
    return invalid("malformed", path, f"{brief(value)} is not {expected}{remedy}")


def unreadable_pattern(path: str, pattern: str) -> SchemaError:
    """The pattern may be valid in another dialect of regex, unless its brackets do not match."""
    message = f"the schema is malformed at {display_path(path)}: {brief(pattern)} is not a regex"
    with suppress(RecursionError, OverflowError, ValueError):
        try:
            re.compile(re.sub(r"\[\^?\]", ".", pattern))  # JavaScript has the classes `[]` and `[^]`
        except re.error as error:
            if error.msg.startswith(_UNBALANCED):
                return InvalidSchema(f"{message}: {error}", path)
    return SchemaError(message, path)


def dangling(path: str, reference: str, document: Any) -> SchemaError:
    """A reference without a target. It is the author's mistake only if it misspells a part that is there."""
    start = f"the reference {reference!r:.200} at {display_path(path)}"
    if not reference.startswith("#"):
        return SchemaError(f"{start} is outside the schema, and is never fetched", path)
    with suppress(LookupError, TypeError, ValueError):
        *above, last = steps_of(reference)
        if isinstance(names := part_at(document, above), dict) and (meant := nearest(last, names)):
            return InvalidSchema(f"{start} leads nowhere; did you mean {brief(meant)}?", path)
    return SchemaError(f"{start} leads nowhere", path)


def suggestion(written: str, words: Iterable[str]) -> str:
    """A "did you mean" for the end of a message. The match may be loose, since there is an error anyway."""
    words = list(words)
    meant = nearest(written, words) or next(iter(difflib.get_close_matches(written[:100], words, 1, 0.7)), None)
    return f"; did you mean {brief(meant)}?" if meant else ""
