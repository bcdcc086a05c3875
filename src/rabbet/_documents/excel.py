"""Reads an Excel workbook with openpyxl: as rows of values, or as a text with a line for each row."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from itertools import groupby
from typing import Any
from zipfile import ZipFile

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils import column_index_from_string

from rabbet._documents.document import Document, Span, Unreadable
from rabbet._documents.text import MAX_ROW, TOO_LONG

Cell = str | int | float | bool | None
Merges = dict[int, int]  # of the merged cells that begin in a row, the last row by the column

MAX_CELLS = 10_000_000  # with the empty ones between them
_TOP = 10  # rows, among which the names of the columns are looked for
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_MERGE = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_LITERAL = re.compile(r'"[^"]*"|\\.|_.')  # in a number format
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")  # of a control character

# It warns of styles and extensions that it would not save again.
warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")


@dataclass(frozen=True, slots=True)
class SheetRow:
    sheet: str
    number: int
    cells: list[Cell]
    uncomputed: tuple[int, ...] = ()  # the indices of formulas that were saved without a result


def sheet_rows(package: io.BytesIO) -> Iterator[SheetRow]:
    """Of all sheets, without empty rows. A cell that is merged over several rows is repeated in each."""
    above: dict[int, tuple[SheetRow, int]] = {}  # by column, the row where a merged cell begins, and its last
    seen = 0
    for row, merges in _saved_rows(package):
        if row.number == 1:
            above = {}
        if above and any(cell is not None for cell in row.cells):
            above = {at: (first, last) for at, (first, last) in above.items() if row.number <= last}
            row.cells.extend([None] * (max(above, default=-1) + 1 - len(row.cells)))
            for at, (first, _) in above.items():
                row.cells[at] = first.cells[at]
            row = replace(row, uncomputed=(*row.uncomputed, *(at for at in above if at in above[at][0].uncomputed)))
        if (seen := seen + len(row.cells) + 1) > MAX_CELLS:
            raise Unreadable(f"it has more than {MAX_CELLS:,} cells: split it")
        while row.cells and row.cells[-1] is None:
            row.cells.pop()
        if row.cells:
            above |= {at: (row, last) for at, last in merges.items() if at < len(row.cells)}
            yield row


def _saved_rows(package: io.BytesIO) -> Iterator[tuple[SheetRow, Merges]]:
    """A formula gives the result that was saved with it, or else its own text."""
    archive = ZipFile(package)
    has_formulas = any(_FORMULA.search(archive.read(name)) for name in archive.namelist() if "worksheets/" in name)
    formulas = _rows(package, data_only=False)  # openpyxl gives either these or their results
    for sheet, number, row, merges in _rows(package, data_only=True):
        cells = list(map(_value, row))
        written = next(formulas)[2] if has_formulas else ()
        uncomputed = [at for at, cell in enumerate(written) if cell.data_type == "f" and _lacks_result(row[at])]
        for at in uncomputed:
            cells[at] = getattr(written[at].value, "text", written[at].value)
        yield SheetRow(sheet, number, cells, tuple(uncomputed)), merges


def _rows(package: io.BytesIO, *, data_only: bool) -> Iterator[tuple[str, int, Any, Merges]]:
    own = io.BytesIO(package.getvalue())  # with a position of its own
    (reader := ExcelReader(own, read_only=True, data_only=data_only, keep_links=False)).read()
    parts = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
    with closing(reader.wb) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs declare a sheet smaller than it is
            merges = _merges(reader.archive.read(parts[sheet.title]))
            for number, row in enumerate(sheet.iter_rows(), 1):
                yield sheet.title, number, row, merges.pop(number, {})


def _merges(xml: bytes) -> dict[int, Merges]:
    """By their first row. openpyxl, as it streams, leaves them out."""
    merges = defaultdict[int, Merges](dict)
    for column, top, bottom in (found.groups() for found in _MERGE.finditer(xml)):
        merges[int(top)][column_index_from_string(column.decode()) - 1] = int(bottom)
    return merges


def _lacks_result(cell: Any) -> bool:
    """An empty string is a result."""
    return bool(cell.value is None and cell.data_type != "str")


def _value(cell: Any) -> Cell:
    value: Cell | date | time | timedelta = cell.value
    match value:
        case None | bool():
            return value
        case str():
            return _ESCAPE.sub(lambda found: "" if found[1] == "000D" else " ", value) if value.strip() else None
        case datetime() if is_datetime(cell.number_format.lower()) == "date" and value.time() == time():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case date() | time():
            return str(value)
    return _number(value, cell.number_format)


def _number(value: float, form: str) -> Cell:
    """To the 15 digits that Excel shows. Only a format that changes the meaning is applied."""
    if "%" in _LITERAL.sub("", form):
        return f"{value * 100:.15g}%"
    if value % 1:
        return float(f"{value:.15g}")
    return f"{int(value):0{len(form)}}" if re.fullmatch("00+", form) else int(value)  # as in a postcode


def read_workbook(package: io.BytesIO) -> Document:
    blocks, column_names, length = list[str](), {}, 0
    for sheet, rows in groupby(sheet_rows(package), lambda row: row.sheet):
        start, lines, top = length, [f"Sheet: {sheet}"], list[list[Cell]]()
        length += len(lines[0]) + len("\n\n")
        for row in rows:
            top += [row.cells] * (len(top) < _TOP)
            lines.append(_line(row.cells))
            if (length := length + len(lines[-1]) + 1) > MAX_ROW:
                raise Unreadable(TOO_LONG)
        blocks.append("\n".join(lines))
        widest = max(top, key=len)
        if all(isinstance(cell, str | None) for cell in widest):
            column_names[Span(start + blocks[-1].index(_line(widest)), length - len("\n\n"))] = _line(widest)
    return Document("\n\n".join(blocks), column_names=column_names)


def _line(cells: list[Cell]) -> str:
    return " | ".join("" if cell is None else str(cell).replace("\n", " ") for cell in cells)
