"""Limits on how numbers and keys are written, which hold under every schema."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any

from rabbet._schemas.formats import matches
from rabbet._schemas.guards.rules import walk
from rabbet._schemas.guards.values import SCALAR_TESTS
from rabbet._schemas.node import Node

INTEGER_DIGITS = 20  # of 2**64
FRACTION_DIGITS = 24  # the 17 that tell doubles apart, after some zeros
EXPONENT_DIGITS = 3
_NUMBER = re.compile(rb"-?(\d*)\.?(\d*)[eE]?[+-]?(\d*)")
_NUMERIC = ("enum", *(word for word, (kind, _) in SCALAR_TESTS.items() if kind == "number"))


class Spelling:
    """Looks into the schema only once it meets a long number or an oddly escaped key."""

    def __init__(self, root: Node) -> None:
        self._root = root

    def excess(self, number: bytes) -> int | None:
        """The index of the first digit that makes a number, whole or begun, too long or infinite."""
        if len(number) <= INTEGER_DIGITS and b"e" not in number and b"E" not in number:
            return None
        parts = _NUMBER.match(number)
        assert parts  # every part is optional
        for group, most in enumerate(self._most_digits, 1):
            if len(parts[group]) > most:
                return parts.start(group) + most
        ends = range(parts.start(3), parts.end(3)) if parts[3] else range(parts.start(2), parts.end(2))
        return next((end for end in ends if math.isinf(float(number[: end + 1]))), None)

    def disguises(self, written: bytes, key: str) -> bool:
        """Whether needless escapes hide a key from a grammar that has something to say about it."""
        if b"\\" not in written or written == json.dumps(key, ensure_ascii=False).encode():
            return False
        names, patterns = self._named_keys
        return key in names or any(matches(pattern, key) for pattern in patterns)

    @cached_property
    def _most_digits(self) -> tuple[int, int, int]:
        integer, fraction = INTEGER_DIGITS, FRACTION_DIGITS
        for node in walk(self._root):
            for number in _numbers([node.keywords.get(word) for word in _NUMERIC]):
                # One more than the schema spells, to get past an exclusive bound.
                integer = max(integer, number.adjusted() + 2)
                fraction = max(fraction, 1 - int(number.as_tuple().exponent))
        return integer, fraction, EXPONENT_DIGITS

    @cached_property
    def _named_keys(self) -> tuple[set[str], set[str]]:
        names: set[str] = set()
        patterns: set[str] = set()
        for node in walk(self._root):
            for word in ("properties", "required", "dependentRequired", "dependentSchemas"):
                names.update(node.keywords.get(word, ()))
            names.update(*node.keywords.get("dependentRequired", {}).values())
            patterns.update(node.keywords.get("patternProperties", ()))
            if "propertyNames" in node.keywords:
                patterns.add("")
        return names, patterns


def _numbers(value: Any) -> Iterator[Decimal]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _numbers(member)
    elif type(value) in (int, float):
        yield Decimal(str(value))
