"""An output that is a table: the input's columns, and beside them one for each field of the answers.

A table cannot be appended to safely, so it is written whole once the job has all its lines.
"""

import csv
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO

from rabbet._batch.answers import Answer
from rabbet._batch.fields import Shape
from rabbet._batch.output import Output
from rabbet._batch.records import FolderReader, Record, as_text
from rabbet._batch.source import Source
from rabbet._core.errors import InvalidRequest
from rabbet._schemas.schema import Schema

Key = tuple[str, ...]  # of a column: ("id",), ("input", name), ("value", *path) or one of the last columns
Pairs = Callable[[], Iterable[tuple[dict[str, Any], Answer]]]  # each row's fields with its answer, from the start

_MAX_DEPTH = 3  # of objects that are spread over columns, since a schema may be recursive
_DETAILS = ("closed", "overruled", "conflicts", "skipped_pages")
_LAST_COLUMNS = {"error": "error", "text": "reply"} | {name: name for name in _DETAILS}  # by field of a line
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-\d+([.,]\d+)*([eE][+-]?\d+)?")


class Export:
    """Made before the input is read, so that it can tell whether that has changed by the end."""

    def __init__(self, output: Output, source: Source) -> None:
        self._output, self._source = output, source
        self._digests = output.folder / "written"  # of the tables that this job wrote, and so may replace
        self._version = _version(source.path)
        if output.suffix == ".parquet":
            from rabbet._batch import parquet  # noqa: F401 (without pyarrow, it fails now and not after the job)
        self._own_digest()

    def write(self, schema: Schema | None) -> None:
        output = self._output
        self._check_input()
        with output.replacing(output.target, "table") as file:
            self._write(schema, file)
            file.flush()
            self._check_input()
            # Both are recorded before either replaces the other, so that a kill leaves a table that is known.
            digests = filter(None, [self._own_digest(), _digest(Path(file.name))])
            with output.replacing(self._digests) as record:
                record.write("\n".join(digests).encode())

    def _write(self, schema: Schema | None, file: BinaryIO) -> None:
        """From Parquet to Parquet, the input's columns are copied with their types."""
        source, suffix = self._source, self._output.suffix
        is_folder, is_copied = source.reader_type is FolderReader, suffix == source.path.suffix.lower() == ".parquet"

        def pairs() -> Iterator[tuple[dict[str, Any], Answer]]:
            # A folder's documents are too long for cells.
            inputs = repeat(dict[str, Any]()) if is_folder or is_copied else map(Record.exact, source.records())
            return zip(inputs, (answer for _, answer in self._output.read()), strict=False)

        taken = source.reader.columns if is_copied else None
        table = _Table(pairs, schema, with_ids=is_folder or not source.has_ids, taken=taken or ())
        if suffix == ".parquet":
            from rabbet._batch.parquet import write_parquet

            write_parquet(file, table.columns, table.rows, source.path if taken else None)
        else:
            _write_csv(table, file, suffix)

    def _check_input(self) -> None:
        if _version(self._source.path) != self._version:
            raise self._source.changed()

    def _own_digest(self) -> str | None:
        """Of the table that is there. Raises if it is somebody else's, or has been edited."""
        output = self._output
        if not output.target.exists() or not output.target.stat().st_size:
            return None
        if not self._digests.exists():
            cause = f"{output.name} exists, and there is nothing in {output.name}.job to show that a job wrote it"
            raise InvalidRequest(f"{cause}: delete it, or name another output")
        if (digest := _digest(output.target)) not in self._digests.read_text().split():
            cause = f"{output.name} has changed since the job wrote it"
            raise InvalidRequest(f"{cause}: rename or delete it, and the same command writes it anew from its answers")
        return digest


class _Table:
    """`columns` has the JSON types that the schema allows in each, by name. No name is among those that are `taken`."""

    def __init__(self, pairs: Pairs, schema: Schema | None, *, with_ids: bool, taken: Sequence[str]) -> None:
        self._pairs, self._with_ids = pairs, with_ids
        self._shape = None if schema is None else Shape.of(schema)
        declared = dict(_declared(self._shape, ("value",)))
        keys = dict.fromkeys([*declared, ("error",)])
        for fields, answer in pairs():
            keys.update(dict.fromkeys(self._cells(fields, answer)))
        order = ["id", "input", "value", *_LAST_COLUMNS.values()]
        self._keys = sorted(keys, key=lambda key: order.index(key[0]))
        names = _names(self._keys, taken)
        self.columns = {names[key]: declared.get(key, set()) for key in self._keys}

    def rows(self) -> Iterator[list[Any]]:
        for fields, answer in self._pairs():
            cells = self._cells(fields, answer)
            yield [cells.get(key) for key in self._keys]

    def _cells(self, fields: dict[str, Any], answer: Answer) -> dict[Key, Any]:
        line = answer.fields
        cells: dict[Key, Any] = {("id",): answer.id} if self._with_ids else {}
        cells |= {("input", name): value for name, value in fields.items()}
        cells |= _flatten(line.get("value", line.get("partial")), self._shape, ("value",))
        return cells | {(name,): line[field] for field, name in _LAST_COLUMNS.items() if field in line}


def _members(shape: Shape | None, key: Key) -> dict[str, Shape]:
    return {name: shape.child(name) for name in shape.properties} if shape and len(key) <= _MAX_DEPTH else {}


def _declared(shape: Shape | None, key: Key) -> Iterator[tuple[Key, set[str]]]:
    if not (members := _members(shape, key)):
        yield key, shape.types if shape else set()
    for name, member in members.items():
        yield from _declared(member, (*key, name))


def _flatten(value: Any, shape: Shape | None, key: Key) -> dict[Key, Any]:
    """Keys that the schema does not name share the column of their object."""
    if not (isinstance(value, dict) and (members := _members(shape, key))):
        return {} if value is None else {key: value}
    others = {name: member for name, member in value.items() if name not in members}
    cells: dict[Key, Any] = {key: others} if others else {}
    for name, member in members.items():
        cells |= _flatten(value.get(name), member, (*key, name))
    return cells


def _names(keys: list[Key], taken: Sequence[str]) -> dict[Key, str]:
    """The input's columns keep their names. Databases do not tell `Name` from `name`."""
    names = {key: key[1] for key in keys if key[0] == "input"}
    used = {name.casefold() for name in (*taken, *names.values())}
    for key in sorted((key for key in keys if key not in names), key=len):
        name = ".".join(key[1:]) or key[0]
        while name.casefold() in used:
            name = f"answer.{name}"
        used.add(name.casefold())
        names[key] = name
    return names


def _write_csv(table: _Table, file: BinaryIO, suffix: str) -> None:
    """Without a byte order mark Excel takes UTF-8 for a code page. Quotes keep a cell from being split at a `;`."""
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    try:
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",", quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, table.columns))
        writer.writerows(map(_cell, row) for row in table.rows())
    finally:
        text.detach()


def _cell(value: object) -> str:
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return () if path.is_dir() else (status.st_ino, status.st_size, status.st_mtime_ns)
