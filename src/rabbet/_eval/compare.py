"""Compares a reply's value with the expected one, field by field."""

import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from itertools import zip_longest
from typing import Any, Literal

from rabbet._batch.fields import Each, Field, Shape, kind_of
from rabbet._eval.values import is_empty, members
from rabbet._json.pointers import step

Outcome = Literal["right", "wrong", "missing", "invented"]
_DECIMAL = re.compile(r"[+-]?(0|[1-9]\d*)(\.\d*)?([eE][+-]?\d{1,4})?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Check:
    """Of a place where at least one of the two has a value."""

    field: Field
    pointer: str  # into the reply; for an item that it lacks, the array's and "/-"
    outcome: Outcome
    expected: Any
    got: Any


@dataclass(frozen=True)
class Rules:
    match_case: bool
    in_order: bool
    unscored: set[Field]


class Comparison:
    """`items` counts the items of each array and the entries of each map, those that are paired once."""

    def __init__(self, expected: Any, got: Any, shape: Shape, rules: Rules) -> None:
        self._rules = rules
        self.checks: list[Check] = []
        self.items: Counter[Field] = Counter()
        self._compare(expected, got, shape, (), "")

    def _compare(self, expected: Any, got: Any, shape: Shape, field: Field, pointer: str) -> None:
        if field in self._rules.unscored:
            return
        sides = [_with_defaults(side, shape) for side in (expected, got)]
        kinds = {kind_of(side) for side in sides if isinstance(side, dict) or not is_empty(side)}
        if kinds not in ({"object"}, {"array"}):
            self._compare_leaf(expected, got, shape, field, pointer)
            return
        wanted, given = (dict(members(side)) if kind_of(side) in kinds else {} for side in sides)
        for wanted_key, given_key in self._pairs(wanted, given, shape, field):
            key = wanted_key if given_key is None else given_key
            below, checked = shape.step(key), len(self.checks)
            pair = wanted.get(wanted_key), given.get(given_key)
            self._compare(*pair, shape.child(below), (*field, below), pointer + step("-" if given_key is None else key))
            if isinstance(below, Each) and len(self.checks) > checked:
                self.items[*field, below] += 1

    def _compare_leaf(self, expected: Any, got: Any, shape: Shape, field: Field, pointer: str) -> None:
        expected, got = (None if is_empty(side) else side for side in (expected, got))
        if expected is None and got is None:
            return
        outcome: Outcome = "missing" if got is None else "invented" if expected is None else "wrong"
        if outcome == "wrong" and self._canonical(expected, shape) == self._canonical(got, shape):
            outcome = "right"
        self.checks.append(Check(field, pointer, outcome, expected, got))

    def _pairs(self, wanted: dict[Any, Any], given: dict[Any, Any], shape: Shape, field: Field) -> list[Any]:
        """The keys or indexes that are compared with each other."""
        unordered = [[key for key in side if shape.step(key) is Each.ITEM] for side in (wanted, given)]
        if self._rules.in_order or not any(unordered):
            return [(key, key) for key in wanted | given]
        fixed = [(key, key) for key in wanted | given if shape.step(key) is not Each.ITEM]
        item, below = shape.child(Each.ITEM), (*field, Each.ITEM)
        leaves = (
            {key: found for key in keys if (found := frozenset(self._leaves(side[key], item, below)))}
            for keys, side in zip(unordered, (wanted, given), strict=True)
        )
        return [*fixed, *_align(*leaves)]

    def _leaves(self, value: Any, shape: Shape, field: Field, keys: tuple[str, ...] = ()) -> Iterator[Hashable]:
        if field in self._rules.unscored:
            return
        if not isinstance(value, dict | list) and not is_empty(value):
            yield field, keys, self._canonical(value, shape)
        for key, member in members(_with_defaults(value, shape)):
            below = shape.step(key)
            inner = (*keys, str(key)) if below is Each.KEY else keys
            yield from self._leaves(member, shape.child(below), (*field, below), inner)

    def _canonical(self, value: Any, shape: Shape) -> Hashable:
        """Equal for two values that count as the same."""
        if (kind := kind_of(value)) == "number":
            return kind, Decimal(str(value))  # a default may be a float, which counts as its digits
        if kind != "string":
            return kind, value if kind == "boolean" else None  # an array or object is here only opposite another kind
        text = " ".join(unicodedata.normalize("NFC", value).split())
        if shape.types & {"number", "integer"} and _DECIMAL.fullmatch(text):  # as a Decimal's schema has it
            return "number", Decimal(text)
        for name, moment in (("date-time", datetime), ("time", time)):
            with suppress(ValueError):
                if name in shape.formats:
                    return name, moment.fromisoformat(text.upper())
        case_matters = sum(isinstance(each, str) and each.casefold() == text.casefold() for each in shape.choices) > 1
        return kind, text if self._rules.match_case or case_matters else text.casefold()


def _with_defaults(value: Any, shape: Shape) -> Any:
    return shape.defaults | value if isinstance(value, dict) else value


def _align(
    wanted: dict[int, frozenset[Hashable]], given: dict[int, frozenset[Hashable]]
) -> list[tuple[int | None, int | None]]:
    """Pairs equal items, then those that share the most values, then the rest as they come."""
    equal: defaultdict[frozenset[Hashable], deque[int]] = defaultdict(deque)
    for index, leaves in given.items():
        equal[leaves].append(index)
    pairs = {index: equal[leaves].popleft() for index, leaves in wanted.items() if equal[leaves]}
    free = given.keys() - pairs.values()
    shared = [(len(wanted[one] & given[other]), one, other) for one in wanted.keys() - pairs for other in free]
    for count, one, other in sorted(shared, key=lambda each: (-each[0], each[1:])):
        if count and one not in pairs and other in free:
            pairs[one] = other
            free.remove(other)
    return [*sorted(pairs.items()), *zip_longest(sorted(wanted.keys() - pairs), sorted(free))]
