"""Runs a job: finds the rows that the output lacks, and answers them."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._errors import InvalidRequest, RabbetError
from rabbet._jobs.batch.answers import Answer, fields_of
from rabbet._jobs.batch.index import Entry, Index
from rabbet._jobs.batch.output import Output
from rabbet._jobs.batch.progress import Progress, Watcher
from rabbet._jobs.batch.settings import Saved, Settings
from rabbet._jobs.batch.source import Source


def run_job(
    load: Callable[[], Model],
    input_path: Path,
    output_path: Path,
    settings: Settings,
    watcher: Watcher,
    *,
    retry_failed: bool = False,
) -> Progress:
    """Whatever can be refused is, before the model is loaded and before any answer is touched."""
    if input_path.exists() and output_path.exists() and input_path.samefile(output_path):
        raise InvalidRequest(f"{output_path} is the input: name another output")
    output = Output(output_path)
    _begun(output, settings)  # before the input is read, which may take minutes
    source = Source(input_path, settings.prompt, settings.id_field, skipped=(output.path, output.folder))
    with _naming_disk_errors(output), closing(Index()) as index:
        _read_input(source, index)
        with output.locked():
            saved = _begun(output, settings)
            settings = saved.resumed(settings) if saved else settings
            index.pair(output.read(), retry_failed=retry_failed)
            chat = _open_chat(load(), output, settings, saved)
            _tidy(index, output, watcher, sort=False)
            progress = Progress(index.size, *index.count_paired())
            if progress.done < progress.rows:
                watcher.advanced(progress)
                _answer(chat, source, index, output, settings, progress, watcher)
                index.pair(output.read())
            if index.count_paired()[0] < index.size:
                raise InvalidRequest(f"{output.name} was changed while the job ran: the same command fills the gaps")
            _tidy(index, output, watcher, sort=True)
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


def _read_input(source: Source, index: Index) -> None:
    for record in source.records():
        index.add(source.row(record))
    if not index.size:
        raise InvalidRequest(f"{source.path} has no rows")
    if problem := index.first_problem():
        raise InvalidRequest(f"no row of {source.path}{source.guessed} can be used; {problem}")


def _begun(output: Output, settings: Settings) -> Saved | None:
    if saved := output.saved():
        _refuse_changes(output, saved.changes(settings))
    return saved


def _open_chat(model: Model, output: Output, settings: Settings, saved: Saved | None) -> Chat:
    identity = model._backend.identity()
    if saved:
        _refuse_changes(output, ["model"] if saved.model != identity else [])
    else:
        output.save(saved := Saved.begun(settings, identity))
    return model.chat(system=settings.system, now=None if model.capabilities["server"] else saved.now)


def _refuse_changes(output: Output, changes: list[str]) -> None:
    if changes:
        cause = f"{output.name} was begun with a different {' and '.join(changes)}"
        raise InvalidRequest(f"{cause}: go on as it was begun, delete it, or name another output")


def _tidy(index: Index, output: Output, watcher: Watcher, *, sort: bool) -> None:
    """Leaves only the lines that answer a row, so that the output never has a row twice."""
    if orphans := sum(1 for _ in index.orphans()):
        output.set_aside(index.orphans())
        watcher.note(f"Answers to rows that have changed or gone: {orphans:,}, moved to {output.replaced}")
    if (
        index.count_lines() > index.count_paired()[0]
        or any(new_id is not None for _, new_id in index.paired())
        or (sort and any(first > second for (first, _), (second, _) in pairwise(index.paired())))
    ):
        output.rewrite(index.paired())
        if not sort:
            index.pair(output.read())


def _answer(
    chat: Chat, source: Source, index: Index, output: Output, settings: Settings, progress: Progress, watcher: Watcher
) -> None:
    def deliver(entry: Entry, fields: dict[str, Any]) -> None:
        append(answer := Answer(entry.id, output.job, entry.digest, fields))
        progress.done += 1
        if answer.error is not None:
            progress.failed += 1
            watcher.failed(answer.id, answer.error)
        watcher.advanced(progress)

    results = chat.map(_pending_rows(source, index, deliver), schema=settings.schema, **settings.options)
    structured, known = settings.structured, len(chat.messages)
    with output.appending() as append, closing(results):
        for (entry, row), outcome in results:
            progress.fresh += 1
            deliver(entry, fields_of(outcome, structured=structured, row=row, known=known))
    if progress.done < progress.rows:
        raise InvalidRequest(f"{source.path} changed while the job ran: the same command goes on with it as it is")


def _pending_rows(
    source: Source, index: Index, deliver: Callable[[Entry, dict[str, Any]], None]
) -> Iterator[dict[str, Any]]:
    """Reads the input again. Bad rows go straight to `deliver`, and those that have changed wait for the next run."""
    records = enumerate(source.records())
    for entry in index.pending():
        if entry.problem:
            deliver(entry, {"error": entry.problem})
            continue
        row = next((source.row(record) for position, record in records if position == entry.position), None)
        if row and row.digest == entry.digest:
            yield {"id": (entry, row), "messages": row.messages}
