"""Reads an Excel workbook as a table: the rows of every sheet that has the needed columns."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

from rabbet._batch.csv import HEADER_LINES, missing_column
from rabbet._batch.records import Reader, ReadOptions, Record, as_text, matching_names, unique_names
from rabbet._core.errors import InvalidRequest
from rabbet._documents.office import unpack
from rabbet._documents.read import explaining_errors, naming, read_bytes
from rabbet._schemas.digits import Written

if TYPE_CHECKING:
    from rabbet._documents.excel import SheetRow


class WorkbookReader(Reader):
    """A sheet's header is its first row that has the needed columns, as in a CSV."""

    default_prompt = "{prompt}"
    notes: list[str]

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.notes = []
        with self._reading():
            self._package: io.BytesIO = unpack(read_bytes(path))
        tops = {sheet: list(islice(rows, HEADER_LINES)) for sheet, rows in groupby(self._rows(), _sheet)}
        if not tops:
            raise InvalidRequest(f"{path} has no rows")
        wanted = options.needed or ["images"]
        self._headers = {sheet: header for sheet, top in tops.items() if (header := self._header(top, wanted))}
        if not self._headers:
            likeliest = min((row for top in tops.values() for row in top), key=lambda row: _rank(row, wanted))
            instead = f"{_place(likeliest)} names {_names(likeliest)!r:.300}"
            raise missing_column(path, _lacks(likeliest, wanted), instead)
        if len(tops) > 1:
            left_out = [sheet for sheet in tops if sheet not in self._headers]
            others = f". Left out, since they lack a column that is needed: {left_out!r:.300}" * bool(left_out)
            self.notes.append(f"The rows of {path} are from the sheets {list(self._headers)!r:.300}{others}")

    def records(self) -> Iterator[Record]:
        for sheet, rows in groupby(self._rows(), _sheet):
            if header := self._headers.get(sheet):
                names = _names(header)
                below = (row for row in rows if row.number > header.number)
                yield from (self._record(row, names) for row in below if len(names) == 1 or _names(row) != names)

    def _record(self, row: "SheetRow", names: list[str]) -> Record:
        names = names + [""] * (len(row.cells) - len(names))
        cells = [Written(repr(cell)) if isinstance(cell, float) else cell for cell in row.cells]
        columns = zip(keys := unique_names(names), names, cells + [None] * len(names), strict=False)
        fields = {key: cell for key, name, cell in columns if name or cell is not None}
        used = [*self.options.needed, "id", "system", "images"]
        if lost := [keys[at] for at in row.uncomputed if any(matching_names([keys[at]], name) for name in used)]:
            cause = f"the formula in {lost[0]!r:.80} has no result: open the workbook in a spreadsheet, and save it"
            return Record(_place(row), fields, cause)
        return Record(_place(row), fields)

    def _header(self, top: list["SheetRow"], wanted: Sequence[str]) -> "SheetRow | None":
        at = next((at for at, row in enumerate(top) if not _lacks(row, wanted)), None)
        if at is None:
            return None
        if _width(top[at]) == 1 and top[at + 1 :] and _width(top[at + 1]) > 1 and not _lacks(top[at + 1], wanted):
            at += 1  # under a title that is the name of a column
        header, above = top[at], top[:at]
        if above and above[-1].number == header.number - 1 and max(map(_width, above)) >= max(_width(header), 2):
            cause = f"{_place(header)} of {self.path} has the names of the columns, but those above it look like rows"
            raise InvalidRequest(f"{cause}: delete them, or leave an empty row below them")
        self.notes += [f"The header is {_place(header)} of {self.path}, and the rows above it are left out"] * bool(at)
        return header

    def _rows(self) -> Iterator["SheetRow"]:
        with self._reading():
            from rabbet._documents.excel import sheet_rows

            yield from sheet_rows(self._package)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with naming(self.path), explaining_errors():
            yield


def _sheet(row: "SheetRow") -> str:
    return row.sheet


def _place(row: "SheetRow") -> str:
    return f"row {row.number} of sheet {row.sheet!r}"


def _names(row: "SheetRow") -> list[str]:
    return [as_text(cell).strip() for cell in row.cells]


def _width(row: "SheetRow") -> int:
    return sum(cell is not None for cell in row.cells)


def _lacks(row: "SheetRow", wanted: Sequence[str]) -> list[str]:
    return [name for name in wanted if not matching_names(_names(row), name)]


def _rank(row: "SheetRow", wanted: Sequence[str]) -> tuple[int, int]:
    return len(_lacks(row, wanted)), -_width(row)
