"""The `rabbet` command."""

import os
import sys
from typing import NoReturn

import typer

from rabbet._cli import models, run, serve, terminal
from rabbet._errors import RabbetError

_INTERRUPTED = 130

app = typer.Typer(
    help="Language-model conversations on your own machine.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(serve.serve)
app.command()(models.pull)
app.command("list")(models.list_models)
app.command("rm")(models.remove)


def main() -> NoReturn:
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        status = typer.main.get_command(app).main(sys.argv[1:] or ["--help"], "rabbet", standalone_mode=False)
    except RabbetError as error:
        status = _complain(str(error), 1)
    except typer.TyperException as error:
        status = _complain(error.format_message(), 2)
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED
    if status == _INTERRUPTED:
        os._exit(status)  # an orderly exit would wait for the batch that llama.cpp is in
    sys.exit(status)


def _complain(cause: str, status: int) -> int:
    terminal.note(f"rabbet: {cause}")
    return status
