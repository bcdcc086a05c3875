"""Reads CSV and TSV as spreadsheets, programs and people write them: finds the header, and detects the quoting.

A stray quotation mark at the start of one cell, and another at the end of a later one, would merge all rows between.
So the whole file is scanned first, for evidence of who wrote it: a program that quotes, or a person who does not.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice
from pathlib import Path

from rabbet._batch.records import Reader, ReadOptions, Record, matching_names, unique_names
from rabbet._core.errors import InvalidRequest
from rabbet._documents.text import MAX_ROW, WINDOWS, detect_encoding, read_lines, text_problem

_SEPARATOR_LINE = re.compile(r'"?sep=([^\w"\n])"?[\s,;|]*', re.IGNORECASE)  # Excel's
HEADER_LINES = 100  # lines, among which the header is looked for
_QUOTED = r'"(?:[^"]++|"")*+"'
_ESCAPED = re.compile(r'"[^"]*+(?:""[^"]*+)++"')  # a quoted cell with marks inside, which nobody types


@dataclass(frozen=True, slots=True)
class _Span:
    """The lines of one row."""

    number: int  # of the first
    lines: list[str]
    cells: list[str] | None  # None if its quotation marks do not pair up

    @property
    def place(self) -> str:
        last = self.number + len(self.lines) - 1
        return f"line {last}" if last == self.number else f"lines {self.number} to {last}"


@dataclass(frozen=True, slots=True)
class _Layout:
    separator: str
    spaced: bool = False  # whether a space follows it

    @property
    def tabs(self) -> bool:
        return self.separator == "\t"

    def split(self, line: str) -> list[str]:
        cells = line.removesuffix("\n").split(self.separator)
        return [cell.lstrip(" ") for cell in cells] if self.spaced else cells

    def count(self, text: str) -> int:
        """The separators that are not the commas of prose."""
        prose = 0 if self.spaced or self.tabs else text.count(f"{self.separator} ")
        return text.count(self.separator) - prose


@dataclass(frozen=True)
class _Header:
    start: int  # lines above it
    end: int
    layout: _Layout
    names: tuple[str, ...]

    @property
    def named(self) -> int:
        return sum(map(bool, self.names))

    def lacks(self, needed: Sequence[str]) -> list[str]:
        return [name for name in needed if not matching_names(self.names, name)]


class CsvReader(Reader):
    """The header is the first row that has the needed columns."""

    default_prompt = "{prompt}"
    columns: tuple[str, ...]
    notes: list[str]

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self._encoding = detect_encoding(path)
        self.notes = [f"{path} is read as Windows-1252, since it is not UTF-8"] if self._encoding == WINDOWS else []
        top = list(islice(read_lines(path, self._encoding), HEADER_LINES))
        separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"  # the first wins a tie
        if declared := _SEPARATOR_LINE.fullmatch("".join(top[:1])):
            separators, top[0] = declared[1], "\n"
        self._header = header = self._find_header(top, separators, options.needed)
        if text_problem("".join(header.names)):
            raise InvalidRequest(f"{path} is not UTF-8 text: save it as CSV UTF-8")
        if missing := header.lacks(options.needed):
            raise missing_column(path, missing, f"line {header.start + 1} names {list(header.names)!r:.300}")
        self.separator, self.columns = header.layout.separator, header.names
        self._quoted = self._detect_quoting(top[header.start]) if options.quoted is None else options.quoted

    def records(self) -> Iterator[Record]:
        keys = unique_names(self.columns)
        for span in self._spans(quoted=self._quoted):
            cells = self._header.layout.split(span.lines[0]) if span.cells is None else span.cells
            if span.cells is None and not self._header.layout.tabs:
                cause = "its quotation marks do not pair up: put the cell in quotes, and double those inside it"
                yield Record(span.place, problem=cause)
            elif any(map(str.strip, cells)) and not (len(keys) > 1 and _names(cells) == self.columns):  # joined files
                yield self._record(span, keys, cells)

    def _spans(self, *, quoted: bool, keep_endings: bool = False) -> Iterator[_Span]:
        header = self._header
        body = islice(read_lines(self.path, self._encoding, keep_endings=keep_endings), header.end, None)
        return (_quoted_spans if quoted else _plain_spans)(body, header.end + 1, header.layout)

    def _record(self, span: _Span, keys: list[str], cells: list[str]) -> Record:
        fields = {key: cell for key, name, cell in zip(keys, self.columns, cells, strict=False) if name or cell}
        if problem := text_problem("".join(cells)):
            return Record(f"line {span.number}", fields, problem)
        if any(map(str.strip, cells[len(keys) :])):
            cause = f"it has {len(cells)} cells, but the header has {len(keys)}: put text with separators in quotes"
            return Record(span.place, fields, cause)
        return Record(f"line {span.number}", fields)

    def _detect_quoting(self, header_line: str) -> bool:
        layout = self._header.layout
        all_quoted = all(cell.startswith('"') for cell in layout.split(header_line) if cell)
        spans = self._spans(quoted=True, keep_endings=True)
        try:
            quoted, note = _infer_quoting(spans, layout, len(self.columns), quoted_header=all_quoted)
        except InvalidRequest as error:
            raise InvalidRequest(f"in {self.path}, {error}") from None
        self.notes += [f"In {self.path}, {note}"] * bool(note)
        return quoted

    def _find_header(self, top: list[str], separators: str, needed: Sequence[str]) -> _Header:
        starts = [start for start, line in enumerate(top) if line.strip(f'{separators}" \t\n')]
        if not starts:
            raise InvalidRequest(f"{self.path} has no rows")
        wanted = needed or ["images"]
        candidates = ([_header_at(top, start, separator) for separator in separators] for start in starts)
        rows = [max(each, key=lambda row: (not row.lacks(wanted), len(row.names))) for each in candidates]
        first = next((index for index, row in enumerate(rows) if not row.lacks(wanted)), None)
        if first is None:
            return _likeliest_header(rows)
        header, *following = rows[first : first + 2]
        if header.named == 1 and following and following[0].named > 1 and not following[0].lacks(wanted):
            header = following[0]  # under a title that is the name of a column
        if above := [top[start] for start in starts if start < header.start]:
            self._check_title(above, header, apart=header.start - 1 not in starts)
        return header

    def _check_title(self, above: list[str], header: _Header, *, apart: bool) -> None:
        """A row may have a cell that equals a column's name, and those above it must not be lost."""
        widths = (header.layout.count(line.rstrip(f"{header.layout.separator} \n")) + 1 for line in above)
        where = f"line {header.start + 1} of {self.path}"
        if not (apart or not header.lacks(["id"]) or max(widths) < max(header.named, 2)):
            cause = f"{where} has the names of the columns, but the lines above it look like rows"
            raise InvalidRequest(f"{cause}: delete them, or name the columns in the first line")
        self.notes.append(f"The header is {where}, and the lines above it are left out")


