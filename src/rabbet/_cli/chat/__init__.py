"""`rabbet chat`. The modules of this package are imported only as it runs, so they may import what is slow."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from rabbet._cli.flags import ChatFlags, ModelFlags, expand_flags
from rabbet._core.arguments import Overflow
from rabbet._core.errors import InvalidRequest
from rabbet._models.names import is_url


@expand_flags()
def chat(
    *,
    flags: ChatFlags,
    overflow: Annotated[
        Overflow | None, typer.Option(help="What to do when the chat outgrows the context. Default: error.")
    ] = None,
    mcp: Annotated[Path | None, typer.Option(help="An mcpServers file, whose tools the model may call.")] = None,
    mcp_timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For an MCP server to start, and for each call. Default: 60."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Run the model's calls without asking.")] = False,
    model_flags: ModelFlags,
) -> None:
    """Talk with a model."""
    from rabbet._cli.chat.conversation import Conversation
    from rabbet._cli.chat.repl import run_interactive, run_piped
    from rabbet._cli.chat.screen import Screen
    from rabbet._cli.chat.tools import Approval, start_servers

    schema, options = flags.validate()
    interactive, screen = sys.stdin and sys.stdin.isatty(), Screen()
    if not mcp and (yes or mcp_timeout is not None):
        raise InvalidRequest("--yes and --mcp-timeout are for the tools of --mcp FILE")
    if mcp and not (interactive or yes):
        raise InvalidRequest("without a terminal nobody can approve a call: give --yes to run them all")
    with ExitStack() as stack:
        servers = start_servers(mcp, mcp_timeout, stack, screen) if mcp else []
        model = model_flags.load()
        conversation = Conversation(
            model,
            screen,
            options,
            system=flags.system,
            schema=schema,
            overflow=overflow,
            tools=servers,
            approve=Approval(screen, asks=not yes),
        )
        if interactive:
            title = Path(model.backend.identity() if is_url(model_flags.model) else model_flags.model).name
            run_interactive(conversation, title)
        elif not run_piped(conversation):
            raise typer.Exit(1)
