"""Standard input and output."""

import os
import re
import select
import stat
import sys
from typing import TextIO

import typer

import rabbet
from rabbet._core.errors import InvalidRequest

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
MAX_PIPED = 64 << 20
NOT_UTF8 = "standard input is not UTF-8 text: save it as UTF-8"


def escape_controls(text: str) -> str:
    """An escape sequence in a model's or a user's text could control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def write(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    file.write(escape_controls(text) if file.isatty() else text)
    file.flush()


def note(line: str) -> None:
    """Escaped even in a log, which `tee` or `tail` brings to a terminal."""
    write(escape_controls(" ".join(line.split())) + "\n", sys.stderr)


class PlainRenderer:
    """The reply as the model wrote it. Reasoning is no part of the result, so it goes to standard error."""

    def __init__(self) -> None:
        self._reasoning: bool | None = None

    def add(self, text: str, *, reasoning: bool) -> None:
        if self._reasoning and not reasoning:
            write("\n", sys.stderr)
        self._reasoning = reasoning
        if reasoning and sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
            typer.secho(escape_controls(text), dim=True, nl=False, err=True)
        else:
            write(text, sys.stderr if reasoning else sys.stdout)

    def close(self) -> None:
        if self._reasoning is not None:
            write("\n", sys.stderr if self._reasoning else sys.stdout)
        self._reasoning = None


def reply_warnings(reply: "rabbet.Reply | rabbet.Extraction") -> list[str]:
    """Names the fields of a reply that are not the model's own answer."""
    fields = {"Cut short or filled in": reply.closed, "The schema overruled the model at": reply.overruled}
    return [f"{what}: {', '.join(path or '/' for path in paths)}" for what, paths in fields.items() if paths]


def piped_text() -> str | bytes:
    """What a pipe or a redirected file holds; nothing if standard input is anything else, which might never end."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    return read_input() if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else ""


def read_input() -> str | bytes:
    """Text, or the bytes of a PDF, Word or Excel file."""
    from rabbet._documents.read import SIGNATURES

    if not sys.stdin:
        return ""
    if os.name == "posix" and not sys.stdin.isatty() and not select.select([sys.stdin], [], [], 2)[0]:
        note("Waiting for standard input. If none will come, run with < /dev/null.")
    if len(data := sys.stdin.buffer.read(MAX_PIPED + 1)) > MAX_PIPED:
        raise InvalidRequest(f"standard input holds more than {MAX_PIPED >> 20} MiB")
    try:
        return data if data.startswith(SIGNATURES) else re.sub("\r\n?", "\n", data.decode("utf-8-sig")).rstrip("\n")
    except UnicodeDecodeError as error:
        raise InvalidRequest(NOT_UTF8) from error