def _likeliest_header(rows: list[_Header]) -> _Header:
    """Under a title, it is the first of the rows that have the commonest number of cells."""
    wide = [row for row in rows if row.named > 1] or rows
    widths = Counter(len(row.names) for row in wide)
    return max(wide, key=lambda row: widths[len(row.names)]) if rows[0].named == 1 else rows[0]


def missing_column(path: Path, missing: Sequence[str], instead: str) -> InvalidRequest:
    hint = "; say which to use, as in --prompt 'Summarise: {column}'" if list(missing) == ["prompt"] else ""
    return InvalidRequest(f"{path} has no column {missing[0]!r:.80}: {instead}{hint}")


def _header_at(top: list[str], start: int, separator: str) -> _Header:
    layout = _Layout(separator)
    span = next(_quoted_spans(top[start:], start + 1, layout))
    if span.cells is None or _may_hold_rows(span, layout, max(len(span.cells), 2)):
        span = next(_plain_spans(top[start:], start + 1, layout))
    cells = span.cells or []
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    return _Header(start, start + len(span.lines), replace(layout, spaced=spaced), _names(cells))


def _names(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.removeprefix("\ufeff").strip().strip('"') for cell in cells)


def _plain_spans(lines: Iterable[str], number: int, layout: _Layout) -> Iterator[_Span]:
    for each, line in enumerate(lines, number):
        cells = [cell[1:-1].replace('""', '"') if _ESCAPED.fullmatch(cell) else cell for cell in layout.split(line)]
        yield _Span(each, [line], cells)


def _quoted_spans(lines: Iterable[str], number: int, layout: _Layout) -> Iterator[_Span]:
    """A mark that is never closed spoils its own line, and those after it are read again."""
    csv.field_size_limit(MAX_ROW)
    unread, returned, taken = iter(lines), list[str](), list[str]()

    def take() -> str | None:
        if (line := returned.pop() if returned else next(unread, None)) is not None:
            taken.append(line)
        return line

    while True:
        reader = csv.reader(iter(take, None), delimiter=layout.separator, skipinitialspace=layout.spaced, strict=True)
        try:
            for cells in reader:
                yield _Span(number, taken[:], cells)
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield _Span(number, taken[:1], None)
            number += 1
            returned += reversed(taken[1:])
            taken.clear()


