"""Parses JSON and a table's cells into values whose numbers are exact, and walks those values."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from rabbet._batch.fields import Field, Shape, fold_name, kind_of
from rabbet._core.arguments import nests_deeper
from rabbet._core.errors import InvalidRequest
from rabbet._json.pointers import step
from rabbet._schemas.digits import dumps

_MAX_DEPTH = 100
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_NULLS = {"null", "none", "nan", "na", "n/a", "#n/a", "-"}
_NUMERALS = {  # by their decimal mark
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}(?P<gap>[{other}'’ \xa0\u202f])\d{{3}}((?P=gap)\d{{3}})*)"
        rf"([{mark}]\d+)?([eE][+-]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_DATES = ["%Y/%m/%d", "%Y-%m-%d 00:00:00", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"]
_DATES += ["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]  # a spreadsheet saves dates as its locale has them
_WANTED = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number, with no unit",
    "array": 'an array as JSON, like ["a", "b"]',
    "object": 'an object as JSON, like {"a": 1}',
}


def parse_comparable(text: str) -> Any:
    """Refuses JSON that cannot be compared, such as a key that comes twice."""
    try:
        value = json.loads(text, parse_float=Decimal, parse_constant=_constant, object_pairs_hook=_object)
    except (InvalidOperation, RecursionError):
        raise ValueError("its JSON is nested too deeply, or has a number that is too large") from None
    if nests_deeper(value, _MAX_DEPTH):
        raise ValueError(f"its JSON is nested deeper than {_MAX_DEPTH} levels")
    return value


def _constant(name: str) -> Decimal | None:
    """NaN is what pandas has for no value."""
    return None if name == "NaN" else Decimal(name)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(built := dict(pairs)) < len(pairs):
        raise ValueError(f"it has the key {preview(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice")
    return built


class CellParser:
    """Parses the cells of one column by the types that the schema gives its field."""

    def __init__(self, shape: Shape, cells: Sequence[str], separator: str) -> None:
        self._shape = shape
        # 1,234 can be read in two ways. But a column that has 12.5 or 1,234,567 in it has shown which is meant.
        self._marks = {mark for readings in map(_numbers, cells) if len(readings) == 1 for mark in readings}
        self._commas = separator == ","
        dated = map(_dates, cells) if "date" in shape.formats else ()
        self._forms = {form for readings in dated if len(readings) == 1 for form in readings}  # likewise for 1/2/2024

    def parse(self, cell: str) -> Any:
        text, types = cell.strip(), self._shape.types
        if not text:
            return None
        if choices := [
            each for each in self._shape.choices if isinstance(each, str) and fold_name(each) == fold_name(text)
        ]:
            return choices[0] if len(choices) == 1 else text
        if "date" in self._shape.formats and (days := _dates(text)):
            return self._date(text, days)
        is_code = "string" in types and re.match(r"0\d", text)
        if types & {"integer", "number"} and not is_code and (readings := _numbers(text)):
            return self._number(text, readings)
        if "boolean" in types and text.casefold() in (("true", "false") if "string" in types else _BOOLEANS):
            return _BOOLEANS[text.casefold()]
        if text.casefold() in _NULLS:
            if "string" in types and not self._shape.choices:
                raise InvalidRequest(f'{text} is ambiguous: leave the cell empty for no value, or write "{text}"')
            return None
        with suppress(ValueError):
            value = parse_comparable(text)
            if kind_of(value) in types & {"array", "object"} or (text[0] == '"' and value.casefold() in _NULLS):
                return value
        if "string" in types:
            return text
        wanted = " or ".join(phrase for name, phrase in _WANTED.items() if name in types) or "empty"
        raise InvalidRequest(f"{preview(text)} must be {wanted}")

    def _date(self, text: str, readings: dict[str, date]) -> str:
        days = {day for form, day in readings.items() if form in self._forms} or set(readings.values())
        if len(days) > 1:
            raise InvalidRequest(f"{text} is ambiguous: write {min(days)} or {max(days)}")
        return min(days).isoformat()

    def _number(self, text: str, readings: dict[str, Decimal]) -> Decimal | int:
        whole = "number" not in self._shape.types
        if len(set(readings.values())) > 1:
            if len(self._marks) == 1:
                marks = self._marks
            elif whole:
                marks = {mark for mark, number in readings.items() if number == number.to_integral()}
            else:  # where a comma is the decimal mark, cells are separated by something else
                marks = {"."} if self._commas and "." in text and not self._marks else set(readings)
            if len(marks) > 1:
                small, large = sorted(readings.values())
                raise InvalidRequest(f"{text} is ambiguous: write {large} or {int(small) if whole else f'{small}0'}")
            readings = {mark: readings[mark] for mark in marks}
        [number] = set(readings.values())
        return int(number) if whole and number == number.to_integral() else number


def _numbers(cell: str) -> dict[str, Decimal]:
    """What the cell would mean with each decimal mark."""
    text = cell.strip().replace("−", "-")
    return {
        mark: Decimal(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, "."))
        for mark, numeral in _NUMERALS.items()
        if len(text) < 1000 and numeral.fullmatch(text)
    }


def _dates(cell: str) -> dict[str, date]:
    """What the cell would mean in each form that it has."""
    readings = {}
    for form in _DATES:
        with suppress(ValueError):
            readings[form] = datetime.strptime(cell.strip(), form).date()
    return readings


def preview(value: Any) -> str:
    text = dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:59]}…"


def members(value: Any) -> Iterable[tuple[str | int, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def is_empty(value: Any) -> bool:
    """Null, a blank string, and an array or object with nothing else in it all say that there is no value."""
    if isinstance(value, dict | list):
        return all(is_empty(member) for _, member in members(value))
    return value is None or (isinstance(value, str) and not value.strip())


def walk(value: Any, shape: Shape, field: Field = (), pointer: str = "") -> Iterator[tuple[Field, str, Any]]:
    """The value and all its parts, each with its field and its JSON Pointer."""
    yield field, pointer, value
    for key, member in members(value):
        below = shape.step(key)
        yield from walk(member, shape.child(below), (*field, below), pointer + step(key))
