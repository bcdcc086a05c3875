"""JSON Lines and folders, as records of named fields. One that cannot be read does not spoil the rest."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rabbet._batch.scratch import scratch_database
from rabbet._batch.text import MAX_ROW, NOT_UTF8, UNICODE, encoding_of, lines, not_text
from rabbet._core.arguments import nests_deeper
from rabbet._core.errors import InvalidRequest
from rabbet._schemas.digits import Written

_DOCUMENT = re.compile(r'\s*(\[\s*([{"]|$)|\{\s*$)')  # how one JSON value that fills the file begins
_TOO_LONG = f"it is longer than {MAX_ROW >> 20} MiB"
_MAX_DEPTH = 200
_LITTER = ("Thumbs.db", "desktop.ini", "__MACOSX")
# NaN is what pandas has for no value.
_PLAIN = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_EXACT = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else name, parse_float=Written)


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # as a person would look for it
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    line: str = ""  # of JSON, whose numbers have all their digits

    def exact(self) -> dict[str, Any]:
        """The fields, to be written out again."""
        fields = _EXACT.decode(self.line) if self.line else None
        return fields if isinstance(fields, dict) else self.fields


def json_lines(path: Path) -> Iterator[Record]:
    """JSON is Unicode. So one bad line fails alone, and does not make the others Windows-1252."""
    numbered = enumerate(lines(path, encoding_of(path, UNICODE)), 1)
    stripped = ((number, line.removeprefix("\ufeff")) for number, line in numbered)  # joined files have several
    for position, (number, line) in enumerate(each for each in stripped if each[1].strip()):
        record = _json_record(f"line {number}", line)
        if not position and record.problem and _DOCUMENT.match(line):
            raise InvalidRequest(
                f"{path} is a JSON array, or JSON spread over lines, but each row must be one object on a line "
                "of its own: `jq -c '.[]'` turns an array into that"
            )
        yield record


def folder(path: Path, skipped: Collection[Path]) -> Iterator[Record]:
    """In the order of their names, which are sorted on disk since there may be millions."""
    with closing(scratch_database()) as names:
        names.execute("CREATE TABLE files (name)")
        found = _file_names(path.resolve(), "", {os.fspath(each) for each in skipped})
        names.executemany("INSERT INTO files VALUES (?)", ((os.fsencode(name),) for name in found))
        for (name,) in names.execute("SELECT name FROM files ORDER BY name"):
            yield _file_record(path, os.fsdecode(name))


def _json_record(place: str, line: str) -> Record:
    if problem := not_text(line):
        return Record(place, problem=problem)
    try:
        value = _PLAIN.decode(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        return Record(place, problem=f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})")
    except (ValueError, RecursionError):
        return Record(place, problem="its JSON is nested too deeply, or has a number that is too long")
    if line.count("[") + line.count("{") > _MAX_DEPTH and nests_deeper(value, _MAX_DEPTH):  # to be written out again
        return Record(place, problem=f"its JSON is nested deeper than {_MAX_DEPTH} levels")
    if isinstance(value, str | dict):
        return Record(place, {"prompt": value} if isinstance(value, str) else value, line=line)
    return Record(place, problem=f"it must be a JSON object or a string, not {line.strip():.40}")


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
    named, path = {"id": name, "name": name}, root / name
    try:
        if not path.is_file():
            return Record(name, named, "it is a folder that cannot be read, a link to a folder, or no regular file")
        with path.open(encoding=encoding_of(path), errors="surrogateescape") as file:
            text = file.read(MAX_ROW + 1)
    except OSError as error:
        return Record(name, named, f"it cannot be read: {error.strerror}")
    except UnicodeError:
        return Record(name, named, NOT_UTF8)
    if problem := _TOO_LONG if len(text) > MAX_ROW else not_text(text):
        return Record(name, named, problem)
    return Record(name, {**named, "text": text.rstrip("\n")})
