"""A file as lines of text."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import chardet

from rabbet._core.errors import InvalidRequest

MAX_ROW = 64 << 20  # characters
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
WINDOWS = "cp1252"  # the only code page that is read: a short file does not tell the others apart
NOT_UTF8 = "it is not plain UTF-8 text: save it as UTF-8"
_CODE_PAGES = (*(f"cp{number}" for number in (874, 932, 949, 950, *range(1250, 1258))), "gb18030", "mac-roman")
_TIE = 0.035  # in confidence: another code page can lead by this much on a few western words
_UTF8 = re.compile(rb"[\xc2-\xc5\xe2][\x80-\xbf]")  # how its commonest characters begin
_OTHER_SCRIPT = re.compile(rb"(?![\x80\x85\x95-\x97\xc4-\xed\xf6-\xfc]{4})[^\0-\x7f\xa0]{4}")  # but not €€€€ or äöüß
_UNDECODED = re.compile("[\udc80-\udcff]")


def encoding_of(path: Path, candidates: Sequence[str] = (*UNICODE, *_CODE_PAGES)) -> str:
    """Any other is taken for UTF-8, in which a row that does not decode is `not_text`, and fails alone."""
    size = 16 << 20 if WINDOWS in candidates else 4096  # its first letter that is not ASCII may come late
    with path.open("rb") as file:
        sample = file.read(size)
    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=size,
        include_encodings=candidates,
        no_match_encoding=None,
        compat_names=False,
    )
    likeliest = [each["encoding"] for each in ranked if each["confidence"] >= ranked[0]["confidence"] - _TIE]
    if WINDOWS in likeliest and _is_western(sample):
        return WINDOWS
    return name if (name := likeliest[0]) in UNICODE and name != "ascii" else "utf-8"  # more may follow ASCII


def _is_western(sample: bytes) -> bool:
    """Nearly anything decodes as Windows-1252, and among English chardet overlooks a few words that it would garble."""
    beyond_ascii = len(sample.translate(None, bytes(range(128))))
    return not _UTF8.search(sample) and len(_OTHER_SCRIPT.findall(sample)) <= beyond_ascii // 40


def not_text(text: str) -> str:
    """What is wrong with it, if anything."""
    if _UNDECODED.search(text):
        return NOT_UTF8
    return "it holds a NUL character, which no text has: take that out" if "\0" in text else ""


def lines(path: Path, encoding: str, *, keep_endings: bool = False) -> Iterator[str]:
    with path.open(encoding=encoding, errors="surrogateescape", newline="" if keep_endings else None) as file:
        try:
            while line := file.readline(MAX_ROW + 1):
                if len(line) > MAX_ROW:
                    raise InvalidRequest(f"{path} has a line of more than {MAX_ROW >> 20} MiB: give each row its own")
                yield line
        except UnicodeError as error:
            raise InvalidRequest(f"{path} is damaged or cut short ({error}): save it again, as UTF-8") from error
