"""Which rows of the input have which lines of the output. It is on disk, and is built anew on each run."""

import json
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from rabbet._batch.answers import Answer, Fields
from rabbet._batch.records import temporary_database
from rabbet._batch.source import Id, Row, bad_row
from rabbet._schemas.digits import Written, dumps

# Ids are kept as JSON, which tells 1 from "1" and has room for any number.
_TABLES = """
CREATE TABLE rows (
    position INTEGER PRIMARY KEY, id TEXT, place TEXT, digest TEXT, digest_without_id TEXT, problem TEXT, input TEXT
);
CREATE UNIQUE INDEX ids ON rows (id) WHERE id IS NOT NULL;
CREATE TABLE lines (offset INTEGER PRIMARY KEY, id TEXT, digest TEXT, failed INTEGER, outdated INTEGER, input TEXT);
CREATE TABLE pairs (position INTEGER PRIMARY KEY, offset INTEGER UNIQUE);
"""
# Rows without ids can be equal. The first of them gets the first such line, and so on.
_PAIR = """
INSERT INTO pairs
SELECT position, offset
FROM (
    SELECT position, {digest} AS digest, row_number() OVER (PARTITION BY {digest} ORDER BY position) AS nth
    FROM rows WHERE {digest} != '' AND position NOT IN (SELECT position FROM pairs)
)
JOIN (
    SELECT offset, digest, row_number() OVER (PARTITION BY digest ORDER BY length(id), id, offset) AS nth
    FROM lines WHERE NOT (failed AND ?) AND offset NOT IN (SELECT offset FROM pairs)
) USING (digest, nth)
ORDER BY position
"""
_ENTRY = "position, rows.id, place, rows.digest, problem, rows.input"


@dataclass(frozen=True, slots=True)
class Entry:
    position: int
    id: Id
    digest: str
    problem: str
    extra: dict[str, Any]  # the fields of the row that its line repeats

    def answer(self, job: str, fields: Fields) -> Answer:
        kept = {name: value for name, value in fields.items() if name != "input"}
        return Answer(self.id, job, self.digest, kept | ({"input": self.extra} if self.extra else {}))


Results = Generator[tuple[Entry, Fields]]


class Index:
    def __init__(self) -> None:
        self._database = temporary_database()
        self._database.executescript(_TABLES)
        self._has_ids = False
        self.size = 0

    def close(self) -> None:
        self._database.close()

    def add(self, row: Row, extra: dict[str, Any]) -> None:
        key = None if row.id is None else json.dumps(row.id)
        problem = row.problem and json.dumps(row.problem)
        values = (self.size, key, json.dumps(row.place), row.digest, row.digest_without_id, problem, _serialize(extra))
        if self._database.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values).rowcount:
            self.size += 1
            self._has_ids |= key is not None
        else:
            [(first,)] = self._database.execute("SELECT place FROM rows WHERE id = ?", (key,))
            self.add(bad_row(row.place, None, f"the id {row.id!r:.80} is already that of {json.loads(first)}"), extra)

    def pair(self, lines: Iterable[tuple[int, Answer]], *, retry_failed: bool = False) -> None:
        """Finds each row's line among these. A row that has since been given an id keeps its line."""
        self._database.executescript("DELETE FROM lines; DELETE FROM pairs")
        self._database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", (_line(*each) for each in lines))
        self._database.execute(_PAIR.format(digest="digest"), (retry_failed,))
        if self._has_ids and self.count_lines() > self.count_paired()[0]:
            self._database.execute(_PAIR.format(digest="digest_without_id"), (retry_failed,))

    def first_problem(self) -> str | None:
        """That of the first row, if no row is usable."""
        [(problem,)] = self._database.execute("SELECT problem FROM rows ORDER BY problem != '', position LIMIT 1")
        return json.loads(problem) if problem else None

    def count_lines(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM lines").fetchone()[0])

    def count_paired(self) -> tuple[int, int]:
        """How many rows have a line, and how many of those failed."""
        [(done, failed)] = self._database.execute("SELECT count(*), total(failed) FROM pairs JOIN lines USING (offset)")
        return done, int(failed)

    def first_answered(self) -> int | None:
        """The position of the first row that has an answer."""
        [(position,)] = self._database.execute(
            "SELECT min(position) FROM pairs JOIN lines USING (offset) WHERE NOT failed"
        )
        return cast("int | None", position)

    def pending(self) -> Iterator[Entry]:
        query = f"SELECT {_ENTRY} FROM rows LEFT JOIN pairs USING (position) WHERE offset IS NULL ORDER BY position"
        return (self._entry(*columns) for columns in self._database.execute(query))

    def paired(self) -> Iterator[tuple[int, Entry | None]]:
        """The offsets of the rows' lines, in the input's order, each with its row if it must be written anew."""
        differs = "outdated OR lines.digest != rows.digest OR lines.input != rows.input"
        tables = "pairs JOIN rows USING (position) JOIN lines USING (offset)"
        query = f"SELECT offset, lines.id, {differs}, {_ENTRY} FROM {tables} ORDER BY position"
        for offset, written, outdated, *columns in self._database.execute(query):
            yield offset, self._entry(*columns) if outdated or self._key(*columns[:3]) != written else None

    def orphans(self) -> Iterator[int]:
        """The offsets of values whose rows have changed or gone."""
        query = "SELECT offset FROM lines LEFT JOIN pairs USING (offset) WHERE position IS NULL"
        return (offset for (offset,) in self._database.execute(f"{query} AND (outdated OR NOT failed)"))

    def _entry(self, position: int, key: str | None, place: str, digest: str, problem: str, extra: str) -> Entry:
        fields = json.loads(extra, parse_float=Written) if extra else {}
        return Entry(
            position, json.loads(self._key(position, key, place)), digest, problem and json.loads(problem), fields
        )

    def _key(self, position: int, key: str | None, place: str) -> str:
        """Among rows that have ids, a number could be taken for another row's."""
        return key or (place if self._has_ids else str(position))


def _line(offset: int, answer: Answer) -> tuple[object, ...]:
    failed, extra = answer.error is not None, _serialize(answer.fields.get("input"))
    return offset, json.dumps(answer.id), answer.digest, failed, answer.outdated, extra


def _serialize(extra: object) -> str:
    return dumps(extra) if extra else ""
