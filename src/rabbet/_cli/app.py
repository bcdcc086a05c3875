"""The commands, and how their failures reach the user."""

import sys
from typing import Annotated

import typer

from rabbet._cli import batch, bench, inspect, models, run, schema, serve, terminal
from rabbet._cli.chat import chat
from rabbet._cli.doctor import doctor, install
from rabbet._cli.eval import evaluate
from rabbet._core.errors import RabbetError

app = typer.Typer(
    help="Language-model conversations on your own machine.",
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.write(f"rabbet {version('rabbet')}\n")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declares the flags that come before a command."""


app.command()(run.run)
app.command()(chat)
app.command()(serve.serve)
app.command()(batch.batch)
app.command("eval")(evaluate)
app.command()(bench.bench)
app.command()(inspect.inspect)
app.command()(schema.schema)
app.command()(models.pull)
app.command("list")(models.list_models)
app.command("rm")(models.remove)
app.command()(doctor)
app.command()(install)


def dispatch(arguments: list[str]) -> int | None:
    """Runs a command, and gives its exit status."""
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        status: int | None = typer.main.get_command(app).main(arguments or ["--help"], "rabbet", standalone_mode=False)
    except (RabbetError, OSError) as error:
        return _fail(str(error), 1)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)
    return status


def _fail(cause: str, status: int) -> int:
    terminal.note(f"rabbet: {cause}")
    return status
