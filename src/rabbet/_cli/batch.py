"""`rabbet batch`"""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rabbet._cli import terminal
from rabbet._cli.answering import Answering, answers_prompts
from rabbet._cli.loading import Loading, loads_a_model
from rabbet._models.names import is_url

if TYPE_CHECKING:
    from rabbet._batch.progress import Progress

_ROWS_FAILED = 3  # an exit status, apart from those of a job that could not finish
_FAILURES_SHOWN = 10

IdField = Annotated[
    str | None, typer.Option("--id", metavar="NAME", help="The field that has the ids, '' for none. Default: id.")
]
SystemField = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The field with a row's system message, '' for none. Default: system."),
]
Quoted = Annotated[
    bool | None, typer.Option(help="Whether quotation marks enclose a table's cells. Default: as the file shows.")
]


@loads_a_model
@answers_prompts
def batch(
    loading: Loading,
    answering: Answering,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="JSON Lines, CSV, TSV, Parquet or a folder of texts.")
    ],
    output: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="JSON Lines, CSV, TSV or Parquet. If begun, the job goes on.")
    ],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEMPLATE", help="Makes each row's prompt, as in 'Summarise: {text}'.")
    ] = None,
    id_field: IdField = None,
    system_field: SystemField = None,
    quoted: Quoted = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Ask again for the rows that failed.")] = False,
) -> None:
    """Answer every row of a file, and go on where an earlier run stopped."""
    from rabbet._batch.job import run_job
    from rabbet._batch.settings import Settings

    schema, options = answering.read()
    settings = Settings(
        schema=schema,
        system=answering.system,
        prompt=prompt,
        id_field=id_field,
        system_field=system_field,
        quoted=quoted,
        options=options,
    )
    name = None if is_url(loading.model) else Path(loading.model).name
    screen = Screen()
    try:
        progress = run_job(
            loading.load,
            source.expanduser(),
            output.expanduser(),
            settings,
            screen,
            retry_failed=retry_failed,
            name=name,
        )
    finally:
        screen.clear()
    screen.note(progress.describe())
    if progress.failed:
        screen.note(f"The rows that failed say why in {output}. --retry-failed asks for them again.")
        raise typer.Exit(_ROWS_FAILED)


class Screen:
    """A terminal gets one line that changes. A log gets a line now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._due = 0.0
        self._width = 0  # of the line that stands
        self._failures = 0

    def advanced(self, progress: "Progress") -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (0.2 if self._live else 10)
        line = progress.describe()
        if self._live:
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            self.note(line)

    def failed(self, row_id: str | int, error: str) -> None:
        self._failures += 1
        if self._failures <= _FAILURES_SHOWN:
            self.note(f"Row {row_id!r:.80} failed: {error}")

    def note(self, line: str) -> None:
        self.clear()
        terminal.note(line)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
            self._width, self._due = 0, 0
