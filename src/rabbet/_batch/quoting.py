"""Tells the quotation marks that enclose a table's cells from those that are text.

A mark that opens one cell by chance, and another that ends a later one, make one cell of all the rows between. So the
whole file is surveyed first, for what shows who wrote it: a program that quotes, or somebody who does not.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from rabbet._batch.text import MAX_ROW
from rabbet._core.errors import InvalidRequest

_QUOTED = r'"(?:[^"]++|"")*+"'
_ESCAPED = re.compile(r'"[^"]*+(?:""[^"]*+)++"')  # a quoted cell with marks inside, which nobody types


@dataclass(frozen=True, slots=True)
class Span:
    """The lines of one row."""

    number: int  # of the first
    lines: list[str]
    cells: list[str] | None  # None if its quotation marks do not pair up

    @property
    def place(self) -> str:
        last = self.number + len(self.lines) - 1
        return f"line {last}" if last == self.number else f"lines {self.number} to {last}"


@dataclass(frozen=True, slots=True)
class Layout:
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


def plain_spans(lines: Iterable[str], number: int, layout: Layout) -> Iterator[Span]:
    for each, line in enumerate(lines, number):
        cells = [cell[1:-1].replace('""', '"') if _ESCAPED.fullmatch(cell) else cell for cell in layout.split(line)]
        yield Span(each, [line], cells)


def quoted_spans(lines: Iterable[str], number: int, layout: Layout) -> Iterator[Span]:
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
                yield Span(number, taken[:], cells)
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield Span(number, taken[:1], None)
            number += 1
            returned += reversed(taken[1:])
            taken.clear()


def may_hold_rows(span: Span, layout: Layout, width: int) -> bool:
    """Whether a cell with line breaks could be several rows."""
    if len(span.lines) == 1 or span.cells is None:
        return False
    inside = sum(layout.count(cell) for cell in span.cells if "\n" in cell or "\r" in cell)
    if any(span.cells[width:]) or (layout.tabs and inside):
        return True
    return inside >= width - 1 and any(layout.count(line) >= width - 1 for line in span.lines[1:])


class _Sign(Enum):
    TYPED = auto()  # a mark that no program which quotes would write
    ESCAPE = auto()  # a doubled mark in a quoted cell
    NEED = auto()  # a line break or a tab in a cell, which only quoting explains
    QUOTED_COMMA = auto()  # Excel quotes these even between tabs
    BARE_COMMA = auto()
    ROWS = auto()  # a cell whose lines are whole rows too
    PARTS = auto()  # a cell whose lines are somewhat like rows
    PROSE = auto()  # a cell whose lines would be, if a space could follow a separator


def survey(spans: Iterable[Span], layout: Layout, width: int, *, quoted_header: bool) -> tuple[bool, str]:
    """Whether marks enclose cells, and what the user should know of that. Raises if the file could mean either."""
    signs: dict[_Sign, str] = {}  # with the first place of each
    gap = re.escape(layout.separator)
    cell = rf'{" *" * layout.spaced}(?:{_QUOTED}|[^"{gap}\n]*+)'
    written = re.compile(rf"{cell}(?:{gap}{cell})*+\r?\n?")
    for span in spans:
        for sign in _signs(span, layout, width, written):
            signs.setdefault(sign, span.place)
    doubt = signs.get(_Sign.ROWS) or signs.get(_Sign.PARTS)
    typed = _Sign.TYPED in signs or layout.spaced
    escapes, needed = _Sign.ESCAPE in signs, quoted_header or _Sign.NEED in signs
    if layout.tabs and not needed:
        if not doubt:
            return not typed and (escapes or (_Sign.QUOTED_COMMA in signs and _Sign.BARE_COMMA not in signs)), ""
        if typed or (width > 1 and not escapes and _Sign.PARTS not in signs):
            return False, f"the quotation marks of {doubt} are read as text. If they enclose a cell, add --quoted"
    by_a_program = (needed or escapes) and not typed
    if not doubt and (by_a_program or _Sign.PROSE not in signs):
        return True, ""
    doubt = doubt or signs[_Sign.PROSE]
    if by_a_program and (quoted_header or width == 1 or _Sign.ROWS not in signs):
        return True, f"the quotation marks of {doubt} are read as enclosing a cell. If they are text, add --no-quoted"
    raise InvalidRequest(
        f"the quotation marks of {doubt} may enclose one cell, or be text that runs over several: add --quoted for "
        "the first, or --no-quoted to take each line as a row"
    )


def _signs(span: Span, layout: Layout, width: int, written: re.Pattern[str]) -> Iterator[_Sign]:
    text = "".join(span.lines)
    if '"' not in text:
        yield from [_Sign.BARE_COMMA] * ("," in text)
        return
    if span.cells is None or not written.fullmatch(text):
        yield _Sign.TYPED
    elif '""' in text:
        yield _Sign.ESCAPE
    if span.cells is None:
        return
    if "," in text:
        yield _Sign.BARE_COMMA if "," in re.sub(_QUOTED, "", text) else _Sign.QUOTED_COMMA
    if len(span.lines) > 1 or (layout.tabs and any("\t" in cell for cell in span.cells)):
        yield _sign_of_cell(span, span.cells, layout, width)


def _sign_of_cell(span: Span, cells: list[str], layout: Layout, width: int) -> _Sign:
    """Of one with line breaks or tabs."""
    *inner, last = span.lines
    if inner and last.endswith("\r\n") and not any(line.endswith("\r\n") for line in inner):
        return _Sign.NEED  # Excel ends a row in one way and a cell's line in another, which no editor does
    rows = [line for line in span.lines if line.strip()]
    indented = any(line.startswith(layout.separator) for line in rows[1:])  # as code is
    if not indented and all(layout.count(line) == width - 1 for line in rows):
        return _Sign.ROWS
    width = min(width, len(cells))  # who types rows leaves out empty cells at their end
    if may_hold_rows(span, layout, width):
        return _Sign.PARTS
    spaced = len(rows) > 1 and not layout.tabs and all(line.count(layout.separator) >= width - 1 for line in rows)
    return _Sign.PROSE if spaced else _Sign.NEED
