"""Parsed JSON values: their kinds, and their equality as JSON Schema defines it."""

from collections.abc import Hashable
from fractions import Fraction
from typing import Any, Literal

Kind = Literal["string", "number", "boolean", "null", "array", "object"]

_KINDS: dict[type, Kind] = {
    dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean",
}  # fmt: skip


def kind_of(value: object) -> Kind:
    return _KINDS.get(type(value), "null")


def comparable(value: Any) -> Hashable:
    """A hashable form in which 1 equals 1.0 but not true, 0.1 is exact, and keys have no order."""
    if isinstance(value, dict):
        return frozenset((key, comparable(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, bool):
        return b"true" if value else b"false"
    scalar: Hashable = Fraction(repr(value)) if isinstance(value, float) else value
    return scalar
