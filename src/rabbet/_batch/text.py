"""Reads a text file as UTF-8 or UTF-16.

A code page such as Windows-1252 is not guessed at, since a wrong guess garbles text silently. A row with bytes that do
not decode has a `text_problem`, and fails alone.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rabbet._core.errors import InvalidRequest

MAX_ROW = 64 << 20  # characters
NOT_UTF8 = "it is not plain UTF-8 text: save it as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_text(path: Path, *, keep_endings: bool = False) -> TextIO:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # which form of Unicode, for any text
    return path.open(encoding=encoding, errors="surrogateescape", newline="" if keep_endings else None)


def text_problem(text: str) -> str:
    """What is wrong with it, if anything."""
    if _UNDECODED.search(text):
        return NOT_UTF8
    return "it holds a NUL character, which no text has: take that out" if "\0" in text else ""


def read_lines(path: Path, *, keep_endings: bool = False) -> Iterator[str]:
    with open_text(path, keep_endings=keep_endings) as file:
        try:
            while line := file.readline(MAX_ROW + 1):
                if len(line) > MAX_ROW:
                    raise InvalidRequest(f"{path} has a line of more than {MAX_ROW >> 20} MiB: give each row its own")
                yield line
        except UnicodeError as error:
            raise InvalidRequest(f"{path} is damaged or cut short ({error}): save it again, as UTF-8") from error
