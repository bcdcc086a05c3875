"""Reads a text file as UTF-8, UTF-16 or Windows-1252. A row with bytes that do not decode fails alone."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from rabbet._core.errors import InvalidRequest

MAX_ROW = 64 << 20  # characters
NOT_UTF8 = "it is not plain UTF-8 text: save it as UTF-8"
TOO_LONG = f"it is longer than {MAX_ROW >> 20} MiB"
WINDOWS = "cp1252"  # the only code page that is read: a short file does not tell the others apart
_SAMPLE = 16 << 20  # bytes: the first letter that is not ASCII may come late
_CANDIDATES = ("utf-8", "gb18030", "mac-roman", *(f"cp{n}" for n in (874, 932, 949, 950, *range(1250, 1258))))
_TIE = 0.035  # in confidence: another code page can lead by this much on a few western words
_UTF8 = re.compile(rb"[\xc2-\xc5\xe2][\x80-\xbf]")  # how its commonest characters begin
_OTHER_SCRIPT = re.compile(rb"(?![\x80\x85\x95-\x97\xc4-\xed\xf6-\xfc]{4})[^\0-\x7f\xa0]{4}")  # but not €€€€ or äöüß
_UNDECODED = re.compile("[\udc80-\udcff]")


def detect_encoding(path: Path, *, unicode_only: bool = False) -> str:
    with path.open("rb") as file:
        sample = file.read(4 if unicode_only else _SAMPLE)
    form = json.detect_encoding(sample)  # of Unicode, for any text
    return WINDOWS if form == "utf-8" and not unicode_only and _is_windows(sample) else form


def _is_windows(sample: bytes) -> bool:
    """Nearly anything decodes as Windows-1252, and among English chardet overlooks a few words that it would garble."""
    beyond_ascii = len(sample.translate(None, bytes(range(128))))
    if not beyond_ascii or _UTF8.search(sample) or len(_OTHER_SCRIPT.findall(sample)) > beyond_ascii // 40:
        return False
    import chardet  # slow to import, and few files need it

    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=_SAMPLE,
        include_encodings=_CANDIDATES,
        no_match_encoding=None,
        compat_names=False,
    )
    return any(each["encoding"] == WINDOWS and each["confidence"] >= ranked[0]["confidence"] - _TIE for each in ranked)


def text_problem(text: str) -> str:
    """What is wrong with it, if anything."""
    if _UNDECODED.search(text):
        return NOT_UTF8
    return "it holds a NUL character, which no text has: take that out" if "\0" in text else ""


def read_lines(path: Path, encoding: str, *, keep_endings: bool = False) -> Iterator[str]:
    with path.open(encoding=encoding, errors="surrogateescape", newline="" if keep_endings else None) as file:
        try:
            while line := file.readline(MAX_ROW + 1):
                if len(line) > MAX_ROW:
                    raise InvalidRequest(f"{path} has a line of more than {MAX_ROW >> 20} MiB: give each row its own")
                yield line
        except UnicodeError as error:
            raise InvalidRequest(f"{path} is damaged or cut short ({error}): save it again, as UTF-8") from error
