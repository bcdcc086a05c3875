"""`rabbet chat`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

import rabbet
from rabbet._cli.answering import TEMPERATURE_HELP
from rabbet._cli.loading import Loading, loads_a_model
from rabbet._core.arguments import AnswerArguments, Overflow
from rabbet._models.names import is_url


@loads_a_model
def chat(
    loading: Loading,
    schema: Annotated[Path | None, typer.Option(help="A JSON Schema file that replies must fit.")] = None,
    schema_in_prompt: Annotated[bool, typer.Option(help="Show the model the schema.")] = True,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help=TEMPERATURE_HELP)] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    overflow: Annotated[
        Overflow | None, typer.Option(help="What to do when the chat outgrows the context. Default: error.")
    ] = None,
) -> None:
    """Talk with a model."""
    from rabbet._cli.chat.conversation import Conversation
    from rabbet._cli.chat.loop import follow_script, talk
    from rabbet._cli.chat.screen import Screen

    options: AnswerArguments = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    options["include_schema_in_prompt"] = schema_in_prompt
    from rabbet._core.options import Options

    Options.of(options)  # a flag cannot be mended from inside the chat, so it is checked first
    compiled = None if schema is None else rabbet.Schema(schema)
    model = loading.load()
    conversation = Conversation(model, Screen(), options, system=system, schema=compiled, overflow=overflow)
    if sys.stdin and sys.stdin.isatty():
        talk(conversation, Path(model.backend.identity() if is_url(loading.model) else loading.model).name)
    elif not follow_script(conversation):
        raise typer.Exit(1)
