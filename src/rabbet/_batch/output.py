"""A job's files. The output is only ever appended to, cut back to a whole line, or replaced in one step."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from rabbet._batch.answers import LINE_START, Answer, parse_answer
from rabbet._batch.index import Entry
from rabbet._batch.settings import SavedJob, read_saved
from rabbet._core.errors import InvalidRequest

_SYNC_PERIOD = 5  # seconds of answers that a power cut can cost
_ELSEWHERE = "name another output"
_TABLES = (".csv", ".tsv", ".parquet")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".gz", ".zip")


class Output:
    """The lines are the output itself, or if that is a table, a file in the job's folder."""

    def __init__(self, path: Path) -> None:
        self.name, self.suffix, self.target = path, path.suffix.lower(), path.resolve()
        self.is_table = self.suffix in _TABLES
        self.folder = self.target.with_name(f"{self.target.name}.job")
        self.path = self.folder / "answers.jsonl" if self.is_table else self.target
        self.shown = self.path if self.is_table else path
        self.how_to_restart = f"delete it and {path}.job" if self.is_table else "delete it"
        self._settings = self.folder / "settings.json"
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"the output {path} must be a regular file, which a job can read back")
        if str(path) == "-" or self.suffix in _OTHER_FORMATS:
            raise InvalidRequest(f"the output is a plain file of JSON Lines, or a .csv, .tsv or .parquet, not {path}")
        if not self.target.parent.is_dir():
            raise InvalidRequest(f"cannot write {path}: there is no folder {path.parent}")
        self.job = ""  # the id that its lines carry, once the settings are read or saved

    @property
    def replaced(self) -> Path:
        return self.folder / f"replaced-{self.job}.jsonl"

    def saved_job(self) -> SavedJob | None:
        """The job that the output's rows are of, if it has any."""
        if not self.path.exists() or not self.path.stat().st_size:
            return None
        if not self._settings.exists():
            cause = f"there is no {self.name}.job/{self._settings.name} to show that a job wrote it"
            raise InvalidRequest(f"{self.shown} exists, and {cause}: delete it, or {_ELSEWHERE}")
        saved = read_saved(self._settings)
        self.job = saved.job
        return saved

    def save(self, saved: SavedJob) -> None:
        with self.replacing(self._settings) as file:
            file.write(saved.serialize())
        self.job = saved.job

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(exist_ok=True)
        try:
            held = FileLock(self.folder / "lock").acquire(blocking=False)
        except Timeout as error:
            raise InvalidRequest(f"another job is writing {self.name}: wait for it, or {_ELSEWHERE}") from error
        with held:
            yield

    def read(self) -> Iterator[tuple[int, Answer]]:
        """Each answer with its offset. A last line that was being written when the job died is repaired."""
        if not self.path.exists():
            return
        with self.path.open("r+b") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if answer := parse_answer(line):
                    if answer.job != self.job:
                        cause = f"line {number} of {self.shown} is of a job with another model or other settings"
                        raise InvalidRequest(f"{cause}: delete the lines of job {answer.job!r:.20}, or {_ELSEWHERE}")
                    yield offset, answer
                    if not line.endswith(b"\n"):
                        file.write(b"\n")
                elif not line.endswith(b"\n") and _is_torn(line):
                    file.truncate(offset)
                elif line.strip():
                    cause = f"line {number} of {self.shown} is not a row that this job wrote"
                    raise InvalidRequest(f"{cause}: delete that line, or {_ELSEWHERE}")
                offset += len(line)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Answer], None]]:
        synced = time.monotonic()

        def append(answer: Answer) -> None:
            nonlocal synced
            file.write(answer.serialize())
            file.flush()
            if time.monotonic() > synced + _SYNC_PERIOD:
                _sync(file)
                synced = time.monotonic()

        with self.path.open("ab") as file:
            yield append
            _sync(file)

    def archive(self, offsets: Iterable[int]) -> None:
        with self.path.open("rb") as old, self.replacing(self.replaced) as new:
            if self.replaced.exists():
                with self.replaced.open("rb") as earlier:
                    shutil.copyfileobj(earlier, new)
            new.writelines(_line_at(old, offset) for offset in offsets)

    def rewrite(self, kept: Iterable[tuple[int, Entry | None]]) -> None:
        """Keeps the lines at these offsets, in this order, each written anew for its row if it has one."""
        with self.replacing(self.path) as new, self.path.open("rb") as old:
            for offset, entry in kept:
                line = _line_at(old, offset)
                answer = entry and parse_answer(line)
                new.write(entry.answer(self.job, answer.fields).serialize() if entry and answer else line)

    @contextmanager
    def replacing(self, target: Path, temporary_name: str = "draft") -> Iterator[BinaryIO]:
        temporary = self.folder / temporary_name
        try:
            with temporary.open("wb") as file:
                if original := next((path for path in (self.target, self.path) if path.exists()), None):
                    shutil.copymode(original, temporary)
                yield file
                _sync(file)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def _is_torn(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return LINE_START.startswith(line.rstrip(b"\0")[: len(LINE_START)])  # a power cut can leave zeros
    return False


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
