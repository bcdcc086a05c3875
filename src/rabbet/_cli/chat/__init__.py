"""`rabbet chat`. The modules of this package are imported only as it runs, so they may import what is slow."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rabbet._cli.flags import ChatFlags, ModelFlags, expand_flags
from rabbet._core.arguments import Overflow
from rabbet._models.names import is_url


@expand_flags()
def chat(
    *,
    flags: ChatFlags,
    overflow: Annotated[
        Overflow | None, typer.Option(help="What to do when the chat outgrows the context. Default: error.")
    ] = None,
    model_flags: ModelFlags,
) -> None:
    """Talk with a model."""
    from rabbet._cli.chat.conversation import Conversation
    from rabbet._cli.chat.repl import run_interactive, run_piped
    from rabbet._cli.chat.screen import Screen

    schema, options = flags.validate()
    model = model_flags.load()
    conversation = Conversation(model, Screen(), options, system=flags.system, schema=schema, overflow=overflow)
    if sys.stdin and sys.stdin.isatty():
        run_interactive(
            conversation, Path(model.backend.identity() if is_url(model_flags.model) else model_flags.model).name
        )
    elif not run_piped(conversation):
        raise typer.Exit(1)
