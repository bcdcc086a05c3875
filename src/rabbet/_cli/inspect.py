"""`rabbet inspect`"""

import json
from typing import Annotated

import typer

from rabbet._cli import terminal
from rabbet._cli.flags import ModelFlags, expand_flags
from rabbet._core.errors import Unsupported


@expand_flags()
def inspect(
    dialect_only: Annotated[
        bool, typer.Option("--dialect-only", help="Print only the JSON that --dialect takes.")
    ] = False,
    *,
    model_flags: ModelFlags,
) -> None:
    """Show how a model writes reasoning and tool calls, or what a server can do."""
    report = model_flags.load().backend.inspect()
    facts = "".join(f"{name}: {fact}\n" for name, fact in report.facts.items())
    if report.dialect is None:
        if dialect_only:
            raise Unsupported("a server reads its model's dialect itself, so there is none to print")
        terminal.write(facts)
        return
    dialect = json.dumps(report.dialect, indent=2, ensure_ascii=False)
    whole = f"{facts}\nDialect:\n{dialect}\n\nPrompt for a sample turn:\n{report.prompt}"
    terminal.write(f"{dialect if dialect_only else whole}\n")
