"""Standard input and output."""

import os
import re
import select
import stat
import sys
from typing import TextIO

import rabbet
from rabbet._core.errors import InvalidRequest

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_PIPED = 64 << 20


def escape_controls(text: str) -> str:
    """An escape sequence in a model's or a user's text could control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def write(text: str, file: TextIO) -> None:
    file.write(escape_controls(text) if file.isatty() else text)
    file.flush()


def note(line: str) -> None:
    """Escaped even in a log, which `tee` or `tail` brings to a terminal."""
    write(escape_controls(" ".join(line.split())) + "\n", sys.stderr)


def reply_warnings(reply: "rabbet.Reply") -> list[str]:
    """Names the fields of a reply that are not the model's own answer."""
    fields = {"Cut short or filled in": reply.closed, "The schema overruled the model at": reply.overruled}
    return [f"{what}: {', '.join(path or '/' for path in paths)}" for what, paths in fields.items() if paths]


def piped_text() -> str:
    """What a pipe or a redirected file holds; nothing if standard input is anything else, which might never end."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    return read_input() if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else ""


def read_input() -> str:
    if not sys.stdin:
        return ""
    if os.name == "posix" and not sys.stdin.isatty() and not select.select([sys.stdin], [], [], 2)[0]:
        note("Waiting for standard input. If none will come, run with < /dev/null.")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        text = sys.stdin.read(_MAX_PIPED + 1)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    if len(text) > _MAX_PIPED:
        raise InvalidRequest(f"standard input holds more than {_MAX_PIPED >> 20} MiB")
    return text.rstrip("\n")
