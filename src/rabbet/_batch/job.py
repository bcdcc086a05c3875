"""Runs a job: finds the rows that the output lacks, and answers them."""

import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from rabbet._batch.answers import fields_of
from rabbet._batch.export import Export
from rabbet._batch.index import Entry, Index
from rabbet._batch.openai import Requests, has_requests, refusal, responses
from rabbet._batch.output import Output
from rabbet._batch.progress import Progress, Watcher
from rabbet._batch.settings import FORMAT, Saved, Settings
from rabbet._batch.source import Row, Source
from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._core.errors import InvalidRequest, RabbetError

Results = Generator[tuple[Entry, dict[str, Any]], None, None]  # the fields of each row's line
Ask = Callable[[Iterable[tuple[Entry, Row]]], Results]


def run_job(
    load: Callable[[], Model],
    input_path: Path,
    output_path: Path,
    settings: Settings,
    watcher: Watcher,
    *,
    retry_failed: bool = False,
    name: str | None = None,
) -> Progress:
    """Whatever can be refused is, before the model is loaded and before any answer is touched.

    `name` is the model's, as responses in OpenAI's format show it.
    """
    if input_path.exists() and output_path.exists() and input_path.samefile(output_path):
        raise InvalidRequest(f"{output_path} is the input: name another output")
    output = Output(output_path)
    with _naming_disk_errors(output), closing(Index()) as index:
        source = _open_source(input_path, output, settings, _begun(output, settings))
        export = Export(output, source) if output.is_table else None
        _read_input(source, index, with_others=not export)  # after those checks, since it may take minutes
        for note in source.notes:
            watcher.note(note)
        with output.locked():
            saved = _begun(output, settings)
            settings = saved.resumed(settings) if saved else settings
            index.pair(output.read(), retry_failed=retry_failed)
            saved = _bind(model := load(), output, settings, saved)
            _tidy(index, output, watcher, saved, sort=False)
            progress = Progress(index.size, *index.count_paired())
            if progress.done < progress.rows:
                watcher.advanced(progress)
                if isinstance(source, Requests):
                    ask: Ask = partial(responses, model, name or saved.model)
                else:
                    now = None if model.capabilities["server"] else saved.now
                    ask = partial(_replies, model.chat(system=settings.system, now=now), settings)
                _answer(ask, source, index, output, progress, watcher)
                index.pair(output.read())
            if index.count_paired()[0] < index.size:
                raise InvalidRequest(f"{output.shown} was changed while the job ran: the same command fills the gaps")
            _tidy(index, output, watcher, saved, sort=True)
            if export:
                export.write(settings.schema)
    return progress


@contextmanager
def _naming_disk_errors(output: Output) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename or output.name}: {error.strerror or error}"
        raise RabbetError(f"{cause}. No row is lost: mend that, and the same command goes on") from error
    except sqlite3.OperationalError as error:
        cause = f"the job's index does not fit in the temporary folder ({error})"
        raise RabbetError(f"{cause}: make room there, or set TMPDIR to another") from error


def _open_source(path: Path, output: Output, settings: Settings, saved: Saved | None) -> Source:
    source = Source(
        path,
        settings.prompt,
        settings.id_field,
        skipped=(output.target, output.folder),
        system_field=settings.system_field,
        quoted=settings.quoted,
        strict=not saved or saved.version > 1,
    )
    if settings.prompt is not None or not has_requests(source):
        return source
    if given := settings.given():
        cause = f"{path} is in OpenAI's batch format, where each line says how it is answered"
        raise InvalidRequest(f"{cause}: give no {' and no '.join(given)}")
    if output.is_table:
        raise InvalidRequest(f"{path} is in OpenAI's batch format, whose output is JSON Lines: name a .jsonl")
    return Requests(path)


def _read_input(source: Source, index: Index, *, with_others: bool) -> None:
    for record in source.records():
        index.add(source.row(record), source.others(record) if with_others else {})
    if not index.size:
        raise InvalidRequest(f"{source.path} has no rows")
    if problem := index.first_problem():
        raise InvalidRequest(f"no row of {source.path}{source.guessed} can be used; {problem}")


def _begun(output: Output, settings: Settings) -> Saved | None:
    if saved := output.saved():
        _refuse_changes(output, saved.changes(settings))
    return saved


def _bind(model: Model, output: Output, settings: Settings, saved: Saved | None) -> Saved:
    """Holds the model against the job's, or begins the job with it."""
    identity = model.backend.identity()
    if saved:
        _refuse_changes(output, ["model"] if saved.model != identity else [])
    else:
        output.save(saved := Saved.begun(settings, identity))
    return saved


def _refuse_changes(output: Output, changes: list[str]) -> None:
    if changes:
        cause = f"{output.name} was begun with a different {' and '.join(changes)}"
        raise InvalidRequest(f"{cause}: go on as it was begun, {output.restart}, or name another output")


def _tidy(index: Index, output: Output, watcher: Watcher, saved: Saved, *, sort: bool) -> None:
    """Leaves only the lines that answer a row, so that the output never has a row twice."""
    if orphans := sum(1 for _ in index.orphans()):
        output.set_aside(index.orphans())
        misread = ", or that were misread when the job began" * (saved.version < FORMAT)
        watcher.note(f"Answers to rows that have changed or gone{misread}: {orphans:,}, moved to {output.replaced}")
    if (
        index.count_lines() > index.count_paired()[0]
        or any(entry for _, entry in index.paired())
        or (sort and any(first > second for (first, _), (second, _) in pairwise(index.paired())))
    ):
        output.rewrite(index.paired())
        if not sort:
            index.pair(output.read())


def _answer(ask: Ask, source: Source, index: Index, output: Output, progress: Progress, watcher: Watcher) -> None:
    def deliver(entry: Entry, fields: dict[str, Any]) -> None:
        append(answer := entry.answer(output.job, fields))
        progress.done += 1
        if answer.error is not None:
            progress.failed += 1
            watcher.failed(answer.id, answer.error)
        watcher.advanced(progress)

    with output.appending() as append, closing(ask(_pending_rows(source, index, deliver))) as results:
        for entry, fields in results:
            progress.fresh += 1
            deliver(entry, fields)
    if progress.done < progress.rows:
        raise source.changed()


def _replies(chat: Chat, settings: Settings, rows: Iterable[tuple[Entry, Row]]) -> Results:
    asked = ({"id": (entry, row), "messages": row.messages} for entry, row in rows)
    structured, known = settings.structured, len(chat.messages)
    with closing(chat.map(asked, schema=settings.schema, **settings.options)) as results:
        for (entry, row), outcome in results:
            yield entry, fields_of(outcome, structured=structured, row=row, known=known)


def _pending_rows(
    source: Source, index: Index, deliver: Callable[[Entry, dict[str, Any]], None]
) -> Iterator[tuple[Entry, Row]]:
    """Reads the input again. Bad rows go straight to `deliver`, and those that have changed wait for the next run."""
    records = enumerate(source.records())
    for entry in index.pending():
        if entry.problem:
            deliver(entry, refusal(entry.problem) if isinstance(source, Requests) else {"error": entry.problem})
            continue
        row = next((source.row(record) for position, record in records if position == entry.position), None)
        if row and row.digest == entry.digest:
            yield entry, row
