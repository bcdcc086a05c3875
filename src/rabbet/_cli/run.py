"""`rabbet run`"""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import rabbet
from rabbet._cli import terminal
from rabbet._cli.flags import AnswerFlags, ModelFlags, expand_flags
from rabbet._core.images import read_image


@expand_flags()
def run(
    prompt: Annotated[str | None, typer.Argument(help="Piped text follows it, or takes its place.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image to show the model. Can be repeated.")] = None,
    *,
    flags: AnswerFlags,
    model_flags: ModelFlags,
) -> None:
    """Answer one prompt."""
    text = _prompt_text(prompt)
    schema, options = flags.validate()
    images = [read_image(path) for path in image or ()]
    chat = model_flags.load().chat(system=flags.system)
    began = time.perf_counter()
    stream = chat.stream(text, images=images, schema=schema, **options)
    _show(stream.append_only())
    if schema or flags.grammar or flags.regex is not None:
        _ = stream.reply.value  # raises if there is none
    for line in terminal.reply_warnings(stream.reply):
        terminal.note(line)
    terminal.note(_usage_line(stream.reply, time.perf_counter() - began))


def _show(stream: "rabbet.Stream") -> None:
    renderer = terminal.PlainRenderer()
    for event in stream:
        text = event.text if isinstance(event, rabbet.TextDelta | rabbet.ChannelDelta) else ""
        renderer.add(text, reasoning=isinstance(event, rabbet.ChannelDelta))
        if isinstance(event, rabbet.Retry):
            terminal.note(f"Trying again, because {event.reason}")
    renderer.close()


def _prompt_text(argument: str | None) -> str:
    if argument == "-" or (argument is None and sys.stdin and not sys.stdin.isatty()):
        text = terminal.read_input()
    else:
        text = "\n\n".join(filter(None, [argument, terminal.piped_text()]))
    if not text.strip():
        raise rabbet.InvalidRequest("the prompt is empty: give it as an argument or through a pipe")
    return text


def _usage_line(reply: "rabbet.Reply", seconds: float) -> str:
    usage = reply.usage
    cut = ", cut off at the limit" if reply.finish_reason == "length" else ""
    return (
        f"{usage.prompt_tokens} tokens read, {usage.completion_tokens} written "
        f"({usage.forced_tokens} forced, {usage.drafted_tokens} drafted) in {seconds:.1f} s{cut}"
    )
