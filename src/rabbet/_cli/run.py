"""`rabbet run`"""

import gc
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import rabbet
from rabbet._cli import terminal
from rabbet._cli.flags import AnswerFlags, DocumentFlags, ModelFlags, as_text, expand_flags
from rabbet._core.images import read_image
from rabbet._documents.document import Document

if TYPE_CHECKING:
    from rabbet._chat.extract import Extraction

_NEW_OBJECTS = 100_000  # between garbage collections. Starting makes about as many, and hardly any of them is garbage


@expand_flags()
def run(
    prompt: Annotated[
        str | None, typer.Argument(callback=as_text, help="Piped text follows it, or takes its place.")
    ] = None,
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="A PDF, Word, Excel or text file, to follow the prompt.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image to show the model. Can be repeated.")] = None,
    *,
    flags: AnswerFlags,
    document_flags: DocumentFlags,
    model_flags: ModelFlags,
) -> None:
    """Answer one prompt."""
    gc.set_threshold(_NEW_OBJECTS)
    from rabbet._chat.extract import after_prompt, name_pages

    prompt, document, is_file = _read_input(prompt, file or [])
    schema, options = flags.validate()
    document_flags.validate(has_schema=schema is not None)
    images = [read_image(path) for path in image or ()]
    if images and document_flags.part_size:
        raise rabbet.InvalidRequest("--image is shown with a whole text, so it cannot go with --part-size")
    chat = model_flags.load().chat(system=flags.system)
    began = time.perf_counter()
    extractor, ask = chat.extractor(schema, options, **vars(document_flags)), after_prompt(prompt)
    extractor.check(document)
    if document.scans and document_flags.skip_scans:
        terminal.note(f"Not read: {name_pages(document.scans)} scanned")
    if schema and not images and _extracts(flags, is_file, extractor.fits(document, ask)):
        extraction = extractor.extract(document, ask)
        _show_extraction(extraction, schema)
        parts = len(extraction.parts)
        terminal.note(_usage_line(extraction.usage, began, f", in {parts} parts" * (parts > 1)))
        return
    stream = chat.stream(ask(document.text), images=images + extractor.images(document), schema=schema, **options)
    _show(stream.append_only(), schema)
    if schema or flags.grammar or flags.regex is not None:
        _ = stream.reply.value  # raises if there is none
    for line in terminal.reply_warnings(stream.reply):
        terminal.note(line)
    cut = ", cut off at the limit" * (stream.reply.finish_reason == "length")
    terminal.note(_usage_line(stream.reply.usage, began, cut))


def _extracts(flags: AnswerFlags, is_file: bool, fits: bool) -> bool:
    """A file's value does not stream, since it is asked for again in parts if it outgrows the context."""
    return not fits or (is_file and flags.fallback != "raw")


def _show(stream: "rabbet.Stream", schema: "rabbet.Schema | None") -> None:
    """A Python type's value is printed once its validators have run, since they may change it."""
    renderer, typed = terminal.PlainRenderer(), schema is not None and schema.adapter is not None
    for event in stream:
        shown = isinstance(event, rabbet.ChannelDelta) or (isinstance(event, rabbet.TextDelta) and not typed)
        renderer.add(getattr(event, "text", "") if shown else "", reasoning=isinstance(event, rabbet.ChannelDelta))
        if isinstance(event, rabbet.Retry):
            terminal.note(f"Trying again, because {event.reason}")
    if schema and typed:
        reply = stream.reply
        renderer.add(_as_json(schema, reply.value, reply.text) if reply.valid else reply.text, reasoning=False)
    renderer.close()


def _show_extraction(extraction: "Extraction", schema: "rabbet.Schema") -> None:
    terminal.write(_as_json(schema, extraction.value, extraction.text) + "\n")
    for conflict in extraction.conflicts:
        places = (f"page {span.page}" if span.page else f"character {span.start:,}" for span in conflict.spans)
        kept, *others = (f"{value!r:.80} ({place})" for value, place in zip(conflict.values, places, strict=True))
        terminal.note(f"The parts disagree at {conflict.path or '/'}: kept {kept}, and not {', '.join(others):.500}")
    for line in terminal.reply_warnings(extraction):
        terminal.note(line)


def _as_json(schema: "rabbet.Schema", value: object, written: str) -> str:
    from rabbet._schemas.digits import dumps
    from rabbet._schemas.python_types.dump import dump

    return dumps(dump(schema.adapter, value), ensure_ascii=False) if schema.adapter else written


def _read_input(argument: str | None, files: list[Path]) -> tuple[str | None, Document, bool]:
    """The prompt, the text that follows it, and whether that is a file's."""
    from rabbet._documents.read import SUFFIXES, naming, parse, read_document

    if len(files) > 1:
        raise rabbet.InvalidRequest("--file takes one file: `rabbet batch` reads a folder of them")
    if argument and not files and argument.lower().endswith(SUFFIXES) and os.path.isfile(argument):  # noqa: PTH113
        raise rabbet.InvalidRequest(f"the prompt is the name of a file: to read that, write --file {argument}")
    asks = argument == "-" or (argument is None and not files and sys.stdin and not sys.stdin.isatty())
    argument, piped = None if argument == "-" else argument, terminal.read_input() if asks else terminal.piped_text()
    if isinstance(piped, bytes):
        if files:
            raise rabbet.InvalidRequest("standard input is a document, and so is --file: give one of them")
        with naming("standard input"):
            return argument, parse(piped), True
    if files:
        return "\n\n".join(filter(None, [argument, piped])), read_document(files[0]), True
    if piped.strip():
        return argument, Document(piped), False
    if argument and argument.strip():
        return None, Document(argument), False
    raise rabbet.InvalidRequest("the prompt is empty: give it as an argument or through a pipe")


def _usage_line(usage: "rabbet.Usage", began: float, remark: str) -> str:
    return (
        f"{usage.prompt_tokens} tokens read, {usage.completion_tokens} written "
        f"({usage.forced_tokens} forced, {usage.drafted_tokens} drafted) in {time.perf_counter() - began:.1f} s{remark}"
    )
