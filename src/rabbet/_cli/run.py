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
from rabbet._options import AnswerArguments, Fallback, Options


@loads_a_model
def run(
    loading: Loading,
    prompt: Annotated[str | None, typer.Argument(help="Piped text follows it, or takes its place.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A JSON Schema file that the reply must fit.")] = None,
    schema_in_prompt: Annotated[bool, typer.Option(help="Show the model the schema.")] = True,
    regex: Annotated[str | None, typer.Option(help="A regular expression that the whole reply must match.")] = None,
    grammar: Annotated[Path | None, typer.Option(help="A GBNF file that the reply must fit.")] = None,
    close_on_length: Annotated[bool, typer.Option(help="End the value validly within --max-tokens.")] = False,
    max_retries: Annotated[
        int | None, typer.Option(metavar="N", help="How often an invalid reply is asked for again. Default: 3.")
    ] = None,
    fallback: Annotated[Fallback, typer.Option(help="What follows an invalid reply.")] = "retry",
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
    options: AnswerArguments = {
        "include_schema_in_prompt": schema_in_prompt,
        "regex": regex,
        "grammar": None if grammar is None else _read_grammar(grammar),
        "close_on_length": close_on_length,
        "max_retries": max_retries,
        "fallback": fallback,
        "temperature": temperature,
        "max_tokens": max_tokens,
        "seed": seed,
        "thinking": thinking if thinking_budget is None else thinking_budget,
    }
    Options.of(options).check_constraint(has_schema=compiled is not None)  # before a long download
    images = [read_image(path) for path in image or ()]
    chat = loading.load().chat(system=system)
    began = time.perf_counter()
    stream = chat.stream(text, images=images, schema=compiled, **options)
    _show(stream._irrevocable())
    if compiled or grammar or regex is not None:
        _ = stream.reply.value  # raises if there is none
    if closed := stream.reply.closed:
        terminal.note(f"Cut short or filled in: {', '.join(path or '/' for path in closed)}")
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
        if isinstance(event, rabbet.Retry):
            terminal.note(f"Trying again, because {event.reason}")
        reasoning = isinstance(event, rabbet.ChannelDelta)
    terminal.write("\n", sys.stdout)


def _write_dim(text: str) -> None:
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        typer.secho(terminal.harmless(text), dim=True, nl=False, err=True)
    else:
        terminal.write(text, sys.stderr)


def _read_grammar(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise rabbet.InvalidRequest(f"cannot read the grammar {path}: {error.strerror}", "grammar") from error
    except UnicodeDecodeError as error:
        raise rabbet.InvalidRequest(f"the grammar {path} is not UTF-8 text: save it as UTF-8", "grammar") from error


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
