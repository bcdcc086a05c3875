"""Finds where each string and number of a part's value stands in the document.

Place is what tells a record that two parts have both read from one that the document really has twice.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any

from rabbet._documents.document import Document, Span
from rabbet._documents.schemas import Rules
from rabbet._schemas.digits import Written
from rabbet._schemas.quotes.folding import is_wide
from rabbet._schemas.quotes.passages import Passages

_NUMBER = re.compile(r"\d+(?:[.,'\xa0\u202f]\d+)*")
_NUMERIC = re.compile(r"-?\d{1,40}(\.\d{1,40})?")  # as a `Decimal` may be written, in a string


@dataclass
class Reading:
    """A value as one part gave it."""

    value: Any
    part: Span
    span: Span | None = None


@dataclass
class Leaf:
    """A place in the value that is not merged member by member, with what each part gave for it."""

    readings: list[Reading]


Tree = Leaf | dict[str, "Tree"] | list["Tree"] | None


def tree_of(value: Any, rules: Rules, part: Span) -> Tree:
    if isinstance(value, dict):
        return {key: tree_of(member, rules.member(key), part) for key, member in value.items()}
    if isinstance(value, list) and not rules.is_tuple:
        return [tree_of(item, rules.item, part) for item in value]
    return None if value is None else Leaf([Reading(value, part)])


def readings_of(tree: Tree, *, in_lists: bool = True) -> Iterator[Reading]:
    if isinstance(tree, Leaf):
        yield from tree.readings
    elif isinstance(tree, dict) or (tree and in_lists):
        for member in tree.values() if isinstance(tree, dict) else tree:
            yield from readings_of(member, in_lists=in_lists)


class Locator:
    """Records are taken to come in the order of the text, and a record's fields to stand near one another."""

    def __init__(self, document: Document, part: Span) -> None:
        self._document, self._part = document, part
        self._text = document.text[part.start : part.end]
        self._taken: set[Span] = set()  # by the records so far
        self._found: dict[str | Decimal, list[Span]] = {}

    def locate(self, tree: Tree) -> None:
        """Gives the readings their spans."""
        self._record(tree, self._part.start, Counter())

    def _record(self, tree: Tree, reached: int, shared: Counter[Any]) -> int:
        """Returns where the next record is looked for. `shared` counts the values of the records in its list."""
        readings = [each for each in readings_of(tree, in_lists=False) if self._places(each.value)]
        start = reached
        if readings:
            anchor = min(readings, key=lambda each: self._ambiguity(each.value, shared))
            places = self._places(anchor.value)
            anchor.span = span = places[bisect_left(places, reached, key=_start) % len(places)]
            for reading in readings:
                reading.span = reading.span or self._nearest(self._places(reading.value), span)
            self._taken.update(reading.span for reading in readings if reading.span)
            start, reached = min(reached, span.start), span.end
        for items in _lists_in(tree):
            position = anchor.span.start if readings and anchor.span and shared else start
            values = Counter(_key(each.value) for item in items for each in readings_of(item, in_lists=False))
            for item in items:
                position = self._record(item, position, values)
            reached = max(reached, position)
        return reached

    def _ambiguity(self, value: Any, shared: Counter[Any]) -> tuple[int, bool, int]:
        """The best value to find a record by stands in the text as often as records have it, and that seldom."""
        places = self._places(value)
        return abs(len(places) - shared[_key(value)]), not isinstance(value, str), len(places)

    def _nearest(self, places: list[Span], anchor: Span) -> Span:
        def distance(span: Span) -> tuple[bool, bool, int, int]:
            low, high = min(span.end, anchor.end), max(span.start, anchor.start)
            return low > high, span in self._taken, self._document.text.count("\n", low, high), high - low

        index = bisect_left(places, anchor.start, key=_start)
        return min(places[max(0, index - 1) : index + 2], key=distance)

    def _places(self, value: Any) -> list[Span]:
        if (key := _key(value)) is None:
            return []
        if key not in self._found:
            self._found[key] = self._strings(key) if isinstance(key, str) else self._numbers.get(abs(key), [])
        return self._found[key]

    def _strings(self, string: str) -> list[Span]:
        """Exactly and as whole words, if it stands so anywhere; or else as `Passages` folds it."""
        exact = [found.span() for found in re.finditer(re.escape(string), self._text)]
        whole = [(start, end) for start, end in exact if not (self._in_word(start) or self._in_word(end))]
        if not whole and _NUMERIC.fullmatch(string) and (numbers := self._numbers.get(abs(Decimal(string)))):
            return numbers
        return [self._span(*each) for each in whole or exact or sorted(self._passages.folded.find_all(string))]

    def _in_word(self, offset: int) -> bool:
        pair = self._text[max(0, offset - 1) : offset + 1]
        return len(pair) == 2 and pair.isalnum() and not any(map(is_wide, pair))

    @cached_property
    def _passages(self) -> Passages:
        return Passages([self._text])

    @cached_property
    def _numbers(self) -> dict[Decimal, list[Span]]:
        """Each under what it means with a decimal point, and with a decimal comma. One as in `A4` is a last resort."""
        alone, in_words = defaultdict[Decimal, list[Span]](list), defaultdict[Decimal, list[Span]](list)
        for found in _NUMBER.finditer(self._text):
            numbers = in_words if self._in_word(found.start()) else alone
            meanings = set()
            for mark in ".,":
                with suppress(InvalidOperation):
                    meanings.add(Decimal(re.sub(rf"[^\d{mark}]", "", found[0]).replace(",", ".")))
            for meaning in meanings:
                numbers[meaning].append(self._span(*found.span()))
        return in_words | alone

    def _span(self, start: int, end: int) -> Span:
        return self._document.span(self._part.start + start, self._part.start + min(end, len(self._text)))


def _key(value: Any) -> str | Decimal | None:
    """What is looked for. A tuple is found by its first member."""
    match value:
        case bool() | "":
            return None
        case str():
            return value
        case Written(digits):
            return Decimal(digits)
        case int() | float():
            return Decimal(str(value))
        case [first, *_]:
            return _key(first)
    return None


def _lists_in(tree: Tree) -> Iterator[list[Tree]]:
    if isinstance(tree, list):
        yield tree
    elif isinstance(tree, dict):
        for member in tree.values():
            yield from _lists_in(member)


def _start(span: Span) -> int:
    return span.start
