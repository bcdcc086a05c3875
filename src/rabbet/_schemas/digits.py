"""Numbers keep the digits that the model wrote, wherever a float would lose some."""

import json
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

from rabbet._schemas.formats import matches
from rabbet._schemas.graph.node import Node, in_place, reachable
from rabbet._schemas.python_types.checks import checked_kind
from rabbet._schemas.validator import graph_validator

_Applied = list[tuple[Node, bool]]  # a value's nodes, and whether each holds whichever branches of unions are meant
_TYPES = {dict: {"object"}, list: {"array"}, Decimal: {"number", "integer"}}


@dataclass(frozen=True, slots=True)
class Written:
    """A JSON number with a fraction or an exponent, as its text."""

    text: str


def exact_value(text: str) -> Any:
    """For the validator, which takes a `Decimal` as it is."""
    return json.loads(text, parse_float=_decimal)


def with_digits(value: Any, text: str) -> Any:
    """The value, with each float as it is `Written` at the same place in the JSON text."""

    def merged(part: Any, written: Any) -> Any:
        match part, written:
            case float(), Written(digits) if float(digits) == part:
                return written
            case dict(), dict():
                return {key: merged(member, written.get(key)) for key, member in part.items()}
            case list(), list() if len(part) == len(written):
                return list(map(merged, part, written))
        return part

    try:
        return merged(value, json.loads(text, parse_float=Written))
    except (ValueError, RecursionError):
        return value


def dumps(value: Any, **options: Any) -> str:
    """`json.dumps` cannot be given a number's text, so each goes through it as a marked string."""
    mark = secrets.token_hex(8)

    def marked(number: Written | Decimal) -> str:
        return mark + (str(number) if isinstance(number, Decimal) else number.text)

    first, *rest = json.dumps(value, default=marked, **options).split(f'"{mark}')
    return first + "".join(part.replace('"', "", 1) for part in rest)


class Numbers:
    """Reads JSON by a schema: `1e3` is an `int` where it says integer, and a `Decimal` never is a float."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._validator = cache(graph_validator)

    def plain(self, text: str) -> Any:
        return self._read(text, quoting=False)

    def for_type(self, text: str) -> str:
        """Pydantic's parser makes floats too, so it is given the digits of decimals as strings."""
        return json.dumps(self._read(text, quoting=True))

    def _read(self, text: str, *, quoting: bool) -> Any:
        whole = [json.loads(text)]
        waiting: list[tuple[Any, Any, Any, _Applied]] = [(whole, 0, exact_value(text), [(self._root, True)])]
        while waiting:
            container, place, exact, nodes = waiting.pop()
            if isinstance(exact, Decimal):
                container[place] = self._number(exact, nodes, quoting)
            elif isinstance(exact, dict | list):
                members = exact.items() if isinstance(exact, dict) else enumerate(exact)
                unsettled = [(step, member) for step, member in members if type(member) in _TYPES]
                applied = self._applied(nodes, exact) if unsettled else {}
                for step, member in unsettled:
                    if inner := [(part, sure) for node, sure in applied.items() for part in _below(node, step)]:
                        waiting.append((container[place], step, member, inner))
        return whole[0]

    def _number(self, number: Decimal, nodes: _Applied, quoting: bool) -> int | float | str:
        if number == number.to_integral_value():
            applied = self._applied(nodes, number)
            integral = [sure for node, sure in applied.items() if _wants_integer(node, number)]
            if any(integral) or (integral and not any("number" in node.keywords.get("type", ()) for node in applied)):
                return int(number)
        if quoting:
            near = reachable(dict(nodes), in_place)
            takers = [node for node in near if {"number", "string"}.intersection(node.keywords.get("type", ()))]
            wanted = [checked_kind(node.keywords.get("format", "")) in ("decimal", "fraction") for node in takers]
            # In a union with `str` or `float`, quotes could change the branch: worth it only to save the value.
            if any(wanted) and (all(wanted) or Decimal(repr(float(number))) != number):
                return str(number)
        return float(number)

    def _applied(self, nodes: _Applied, value: Any) -> dict[Node, bool]:
        applied: dict[Node, bool] = {}
        waiting = list(nodes)
        while waiting:
            node, sure = waiting.pop()
            if node not in applied or sure > applied[node]:
                applied[node] = sure
                waiting += [(part, sure and alone) for part, alone in self._branches(node, value)]
        return applied

    def _branches(self, node: Node, value: Any) -> Iterator[tuple[Node, bool]]:
        words = node.keywords
        yield from ((part, True) for part in words.get("allOf", ()))
        for union in filter(None, (words.get("anyOf"), words.get("oneOf"))):
            kinds = _TYPES[type(value)]
            left = [part for part in union if kinds.intersection(part.keywords.get("type", kinds))]
            if len(left) > 1:
                left = [part for part in left if self._validator(part).is_valid(value)] or left
            yield from ((part, len(left) == 1) for part in left)
        if "if" in words and (outcome := "then" if self._validator(words["if"]).is_valid(value) else "else") in words:
            yield words[outcome], True
        if isinstance(value, dict):
            yield from ((part, True) for key, part in words.get("dependentSchemas", {}).items() if key in value)


def _decimal(text: str) -> Decimal:
    """The validator writes a number out in full, so it gets none beyond Python's own limit for an integer."""
    with suppress(InvalidOperation):
        if abs((number := Decimal(text)).adjusted()) < sys.int_info.default_max_str_digits:
            return number
    raise ValueError("a number has too many digits")


def _below(node: Node, step: str | int) -> list[Node]:
    words = node.keywords
    if isinstance(step, int):
        found, rest = words.get("prefixItems", [])[step : step + 1], "items"
    else:
        found = [part for pattern, part in words.get("patternProperties", {}).items() if matches(pattern, step)]
        found += [words["properties"][step]] if step in words.get("properties", ()) else []
        rest = "additionalProperties"
    return found or ([words[rest]] if rest in words else [])


def _wants_integer(node: Node, number: Decimal) -> bool:
    types = node.keywords.get("type", ())
    listed = any(type(value) is int and value == number for value in node.keywords.get("enum", ()))
    return listed or ("integer" in types and "number" not in types)
