"""Tells a mistake in a schema from what is only beyond rabbet, which a tool that is not strict can do without."""

import json
from typing import Any

from rabbet._core.errors import SchemaError


class InvalidSchema(SchemaError):
    """Its author has to mend it."""


def brief(value: Any) -> str:
    """As JSON for a message: short, on one line, and harmless in a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    text = text if text.isprintable() else json.dumps(value)
    return text if len(text) <= 80 else f"{text[:79]}…"


def shown(path: str) -> str:
    """A JSON Pointer for a message."""
    return (path or "/") if path.isprintable() else json.dumps(path)
