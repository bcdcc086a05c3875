"""An output that is a table. It cannot be added to safely, so it is written whole once the job has all its lines."""

import csv
import hashlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rabbet._batch.answers import Answer
from rabbet._batch.output import Output
from rabbet._batch.sheet import Sheet
from rabbet._batch.source import Source
from rabbet._batch.template import as_text
from rabbet._core.errors import InvalidRequest
from rabbet._schemas.schema import Schema

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-\d+([.,]\d+)*([eE][+-]?\d+)?")


class Export:
    """Made before the input is read, so that it can tell whether that has changed by the end."""

    def __init__(self, output: Output, source: Source) -> None:
        self._output, self._source = output, source
        self._digests = output.folder / "written"  # of the tables that this job wrote, and so may replace
        self._stamp = _stamp(source.path)
        if output.suffix == ".parquet":
            from rabbet._batch import parquet  # noqa: F401 (without pyarrow, it fails now and not after the job)
        self._own_digest()

    def write(self, schema: Schema | None) -> None:
        output = self._output
        self._check_input()
        with output.replacing(output.target, "table") as file:
            if output.suffix == ".parquet":
                self._write_parquet(schema, file)
            else:
                _write_text(Sheet(self._pairs, schema, with_ids=self._adds_ids), file, output.suffix)
            file.flush()
            self._check_input()
            # Both are noted before either replaces the other, so that a kill leaves a table that is known.
            digests = filter(None, [self._own_digest(), _digest(Path(file.name))])
            with output.replacing(self._digests) as note:
                note.write("\n".join(digests).encode())

    def _write_parquet(self, schema: Schema | None, file: BinaryIO) -> None:
        from rabbet._batch import parquet

        source = self._source
        beside = source.path if source.kind == "parquet" else None
        pairs, taken = (self._answers, parquet.names(beside)) if beside else (self._pairs, ())
        parquet.write(Sheet(pairs, schema, with_ids=self._adds_ids, taken=taken), file, beside)

    @property
    def _adds_ids(self) -> bool:
        return self._source.kind == "folder" or not self._source.has_ids

    def _answers(self) -> Iterator[tuple[dict[str, Any], Answer]]:
        return (({}, answer) for _, answer in self._output.read())

    def _pairs(self) -> Iterator[tuple[dict[str, Any], Answer]]:
        if self._source.kind == "folder":  # a whole document is too much for a cell
            return self._answers()
        rows = zip(self._source.records(), self._output.read(), strict=False)
        return ((record.exact(), answer) for record, (_, answer) in rows)

    def _check_input(self) -> None:
        if _stamp(self._source.path) != self._stamp:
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


def _write_text(sheet: Sheet, file: BinaryIO, suffix: str) -> None:
    """Without a byte order mark Excel takes UTF-8 for a code page. Quotes keep a cell from being split at a `;`."""
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    try:
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",", quoting=csv.QUOTE_ALL)
        writer.writerow(_cell(column.name) for column in sheet.columns)
        writer.writerows(map(_cell, row) for row in sheet.rows())
    finally:
        text.detach()


def _cell(value: object) -> str:
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return () if path.is_dir() else (status.st_ino, status.st_size, status.st_mtime_ns)
