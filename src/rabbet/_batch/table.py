"""CSV and TSV as spreadsheets, programs and people write them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from rabbet._batch.names import distinct, spelling
from rabbet._batch.quoting import Layout, Span, may_hold_rows, plain_spans, quoted_spans, survey
from rabbet._batch.records import Record
from rabbet._batch.text import WINDOWS, encoding_of, lines, not_text
from rabbet._core.errors import InvalidRequest

_SEPARATOR_LINE = re.compile(r'"?sep=([^\w"\n])"?[\s,;|]*', re.IGNORECASE)  # Excel's
_TOP = 100  # lines, among which the header is looked for


@dataclass(frozen=True)
class _Header:
    start: int  # lines above it
    end: int
    layout: Layout
    names: tuple[str, ...]

    @property
    def named(self) -> int:
        return sum(map(bool, self.names))

    def lacks(self, needed: Sequence[str]) -> list[str]:
        return [name for name in needed if not spelling(self.names, name)]


class Table:
    """The header is the first row that has the `needed` columns. Without `quoted`, the file shows whether it is."""

    def __init__(self, path: Path, needed: Sequence[str], quoted: bool | None) -> None:
        self._path, self._encoding = path, encoding_of(path)
        self.notes = [f"{path} is read as Windows-1252, since it is not UTF-8"] * (self._encoding == WINDOWS)
        top = list(islice(lines(path, self._encoding), _TOP))
        separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"  # the first wins a tie
        if declared := _SEPARATOR_LINE.fullmatch("".join(top[:1])):
            separators, top[0] = declared[1], "\n"
        self._header = header = self._find_header(top, separators, needed)
        self.separator, self.names = header.layout.separator, header.names
        self._quoted = self._survey(top[header.start]) if quoted is None else quoted

    def records(self) -> Iterator[Record]:
        keys = distinct(self.names)
        for span in self._spans(quoted=self._quoted):
            cells = self._header.layout.split(span.lines[0]) if span.cells is None else span.cells
            if span.cells is None and not self._header.layout.tabs:
                cause = "its quotation marks do not pair up: put the cell in quotes, and double those inside it"
                yield Record(span.place, problem=cause)
            elif any(map(str.strip, cells)) and not (len(keys) > 1 and _names(cells) == self.names):  # of joined files
                yield self._record(span, keys, cells)

    def _spans(self, *, quoted: bool, keep_endings: bool = False) -> Iterator[Span]:
        header = self._header
        body = islice(lines(self._path, self._encoding, keep_endings=keep_endings), header.end, None)
        return (quoted_spans if quoted else plain_spans)(body, header.end + 1, header.layout)

    def _record(self, span: Span, keys: list[str], cells: list[str]) -> Record:
        fields = {key: cell for key, name, cell in zip(keys, self.names, cells, strict=False) if name or cell}
        if problem := not_text("".join(cells)):
            return Record(f"line {span.number}", fields, problem)
        if any(map(str.strip, cells[len(keys) :])):
            cause = f"it has {len(cells)} cells, but the header has {len(keys)}: put text with separators in quotes"
            return Record(span.place, fields, cause)
        return Record(f"line {span.number}", fields)

    def _survey(self, header_line: str) -> bool:
        layout = self._header.layout
        all_quoted = all(cell.startswith('"') for cell in layout.split(header_line) if cell)
        spans = self._spans(quoted=True, keep_endings=True)
        try:
            quoted, note = survey(spans, layout, len(self.names), quoted_header=all_quoted)
        except InvalidRequest as error:
            raise InvalidRequest(f"in {self._path}, {error}") from None
        self.notes += [f"In {self._path}, {note}"] * bool(note)
        return quoted

    def _find_header(self, top: list[str], separators: str, needed: Sequence[str]) -> _Header:
        starts = [start for start, line in enumerate(top) if line.strip(f'{separators}" \t\n')]
        if not starts:
            raise InvalidRequest(f"{self._path} has no rows")
        sought = needed or ["images"]
        readings = ([_header_at(top, start, separator) for separator in separators] for start in starts)
        rows = [max(each, key=lambda row: (not row.lacks(sought), len(row.names))) for each in readings]
        first = next((index for index, row in enumerate(rows) if not row.lacks(sought)), None)
        if first is None:
            return self._without_needed(rows, needed)
        header, *following = rows[first : first + 2]
        if header.named == 1 and following and following[0].named > 1 and not following[0].lacks(sought):
            header = following[0]  # under a title that is the name of a column
        if above := [top[start] for start in starts if start < header.start]:
            self._check_title(above, header, apart=header.start - 1 not in starts)
        return header

    def _check_title(self, above: list[str], header: _Header, *, apart: bool) -> None:
        """A row may have a cell that spells a column's name, and those above it must not be lost."""
        widths = (header.layout.count(line.rstrip(f"{header.layout.separator} \n")) + 1 for line in above)
        where = f"line {header.start + 1} of {self._path}"
        if not (apart or not header.lacks(["id"]) or max(widths) < max(header.named, 2)):
            cause = f"{where} has the names of the columns, but the lines above it look like rows"
            raise InvalidRequest(f"{cause}: delete them, or name the columns in the first line")
        self.notes.append(f"The header is {where}, and the lines above it are left out")

    def _without_needed(self, rows: list[_Header], needed: Sequence[str]) -> _Header:
        """The likeliest header is the first of the rows that have the commonest number of cells."""
        wide = [row for row in rows if row.named > 1] or rows
        widths = Counter(len(row.names) for row in wide)
        header = max(wide, key=lambda row: widths[len(row.names)]) if rows[0].named == 1 else rows[0]
        if not_text("".join(header.names)):
            raise InvalidRequest(f"{self._path} is not text: save it as CSV UTF-8")
        if missing := header.lacks(needed):
            raise no_column(self._path, missing, f"line {header.start + 1} names {list(header.names)!r:.300}")
        return header


def no_column(path: Path, missing: Sequence[str], instead: str) -> InvalidRequest:
    hint = "; say which to use, as in --prompt 'Summarise: {column}'" if list(missing) == ["prompt"] else ""
    return InvalidRequest(f"{path} has no column {missing[0]!r:.80}: {instead}{hint}")


def _header_at(top: list[str], start: int, separator: str) -> _Header:
    layout = Layout(separator)
    span = next(quoted_spans(top[start:], start + 1, layout))
    if span.cells is None or may_hold_rows(span, layout, max(len(span.cells), 2)):
        span = next(plain_spans(top[start:], start + 1, layout))
    cells = span.cells or []
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    return _Header(start, start + len(span.lines), replace(layout, spaced=spaced), _names(cells))


def _names(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.removeprefix("\ufeff").strip().strip('"') for cell in cells)
