"""JSON values in a form that Python compares as JSON Schema does, and the keywords that judge a scalar."""

import operator
from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import Any

from rabbet._schemas.formats import is_format, matches
from rabbet._schemas.graph.node import QUOTE
from rabbet._schemas.shapes import Kind

KINDS: dict[type, Kind] = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
}


class Invented(str):
    """A string that is no passage of the user's text."""


def kind_of(value: object) -> Kind:
    return KINDS.get(type(value), "null")


def comparable(value: Any) -> Hashable:
    """Hashable, with 1 equal to 1.0 but not to true, and no order among keys."""
    if isinstance(value, dict):
        return frozenset((key, comparable(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, bool):
        return b"true" if value else b"false"
    scalar: Hashable = Fraction(repr(value)) if isinstance(value, float) else value
    return scalar


def _bound(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """A schema's 0.1 is the decimal that it spells."""
    return lambda number, bound: compare(number, comparable(bound))


# For each keyword: the kind of value that it is about, and its test of (value, argument).
SCALAR_TESTS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "minimum": ("number", _bound(operator.ge)),
    "maximum": ("number", _bound(operator.le)),
    "exclusiveMinimum": ("number", _bound(operator.gt)),
    "exclusiveMaximum": ("number", _bound(operator.lt)),
    "multipleOf": ("number", _bound(lambda number, step: number % step == 0)),
    "minLength": ("string", lambda text, least: len(text) >= least),
    "maxLength": ("string", lambda text, most: len(text) <= most),
    "pattern": ("string", lambda text, pattern: matches(pattern, text)),
    "format": ("string", lambda text, name: is_format(name, text)),
    QUOTE: ("string", lambda text, _: not isinstance(text, Invented)),
}
