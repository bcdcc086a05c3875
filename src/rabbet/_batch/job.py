"""Runs a job: finds the rows that the output lacks, and answers them."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Protocol

from rabbet._backends.local.backend import LocalBackend
from rabbet._batch.answers import Fields
from rabbet._batch.embeddings import embeddings
from rabbet._batch.export import Export
from rabbet._batch.index import Entry, Index
from rabbet._batch.openai import RequestSource, has_requests, responses
from rabbet._batch.output import Output
from rabbet._batch.prefix import Ask, SharedText, with_prefix_cache
from rabbet._batch.records import FolderReader
from rabbet._batch.replies import replies
from rabbet._batch.settings import FORMAT, SavedJob, Settings
from rabbet._batch.source import Id, Row, Source
from rabbet._chat.model import Model
from rabbet._core.errors import InvalidRequest, RabbetError
from rabbet._engine.kv.prefix_files import PrefixFiles


@dataclass
class Progress:
    rows: int
    done: int  # with the failed ones
    failed: int
    answered: int = 0  # the rows that the model has answered in this run
    began: float = field(default_factory=time.monotonic)

    def describe(self) -> str:
        parts = [f"{self.done:,} of {self.rows:,} rows", f"{self.failed:,} failed"]
        if self.answered and (seconds := time.monotonic() - self.began):
            rate = self.answered / seconds
            parts.append(f"{rate:,.0f} rows/s" if rate >= 100 else f"{rate:.3g} rows/s")
            left = self.rows - self.done
            duration = timedelta(seconds=round(left / rate if left else seconds))
            parts.append(f"{duration} left" if left else f"in {duration}")
        return ", ".join(parts)


class Reporter(Protocol):
    """Shows the user how a job goes."""

    def update(self, progress: Progress) -> None: ...

    def row_failed(self, row_id: Id, error: str) -> None: ...

    def note(self, line: str) -> None: ...


def run_job(
    load: Callable[[], Model],
    input_path: Path,
    output_path: Path,
    settings: Settings,
    reporter: Reporter,
    *,
    retry_failed: bool = False,
    name: str | None = None,
    prefix_files: PrefixFiles | None = None,
) -> Progress:
    """Whatever can be refused is, before the model is loaded and before any answer is touched.

    `name` is the model's, as responses in OpenAI's format show it. `prefix_files` keeps the state of what the rows
    share for other runs.
    """
    if input_path.exists() and output_path.exists() and input_path.samefile(output_path):
        raise InvalidRequest(f"{output_path} is the input: name another output")
    output = Output(output_path)
    if prefix_files:
        prefix_files.evict()  # even for a job that will use none of them
    with _explain_disk_errors(output), closing(Index()) as index:
        source = _open_source(input_path, output, settings, _saved_job(output, settings))
        export = Export(output, source) if output.is_table else None
        shared = SharedText(settings)
        _read_input(source, index, shared, with_extra=not export)  # after those checks, since it may take minutes
        for note in source.notes + ([] if settings.embedding else shared.advice()):
            reporter.note(note)
        with output.locked():
            saved = _saved_job(output, settings)
            settings = saved.resumed(settings) if saved else settings
            index.pair(output.read(), retry_failed=retry_failed)
            identity = (model := load()).backend.identity()
            if not saved:
                output.save(saved := SavedJob.create(settings, identity))
            _refuse_changes(output, ["model"] if saved.model != identity else [])
            _compact(index, output, reporter, saved, sort=False)
            progress = Progress(index.size, *index.count_paired())
            if progress.done < progress.rows:
                reporter.update(progress)
                if isinstance(source, RequestSource):
                    adapter, answered = settings.options.get("adapter"), _answered_row(source, index)
                    ask: Ask = partial(responses, model, name or saved.model, adapter, answered)
                elif settings.embedding:
                    ask = partial(embeddings, model, settings.embedding)
                elif model.capabilities["kind"] == "embedding":
                    raise InvalidRequest("this is an embedding model, which writes no replies: add --embed")
                else:
                    now = None if model.capabilities["server"] else saved.now
                    ask = partial(replies, model.chat(system=settings.system, now=now), settings)
                if prefix_files and isinstance(model.backend, LocalBackend):
                    ask = with_prefix_cache(ask, model.backend, prefix_files, shared, reporter.note)
                _answer_pending(ask, source, index, output, progress, reporter)
                index.pair(output.read())
            if index.count_paired()[0] < index.size:
                raise InvalidRequest(f"{output.shown} was changed while the job ran: the same command fills the gaps")
            _compact(index, output, reporter, saved, sort=True)
            if export:
                export.write(settings.schema)
    return progress


@contextmanager
def _explain_disk_errors(output: Output) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename or output.name}: {error.strerror or error}"
        raise RabbetError(f"{cause}. No row is lost: mend that, and the same command goes on") from error
    except sqlite3.OperationalError as error:
        cause = f"the job's index does not fit in the temporary folder ({error})"
        raise RabbetError(f"{cause}: make room there, or set TMPDIR to another") from error


def _open_source(path: Path, output: Output, settings: Settings, saved: SavedJob | None) -> Source:
    source = Source(
        path,
        "{text}" if settings.embedding and settings.prompt is None else settings.prompt,
        settings.id_field,
        skipped=(output.target, output.folder),
        system_field="" if settings.embedding else settings.system_field,
        quoted=settings.quoted,
        first_format=saved is not None and saved.version == 1,
    )
    if source.reader_type is FolderReader:
        return source
    if settings.part_size or settings.skip_scans:
        raise InvalidRequest(f"--part-size and --skip-scans are for a document or a folder, which {path} is not")
    if settings.prompt is not None or not has_requests(source):
        return source
    if given := [each for each in settings.given() if each != "adapter"]:
        cause = f"{path} is in OpenAI's batch format, where each line says how it is answered"
        raise InvalidRequest(f"{cause}: give no {' and no '.join(given)}")
    if output.is_table:
        raise InvalidRequest(f"{path} is in OpenAI's batch format, whose output is JSON Lines: name a .jsonl")
    return RequestSource(path, id_field="custom_id")


def _read_input(source: Source, index: Index, shared: SharedText, *, with_extra: bool) -> None:
    for record in source.records():
        index.add(row := source.row(record), source.extra_fields(record) if with_extra else {})
        shared.add(row)
    if not index.size:
        raise InvalidRequest(f"{source.path} has no rows")
    if problem := index.first_problem():
        raise source.unusable(problem)


def _saved_job(output: Output, settings: Settings) -> SavedJob | None:
    if saved := output.saved_job():
        _refuse_changes(output, saved.changes(settings))
    return saved


def _refuse_changes(output: Output, changes: list[str]) -> None:
    if changes:
        cause = f"{output.name} was begun with a different {' and '.join(changes)}"
        raise InvalidRequest(f"{cause}: go on as it was begun, {output.how_to_restart}, or name another output")


def _compact(index: Index, output: Output, reporter: Reporter, saved: SavedJob, *, sort: bool) -> None:
    """Leaves only the lines that answer a row, so that the output never has a row twice."""
    if orphans := sum(1 for _ in index.orphans()):
        output.archive(index.orphans())
        misread = ", or that were misread when the job began" * (saved.version < FORMAT)
        reporter.note(f"Answers to rows that have changed or gone{misread}: {orphans:,}, moved to {output.replaced}")
    if (
        index.count_lines() > index.count_paired()[0]
        or any(entry for _, entry in index.paired())
        or (sort and any(first > second for (first, _), (second, _) in pairwise(index.paired())))
    ):
        output.rewrite(index.paired())
        if not sort:
            index.pair(output.read())


def _answer_pending(
    ask: Ask, source: Source, index: Index, output: Output, progress: Progress, reporter: Reporter
) -> None:
    def write(entry: Entry, fields: Fields) -> None:
        append(answer := entry.answer(output.job, fields))
        progress.done += 1
        if answer.error is not None:
            progress.failed += 1
            reporter.row_failed(answer.id, answer.error)
        reporter.update(progress)

    with output.appending() as append, closing(ask(_pending_rows(source, index, write))) as results:
        for entry, fields in results:
            progress.answered += 1
            write(entry, fields)
    if progress.done < progress.rows:
        raise source.changed()


def _answered_row(source: Source, index: Index) -> Row | None:
    position = index.first_answered()
    rows = () if position is None else map(source.row, islice(source.records(), position, None))
    return next((row for row in rows if not row.problem), None)


def _pending_rows(source: Source, index: Index, write: Callable[[Entry, Fields], None]) -> Iterator[tuple[Entry, Row]]:
    """Reads the input again. Bad rows go straight to `write`, and those that have changed wait for the next run."""
    records = enumerate(source.records())
    for entry in index.pending():
        if entry.problem:
            write(entry, source.failure(entry.problem))
            continue
        row = next((source.row(record) for position, record in records if position == entry.position), None)
        if row and row.digest == entry.digest:
            yield entry, row
