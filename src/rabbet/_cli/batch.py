"""`rabbet batch`"""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rabbet._cli import terminal
from rabbet._cli.flags import AnswerFlags, DocumentFlags, InputFlags, ModelFlags, as_text, expand_flags
from rabbet._core.arguments import InputType
from rabbet._core.errors import InvalidRequest
from rabbet._models.names import is_url

if TYPE_CHECKING:
    from rabbet._batch.job import Progress

_ROWS_FAILED = 3  # an exit status, apart from those of a job that could not finish
_FAILURES_SHOWN = 10


@expand_flags()
def batch(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="JSON Lines, CSV, TSV, Excel, Parquet or a folder of documents.")
    ],
    output: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="JSON Lines, CSV, TSV or Parquet. If begun, the job goes on.")
    ],
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEMPLATE", callback=as_text, help="Makes each row's prompt, as in 'Summarise: {text}'."),
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Ask again for the rows that failed.")] = False,
    prefix_cache: Annotated[
        bool,
        typer.Option(
            envvar="RABBET_PREFIX_CACHE",
            help="Keep the KV cache of what all rows begin with in $RABBET_HOME/prefixes, for later runs.",
        ),
    ] = True,
    embed: Annotated[bool, typer.Option("--embed", help="Embed each row's text, or its --prompt.")] = False,
    input_type: Annotated[InputType | None, typer.Option(help="With --embed: which of the model's prompts.")] = None,
    dimensions: Annotated[int | None, typer.Option(min=1, help="With --embed: the values to keep of a vector.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="With --embed: cut a text that is too long.")] = False,
    *,
    input_flags: InputFlags,
    flags: AnswerFlags,
    document_flags: DocumentFlags,
    model_flags: ModelFlags,
) -> None:
    """Answer every row of a file, and go on where an earlier run stopped."""
    from rabbet._batch.job import run_job
    from rabbet._batch.settings import Embedding, Settings
    from rabbet._cli.python_schema import ImportedSchema
    from rabbet._core.home import home
    from rabbet._engine.kv.prefix_files import PrefixFiles

    schema, options = flags.validate()
    document_flags.validate(has_schema=schema is not None)
    embedding = Embedding(input_type=input_type, dimensions=dimensions, truncate=truncate)
    if not embed and embedding != Embedding():
        raise InvalidRequest("--input-type, --dimensions and --truncate are for embedding: add --embed")
    settings = Settings(
        embedding=embedding if embed else None,
        schema=schema,
        schema_code=schema.code if isinstance(schema, ImportedSchema) else None,
        system=flags.system,
        prompt=prompt,
        options=options,
        **vars(input_flags),
        **vars(document_flags),
    )
    name = None if is_url(model_flags.model) else Path(model_flags.model).name
    paths = source.expanduser(), output.expanduser()
    reporter, files = ProgressLine(), PrefixFiles(home() / "prefixes") if prefix_cache else None
    try:
        progress = run_job(
            model_flags.load, *paths, settings, reporter, retry_failed=retry_failed, name=name, prefix_files=files
        )
    finally:
        reporter.clear()
    reporter.note(progress.describe())
    if progress.failed:
        reporter.note(f"The rows that failed say why in {output}. --retry-failed asks for them again.")
        raise typer.Exit(_ROWS_FAILED)


class ProgressLine:
    """A terminal gets one line that changes. A log gets a line now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._due = 0.0
        self._width = 0  # of the line that is shown
        self._failures = 0

    def update(self, progress: "Progress") -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (0.2 if self._live else 10)
        line = progress.describe()
        if self._live:
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            self.note(line)

    def row_failed(self, row_id: str | int, error: str) -> None:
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
