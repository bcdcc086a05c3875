"""The three kinds of input, as records of named fields. One that cannot be read does not spoil the rest."""

import csv
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from rabbet._errors import InvalidRequest
from rabbet._jobs.batch.scratch import scratch_database

MAX_ROW = 64 << 20  # characters
_SEPARATORS = ",;\t|"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that did not decode
_DOCUMENT = re.compile(r'\s*(\[\s*([{"]|$)|\{\s*$)')  # how one JSON value that fills the file begins
_NOT_UTF8 = "it is not plain UTF-8 text: save it as UTF-8"
_TOO_LONG = f"it is longer than {MAX_ROW >> 20} MiB"
_LITTER = ("Thumbs.db", "desktop.ini", "__MACOSX")


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # as a person would look for it
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    line: str = ""  # of JSON, whose numbers have all their digits


def json_lines(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        lines = ((number, line) for number, line in enumerate(_lines(file), 1) if not line.isspace())
        for position, (number, line) in enumerate(lines):
            record = _json_record(f"line {number}", line.removeprefix("\ufeff"))  # joined files have several
            if not position and record.problem and _DOCUMENT.match(line):
                raise InvalidRequest(
                    f"{path} is a JSON array, or JSON spread over lines, but each row must be one object on a line "
                    "of its own: `jq -c '.[]'` turns an array into that"
                )
            yield record


def table(path: Path, needed: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW)
    with _opened(path) as file:
        if not (layout := _layout(file, needed)):
            return
        separator, header, spaced = layout
        rows = _cells(file, separator, spaced=spaced)
        next(rows)
        for place, cells in rows:
            if isinstance(cells, csv.Error):
                yield Record(place, problem=f"it is not CSV, most likely for a stray quotation mark ({cells})")
            else:
                yield _table_record(place, header, cells)


def header(path: Path, needed: Sequence[str]) -> tuple[str, list[str]] | None:
    """A table's separator, and the names of its columns."""
    with _opened(path) as file:
        return layout[:2] if (layout := _layout(file, needed)) else None


def folder(path: Path, skipped: Collection[Path]) -> Iterator[Record]:
    """In the order of their names, which are sorted on disk since there may be millions."""
    with closing(scratch_database()) as names:
        names.execute("CREATE TABLE files (name)")
        found = _file_names(path.resolve(), "", {os.fspath(each) for each in skipped})
        names.executemany("INSERT INTO files VALUES (?)", ((os.fsencode(name),) for name in found))
        for (name,) in names.execute("SELECT name FROM files ORDER BY name"):
            yield _file_record(path, os.fsdecode(name))


def _opened(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_ROW + 1):
        if len(line) > MAX_ROW:
            raise InvalidRequest(f"{file.name} has a line of more than {MAX_ROW >> 20} MiB: give each row its own")
        yield line


def _json_record(place: str, line: str) -> Record:
    if _NOT_TEXT.search(line):
        return Record(place, problem=_NOT_UTF8)
    try:
        value = json.loads(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        return Record(place, problem=f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})")
    except (ValueError, RecursionError):
        return Record(place, problem="its JSON is nested too deeply, or has a number that is too long")
    if isinstance(value, str | dict):
        return Record(place, {"prompt": value} if isinstance(value, str) else value, line=line)
    return Record(place, problem=f"it must be a JSON object or a string, not {line.strip():.40}")


def _layout(file: TextIO, needed: Sequence[str]) -> tuple[str, list[str], bool] | None:
    """The separator by which the first row has the needed columns, their names, and whether a space follows it."""
    wanted = [*needed, "id", "images"]
    separators = "\t" if file.name.lower().endswith(".tsv") else _SEPARATORS
    firsts = {separator: _first_row(file, separator) for separator in separators}
    headers = {separator: _names(cells, wanted) for separator, cells in firsts.items()}
    separator = max(headers, key=lambda each: (set(needed) <= set(headers[each]), len(headers[each])))
    if not (header := headers[separator]):
        return None
    if any(map(_NOT_TEXT.search, header)):
        raise InvalidRequest(f"{file.name} is not UTF-8 text: save it as CSV UTF-8")
    if missing := [name for name in needed if name not in header]:
        cause = f"{file.name} has no column {missing[0]!r:.80}: its first row, which must name them, is {header!r:.300}"
        hint = "; say which to use, as in --prompt 'Summarise: {column}'" if missing == ["prompt"] else ""
        raise InvalidRequest(cause + hint)
    if repeated := [name for name in wanted if header.count(name) > 1]:
        raise InvalidRequest(f"{file.name} has more than one column {repeated[0]!r:.80}: rename the others")
    return separator, header, len(header) > 1 and all(cell.startswith(" ") for cell in firsts[separator][1:])


def _first_row(file: TextIO, separator: str) -> list[str]:
    _, cells = next(_cells(file, separator), ("", []))
    return [f"({cells})"] if isinstance(cells, csv.Error) else cells


def _names(cells: list[str], wanted: Sequence[str]) -> list[str]:
    """The column "ID" is the one that is wanted as "id", unless another has that very name."""
    names = [cell.strip().strip('"') for cell in cells]
    spellings = {name.casefold(): name for name in reversed(wanted) if name not in names}
    return [name if name in wanted else spellings.get(name.casefold(), name) for name in names]


def _cells(file: TextIO, separator: str, *, spaced: bool = False) -> Iterator[tuple[str, list[str] | csv.Error]]:
    file.seek(0)
    reader = csv.reader(_lines(file), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        start = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield f"line {start}" if start == reader.line_num else f"lines {start} to {reader.line_num}", error
        else:
            if any(map(str.strip, cells)):
                yield f"line {start}", cells


def _table_record(place: str, header: list[str], cells: list[str]) -> Record:
    fields = dict(zip(header, cells, strict=False))
    if any(map(_NOT_TEXT.search, cells)):
        return Record(place, fields, _NOT_UTF8)
    if any(cells[len(header) :]):
        cause = f"it has {len(cells)} cells, but the header has {len(header)}: put text with separators in quotes"
        return Record(place, fields, cause)
    return Record(place, fields)


def _file_names(path: Path, prefix: str, skipped: set[str]) -> Iterator[str]:
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _LITTER or entry.path in skipped:
                continue
            if entry.is_dir(follow_symlinks=False):
                try:
                    yield from _file_names(Path(entry.path), f"{prefix}{entry.name}/", skipped)
                except PermissionError:  # such as lost+found, which then fails as one row
                    yield prefix + entry.name
            else:
                yield prefix + entry.name


def _file_record(root: Path, name: str) -> Record:
    named = {"id": name, "name": name}
    try:
        if not (root / name).is_file():
            return Record(name, named, "it is a folder that cannot be read, a link to a folder, or no regular file")
        with _opened(root / name) as file:
            text = file.read(MAX_ROW + 1)
    except OSError as error:
        return Record(name, named, f"it cannot be read: {error.strerror}")
    problem = _NOT_UTF8 if _NOT_TEXT.search(text) else _TOO_LONG if len(text) > MAX_ROW else ""
    return Record(name, {**named, "text": text.rstrip("\n")}, problem)
