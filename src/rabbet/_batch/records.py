"""Reads an input as records of named fields: the base class of all readers, JSON Lines and documents.

A record that cannot be read carries its problem, and does not spoil the rest.
"""

import json
import os
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from rabbet._batch.fields import fold_name
from rabbet._core.arguments import nests_deeper
from rabbet._core.errors import InvalidRequest
from rabbet._documents.document import Document, Unreadable
from rabbet._documents.read import read_file
from rabbet._documents.text import detect_encoding, read_lines, text_problem
from rabbet._schemas.digits import Written, dumps

_DOCUMENT = re.compile(r'\s*(\[\s*([{"]|$)|\{\s*$)')  # how one JSON value that fills the file begins
_MAX_DEPTH = 200
_HIDDEN = (".", "~$")  # the second is how Word and Excel mark a file as open
_SYSTEM_FILES = ("Thumbs.db", "desktop.ini", "__MACOSX")
_SYNONYMS = {"id": ("customid",), "system": ("systemprompt", "systemmessage")}
# NaN is what pandas has for no value.
_PLAIN = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_EXACT = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else name, parse_float=Written)


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # as a person would look for it
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    line: str = ""  # of JSON, whose numbers have all their digits
    document: Document | None = None  # whose text is the field `text`

    def exact(self) -> dict[str, Any]:
        """The fields, to be written out again."""
        fields = _EXACT.decode(self.line) if self.line else None
        return fields if isinstance(fields, dict) else self.fields


@dataclass(frozen=True)
class ReadOptions:
    needed: Sequence[str]  # the columns that a header must have
    quoted: bool | None  # whether quotation marks enclose cells; None to detect it
    skipped: Collection[Path]  # the job's own files, in case they are inside the input


class Reader(ABC):
    """One kind of input. `source.reader_type` chooses among them."""

    default_prompt: str | None = None  # without one, a record has its own `prompt` or `messages`
    columns: tuple[str, ...] | None = None  # if the input has a header
    notes: Sequence[str] = ()  # how the input is read, where that is not plain to see

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """From the start, each time that it is called."""


class JsonLinesReader(Reader):
    def records(self) -> Iterator[Record]:
        numbered = enumerate(read_lines(self.path, detect_encoding(self.path, unicode_only=True)), 1)  # as JSON is
        stripped = ((number, line.removeprefix("\ufeff")) for number, line in numbered)  # joined files have several
        for position, (number, line) in enumerate(each for each in stripped if each[1].strip()):
            record = _json_record(f"line {number}", line)
            if not position and record.problem and _DOCUMENT.match(line):
                raise InvalidRequest(
                    f"{self.path} is a JSON array, or JSON spread over lines, but each row must be one object on a "
                    "line of its own: `jq -c '.[]'` turns an array into that"
                )
            yield record


def _json_record(place: str, line: str) -> Record:
    if problem := text_problem(line):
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


class FolderReader(Reader):
    default_prompt = "{text}"

    def records(self) -> Iterator[Record]:
        """In the order of their names, which are sorted on disk since there may be millions."""
        if self.path.is_file():  # one document
            yield _file_record(self.path.parent, self.path.name)
            return
        with closing(temporary_database()) as names:
            names.execute("CREATE TABLE files (name)")
            found = _file_names(self.path.resolve(), "", set(map(os.fspath, self.options.skipped)))
            names.executemany("INSERT INTO files VALUES (?)", ((os.fsencode(name),) for name in found))
            for (name,) in names.execute("SELECT name FROM files ORDER BY name"):
                yield _file_record(self.path, os.fsdecode(name))


def temporary_database() -> sqlite3.Connection:
    """SQLite keeps a database without a name in a temporary file, which not even a killed process leaves behind."""
    database = sqlite3.connect("")
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE")
    return database


def _file_names(path: Path, prefix: str, skipped: set[str]) -> Iterator[str]:
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith(_HIDDEN) or entry.name in _SYSTEM_FILES or entry.path in skipped:
                continue
            if entry.is_dir(follow_symlinks=False):
                try:
                    yield from _file_names(Path(entry.path), f"{prefix}{entry.name}/", skipped)
                except PermissionError:  # such as lost+found, which then fails as one row
                    yield prefix + entry.name
            else:
                yield prefix + entry.name


def _file_record(root: Path, name: str) -> Record:
    fields, path = {"id": name, "name": name}, root / name
    try:
        if not path.is_file():
            return Record(name, fields, "it is a folder that cannot be read, a link to a folder, or no regular file")
        document = read_file(path)
    except OSError as error:
        return Record(name, fields, f"it cannot be read: {error.strerror}")
    except Unreadable as error:
        return Record(name, fields, str(error))
    return Record(name, {**fields, "text": document.text}, document=document)


def matching_names(names: Sequence[str], wanted: str) -> list[str]:
    """The names that stand for the one that is wanted: "ID" is "id", unless another has that very name."""
    found = [name for name in names if name == wanted]
    for each in (fold_name(wanted), *_SYNONYMS.get(wanted, ())):
        found = found or [name for name in names if fold_name(name) == each and not name.startswith("_")]  # no `_id`
    return found


def unique_names(names: Iterable[str]) -> list[str]:
    """A name for each column, although a header may repeat one or leave it blank."""
    given = [name or f"column {number}" for number, name in enumerate(names, 1)]
    reserved, taken = set(given), dict[str, None]()
    for name in given:
        numbered = (other for number in count(2) if (other := f"{name} ({number})") not in reserved)
        reserved.add(name := next(numbered) if name in taken else name)
        taken[name] = None
    return list(taken)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else dumps(value, ensure_ascii=False)
