"""`rabbet run`"""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import rabbet
from rabbet._cli import terminal
from rabbet._cli.loading import Loading, loads_a_model
from rabbet._images import read_image
from rabbet._options import Options


@loads_a_model
def run(
    loading: Loading,
    prompt: Annotated[str | None, typer.Argument(help="Piped text follows it, or takes its place.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A JSON Schema file that the reply must fit.")] = None,
    schema_in_prompt: Annotated[bool, typer.Option(help="Show the model the schema.")] = True,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image to show the model. Can be repeated.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always picks the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Let the model reason. Default: as its template has it.")
    ] = None,
    thinking_budget: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The most tokens of reasoning.")
    ] = None,
) -> None:
    """Answer one prompt."""
    if thinking is False and thinking_budget is not None:
        raise rabbet.InvalidRequest("--no-thinking leaves nothing for --thinking-budget to limit: give one of them")
    text = _prompt_text(prompt)
    compiled = None if schema is None else rabbet.Schema(schema)
    Options.of({"temperature": temperature, "max_tokens": max_tokens, "seed": seed})  # before a long download
    images = [read_image(path) for path in image or ()]
    chat = loading.load().chat(system=system)
    began = time.perf_counter()
    stream = chat.stream(
        text,
        images=images,
        schema=compiled,
        include_schema_in_prompt=schema_in_prompt,
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
        thinking=thinking if thinking_budget is None else thinking_budget,
    )
    _show(stream)
    if compiled:
        _ = stream.reply.value  # raises if there is none
    terminal.note(_figures(stream.reply, time.perf_counter() - began))


def _show(stream: "rabbet.Stream") -> None:
    reasoning = False
    for event in stream:
        if isinstance(event, rabbet.ChannelDelta):
            _write_dim(event.text)
        elif reasoning:
            terminal.write("\n", sys.stderr)
        if isinstance(event, rabbet.TextDelta):
            terminal.write(event.text, sys.stdout)
        reasoning = isinstance(event, rabbet.ChannelDelta)
    terminal.write("\n", sys.stdout)


def _write_dim(text: str) -> None:
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        typer.secho(terminal.harmless(text), dim=True, nl=False, err=True)
    else:
        terminal.write(text, sys.stderr)


def _prompt_text(argument: str | None) -> str:
    if argument == "-" or (argument is None and sys.stdin and not sys.stdin.isatty()):
        text = terminal.read_input()
    else:
        text = "\n\n".join(filter(None, [argument, terminal.piped_text()]))
    if not text.strip():
        raise rabbet.InvalidRequest("the prompt is empty: give it as an argument or through a pipe")
    return text


def _figures(reply: "rabbet.Reply", seconds: float) -> str:
    usage = reply.usage
    cut = ", cut off at the limit" if reply.finish_reason == "length" else ""
    return (
        f"{usage.prompt_tokens} tokens read, {usage.completion_tokens} written "
        f"({usage.forced_tokens} forced, {usage.drafted_tokens} drafted) in {seconds:.1f} s{cut}"
    )
