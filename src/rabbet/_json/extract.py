"""Finds the JSON in a reply that no grammar shaped."""

import json
import re
from collections.abc import Iterator
from itertools import islice

Place = tuple[int, int]

_STRING = r'"(?:[^"\\\n]|\\.)*+'
_FENCE = re.compile(r"^[ \t]*```[\w-]*[ \t\r]*$", re.MULTILINE)
_OPENER = re.compile(r'\{\s*+["}]|\[\s*+(?:[-\d"{\[\]]|true|false|null)')
_TOKEN = re.compile(_STRING + r'"?|true|false|null|[^\s\d,:.eE+-]')
_SCALAR = re.compile(_STRING + r'"?|(?<![\w.-])(?:true|false|null|-?\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+)(?!\w)')


def candidates(text: str) -> list[Place]:
    """Where the value may lie, the likeliest first. A part of some larger JSON, broken or not, is never one."""
    whole = _trimmed(text, 0, len(text))
    if is_json(text[slice(*whole)]):
        return [whole]
    fences = list(_FENCE.finditer(text))
    blocks = (_trimmed(text, a.end(), b.start()) for a, b in zip(fences[::2], fences[1::2], strict=False))
    fenced = [block for block in blocks if is_json(text[slice(*block)])]
    return fenced or sorted(_containers(text), key=lambda place: place[0] - place[1]) or _lone_scalar(text) or [whole]


def is_json(text: str) -> bool:
    try:
        json.loads(
            text, parse_constant=int, parse_float=lambda number: int(float(number))
        )  # `int` refuses NaN and infinity
    except (ValueError, OverflowError, RecursionError):
        return False
    return True


def _trimmed(text: str, start: int, end: int) -> Place:
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def _containers(text: str) -> Iterator[Place]:
    at = 0
    while opener := _OPENER.search(text, at):
        at = _end_of(text, opener.start())
        yield opener.start(), at


def _end_of(text: str, start: int) -> int:
    """Where the brackets balance. Prose has square ones too, as in `[0, 5)`: outside objects a stray mark ends it."""
    depth = objects = 0
    for token in _TOKEN.finditer(text, start):
        mark = token[0]
        depth += (mark in "[{") - (mark in "]}")
        objects += (mark == "{") - (mark == "}")
        if not depth or (not objects and len(mark) == 1 and mark not in "[]}"):
            return token.end()
    return len(text)


def _lone_scalar(text: str) -> list[Place]:
    """Only one that ends the text, alone on its line or after a colon: `That is not true.` does not say `true`."""
    found = list(islice(_SCALAR.finditer(text), 2))
    if len(found) != 1 or text[found[0].end() :].strip(" .*`\r\n"):
        return []
    return [found[0].span()] if text[: found[0].start()].rstrip(" *`")[-1:] in ("", "\n", ":") else []
