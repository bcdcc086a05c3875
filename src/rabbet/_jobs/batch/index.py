"""Which rows of the input have which lines of the output. It is on disk, and is built anew on each run."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rabbet._jobs.batch.answers import Answer
from rabbet._jobs.batch.scratch import scratch_database
from rabbet._jobs.batch.source import Id, Row, bad_row

# Ids are kept as JSON, which tells 1 from "1" and has room for any number.
_TABLES = """
CREATE TABLE rows (position INTEGER PRIMARY KEY, id TEXT, place TEXT, digest TEXT, problem TEXT);
CREATE UNIQUE INDEX ids ON rows (id) WHERE id IS NOT NULL;
CREATE TABLE lines (offset INTEGER PRIMARY KEY, id TEXT, digest TEXT, failed INTEGER);
CREATE TABLE pairs (position INTEGER PRIMARY KEY, offset INTEGER UNIQUE);
"""
# Rows without ids can be equal. The first of them gets the first such line, and so on.
_PAIR = """
INSERT INTO pairs
SELECT position, offset
FROM (SELECT position, digest, row_number() OVER (PARTITION BY digest ORDER BY position) AS nth FROM rows)
JOIN (
    SELECT offset, digest, row_number() OVER (PARTITION BY digest ORDER BY length(id), id, offset) AS nth
    FROM lines WHERE NOT (failed AND ?)
) USING (digest, nth)
ORDER BY position
"""


@dataclass(frozen=True, slots=True)
class Entry:
    position: int
    id: Id
    digest: str
    problem: str


class Index:
    def __init__(self) -> None:
        self._database = scratch_database()
        self._database.executescript(_TABLES)
        self._has_ids = False
        self.size = 0

    def close(self) -> None:
        self._database.close()

    def add(self, row: Row) -> None:
        key = None if row.id is None else json.dumps(row.id)
        values = (self.size, key, json.dumps(row.place), row.digest, row.problem and json.dumps(row.problem))
        if self._database.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?)", values).rowcount:
            self.size += 1
            self._has_ids |= key is not None
        else:
            [(first,)] = self._database.execute("SELECT place FROM rows WHERE id = ?", (key,))
            self.add(bad_row(row.place, None, f"the id {row.id!r:.80} is already that of {json.loads(first)}"))

    def pair(self, lines: Iterable[tuple[int, Answer]], *, retry_failed: bool = False) -> None:
        """Finds each row's line among these."""
        self._database.executescript("DELETE FROM lines; DELETE FROM pairs")
        values = ((offset, json.dumps(line.id), line.digest, "error" in line.fields) for offset, line in lines)
        self._database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?)", values)
        self._database.execute(_PAIR, (retry_failed,))

    def first_problem(self) -> str | None:
        """That of the first row, if no row is sound."""
        [(problem,)] = self._database.execute("SELECT problem FROM rows ORDER BY problem != '', position LIMIT 1")
        return json.loads(problem) if problem else None

    def count_lines(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM lines").fetchone()[0])

    def count_paired(self) -> tuple[int, int]:
        """How many rows have a line, and how many of those failed."""
        [(done, failed)] = self._database.execute("SELECT count(*), total(failed) FROM pairs JOIN lines USING (offset)")
        return done, int(failed)

    def pending(self) -> Iterator[Entry]:
        query = "SELECT position, id, place, digest, problem FROM rows LEFT JOIN pairs USING (position)"
        for position, key, place, digest, problem in self._database.execute(
            f"{query} WHERE offset IS NULL ORDER BY position"
        ):
            row_id = json.loads(self._key(position, key, place))
            yield Entry(position, row_id, digest, problem and json.loads(problem))

    def paired(self) -> Iterator[tuple[int, Id | None]]:
        """The offsets of the rows' lines, in the input's order, each with its new id if the row has moved."""
        query = "SELECT position, rows.id, place, offset, lines.id FROM pairs JOIN rows USING (position)"
        for position, key, place, offset, written in self._database.execute(
            f"{query} JOIN lines USING (offset) ORDER BY position"
        ):
            key = self._key(position, key, place)
            yield offset, None if key == written else json.loads(key)

    def orphans(self) -> Iterator[int]:
        """The offsets of values whose rows have changed or gone."""
        query = "SELECT offset FROM lines LEFT JOIN pairs USING (offset) WHERE position IS NULL AND NOT failed"
        return (offset for (offset,) in self._database.execute(query))

    def _key(self, position: int, key: str | None, place: str) -> str:
        """Among rows that have ids, a number could be taken for another row's."""
        return key or (place if self._has_ids else str(position))
