"""A table's cells are text. They are read by the types that the schema gives their field."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from rabbet._batch.fields import Shape, kind_of, loose
from rabbet._core.errors import InvalidRequest
from rabbet._eval.values import brief, loads

_TRUTHS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_NOTHING = {"null", "none", "nan", "na", "n/a", "#n/a", "-"}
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


class Column:
    def __init__(self, shape: Shape, cells: Sequence[str], separator: str) -> None:
        self._shape = shape
        # 1,234 can be read in two ways. But a column that has 12.5 or 1,234,567 in it has shown which is meant.
        self._marks = {mark for readings in map(_numbers, cells) if len(readings) == 1 for mark in readings}
        self._commas = separator == ","
        dated = map(_dates, cells) if "date" in shape.formats else ()
        self._forms = {form for readings in dated if len(readings) == 1 for form in readings}  # likewise for 1/2/2024

    def read(self, cell: str) -> Any:
        text, types = cell.strip(), self._shape.types
        if not text:
            return None
        if choices := [each for each in self._shape.choices if isinstance(each, str) and loose(each) == loose(text)]:
            return choices[0] if len(choices) == 1 else text
        if "date" in self._shape.formats and (days := _dates(text)):
            return self._date(text, days)
        is_code = "string" in types and re.match(r"0\d", text)
        if types & {"integer", "number"} and not is_code and (readings := _numbers(text)):
            return self._number(text, readings)
        if "boolean" in types and text.casefold() in (("true", "false") if "string" in types else _TRUTHS):
            return _TRUTHS[text.casefold()]
        if text.casefold() in _NOTHING:
            if "string" in types and not self._shape.choices:
                raise InvalidRequest(f'{text} is ambiguous: leave the cell empty for no value, or write "{text}"')
            return None
        with suppress(ValueError):
            value = loads(text)
            if kind_of(value) in types & {"array", "object"} or (text[0] == '"' and value.casefold() in _NOTHING):
                return value
        if "string" in types:
            return text
        wanted = " or ".join(phrase for name, phrase in _WANTED.items() if name in types) or "empty"
        raise InvalidRequest(f"{brief(text)} must be {wanted}")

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
