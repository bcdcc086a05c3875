"""The keys of `rabbet serve`. Variables are read here because Typer takes an empty one for none: an open server."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rabbet._core.errors import InvalidRequest

API_VARIABLE = "RABBET_API_KEY"
METRICS_VARIABLE = "RABBET_METRICS_KEY"


def api_keys(flags: Sequence[str], files: Sequence[Path]) -> tuple[str, ...]:
    keys = [_checked(key, "--api-key") for key in flags] + [key for file in files for key in _read(file)]
    if not keys and (text := os.environ.get(API_VARIABLE)) is not None:
        # By lines alone: a comma may be part of a key, and the words of a passphrase must not each become one.
        keys = [_checked(key, API_VARIABLE) for key in re.split(r"[\r\n]+", text.strip())]
    return tuple(dict.fromkeys(keys))


def metrics_key(flag: str | None) -> str | None:
    source, key = ("--metrics-key", flag) if flag is not None else (METRICS_VARIABLE, os.environ.get(METRICS_VARIABLE))
    return None if key is None else _checked(key, source)


def _read(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidRequest(f"cannot read the key file {file}: {error.strerror}") from None
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    keys = [_checked(line, f"line {number} of {file}") for number, line in lines if line and not line.startswith("#")]
    if not keys:
        raise InvalidRequest(f"{file} holds no key: write one on each line")
    return keys


def _checked(key: str, source: str) -> str:
    if not key:
        raise InvalidRequest(f"{source} is empty: give a key, or leave it out to serve without one")
    if not re.fullmatch(r"[!-~]+", key):
        raise InvalidRequest(f"{source} holds a space, a line ending or a character beyond ASCII, such as a BOM")
    return key