def _may_hold_rows(span: _Span, layout: _Layout, width: int) -> bool:
    """Whether a cell with line breaks could be several rows."""
    if len(span.lines) == 1 or span.cells is None:
        return False
    inside = sum(layout.count(cell) for cell in span.cells if "\n" in cell or "\r" in cell)
    if any(span.cells[width:]) or (layout.tabs and inside):
        return True
    return inside >= width - 1 and any(layout.count(line) >= width - 1 for line in span.lines[1:])


class _Evidence(Enum):
    TYPED = auto()  # a mark that no program which quotes would write
    ESCAPE = auto()  # a doubled mark in a quoted cell
    NEED = auto()  # a line break or a tab in a cell, which only quoting explains
    QUOTED_COMMA = auto()  # Excel quotes these even between tabs
    BARE_COMMA = auto()
    ROWS = auto()  # a cell whose lines are whole rows too
    PARTS = auto()  # a cell whose lines are somewhat like rows
    PROSE = auto()  # a cell whose lines would be, if a space could follow a separator


def _infer_quoting(spans: Iterable[_Span], layout: _Layout, width: int, *, quoted_header: bool) -> tuple[bool, str]:
    """Whether marks enclose cells, and what the user should know of that. Raises if the file could mean either."""
    evidence: dict[_Evidence, str] = {}  # with the first place of each
    gap = re.escape(layout.separator)
    cell = rf'{" *" * layout.spaced}(?:{_QUOTED}|[^"{gap}\n]*+)'
    well_quoted = re.compile(rf"{cell}(?:{gap}{cell})*+\r?\n?")
    for span in spans:
        for kind in _evidence_in(span, layout, width, well_quoted):
            evidence.setdefault(kind, span.place)
    ambiguous = evidence.get(_Evidence.ROWS) or evidence.get(_Evidence.PARTS)
    typed = _Evidence.TYPED in evidence or layout.spaced
    escapes, needed = _Evidence.ESCAPE in evidence, quoted_header or _Evidence.NEED in evidence
    if layout.tabs and not needed:
        if not ambiguous:
            quotes_commas = _Evidence.QUOTED_COMMA in evidence and _Evidence.BARE_COMMA not in evidence
            return not typed and (escapes or quotes_commas), ""
        if typed or (width > 1 and not escapes and _Evidence.PARTS not in evidence):
            return False, f"the quotation marks of {ambiguous} are read as text. If they enclose a cell, add --quoted"
    by_a_program = (needed or escapes) and not typed
    if not ambiguous and (by_a_program or _Evidence.PROSE not in evidence):
        return True, ""
    ambiguous = ambiguous or evidence[_Evidence.PROSE]
    if by_a_program and (quoted_header or width == 1 or _Evidence.ROWS not in evidence):
        note = f"the quotation marks of {ambiguous} are read as enclosing a cell. If they are text, add --no-quoted"
        return True, note
    raise InvalidRequest(
        f"the quotation marks of {ambiguous} may enclose one cell, or be text that runs over several: add --quoted for "
        "the first, or --no-quoted to take each line as a row"
    )


def _evidence_in(span: _Span, layout: _Layout, width: int, well_quoted: re.Pattern[str]) -> Iterator[_Evidence]:
    text = "".join(span.lines)
    if '"' not in text:
        yield from [_Evidence.BARE_COMMA] * ("," in text)
        return
    if span.cells is None or not well_quoted.fullmatch(text):
        yield _Evidence.TYPED
    elif '""' in text:
        yield _Evidence.ESCAPE
    if span.cells is None:
        return
    if "," in text:
        yield _Evidence.BARE_COMMA if "," in re.sub(_QUOTED, "", text) else _Evidence.QUOTED_COMMA
    if len(span.lines) > 1 or (layout.tabs and any("\t" in cell for cell in span.cells)):
        yield _evidence_in_cell(span, span.cells, layout, width)


def _evidence_in_cell(span: _Span, cells: list[str], layout: _Layout, width: int) -> _Evidence:
    """Of one with line breaks or tabs."""
    *inner, last = span.lines
    if inner and last.endswith("\r\n") and not any(line.endswith("\r\n") for line in inner):
        return _Evidence.NEED  # Excel ends a row in one way and a cell's line in another, which no editor does
    rows = [line for line in span.lines if line.strip()]
    indented = any(line.startswith(layout.separator) for line in rows[1:])  # as code is
    if not indented and all(layout.count(line) == width - 1 for line in rows):
        return _Evidence.ROWS
    width = min(width, len(cells))  # who types rows leaves out empty cells at their end
    if _may_hold_rows(span, layout, width):
        return _Evidence.PARTS
    spaced = len(rows) > 1 and not layout.tabs and all(line.count(layout.separator) >= width - 1 for line in rows)
    return _Evidence.PROSE if spaced else _Evidence.NEED
