"""Regexes for strings: patterns that the compiler makes, and terminals for text without JSON's quotes and escapes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rabbet._constraints.matcher import lark_regex
from rabbet._schemas.format_regexes import FORMAT_REGEXES, LOOSE_FORMATS
from rabbet._schemas.formats import FORMATS

_ANY = "(?s:.*)"
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_SURE_SPACES = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_ECMA_SPACES = _SURE_SPACES + r"\ufeff"
_ANYONE_S_SPACES = _ECMA_SPACES + r"\x1c-\x1f\x85"
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_CLASS = re.compile(rf"\(\?s:\.|{_PATTERN_PART.pattern}", re.DOTALL)


def with_ecma_classes(pattern: str, *, exact: bool = False) -> str:
    """llguidance reads `.` and `\\s` as Rust does, which differs in a few characters. Its classes can nest.

    Unless `exact`, the few characters that are spaces only to some regex engines match neither `\\s` nor `\\S`, so that
    a value is valid whoever checks it.
    """
    few, many = (_ECMA_SPACES, _ECMA_SPACES) if exact else (_SURE_SPACES, _ANYONE_S_SPACES)
    plain, negated = ({r"\s": f"[{a}]", r"\S": f"[^{b}]"} for a, b in ((few, many), (many, few)))

    def spelled(found: re.Match[str]) -> str:
        part = found[0]
        if part.startswith("["):
            classes = negated if part.startswith("[^") else plain
            return _ESCAPE.sub(lambda escape: classes.get(escape[0], escape[0]), part)
        return r"[^\n\r\u2028\u2029]" if part == "." else plain.get(part, part)

    return _CLASS.sub(spelled, pattern)


def string_terminal(keywords: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The terminal, empty if any text will do, and the keywords that it leaves out."""
    named = str(keywords.get("format"))
    ignored = {"type"} if named in FORMATS else {"type", "format"}
    regexes = {key: _regex(key, value) for key, value in keywords.items() if key not in ignored}
    spelled = {key: regex and lark_regex(regex) for key, regex in regexes.items()}
    left_out = [key for key, regex in spelled.items() if not regex or (key == "format" and named in LOOSE_FORMATS)]
    return " & ".join(filter(None, spelled.values())), left_out


def escape(text: str) -> str:
    return "".join(char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}" for char in text)


def any_but(words: Collection[str]) -> str:
    """A pattern for every string but these: one that leaves them at some character, or stops short."""
    following: dict[str, set[str]] = {word: set() for word in words}
    for word in words:
        for length, char in enumerate(word):
            following.setdefault(word[:length], set()).add(char)
    ways = [escape(start) for start in following if start not in words]
    for start, chars in following.items():
        ways.append(escape(start) + (f"[^{escape(''.join(sorted(chars)))}]" if chars else "(?s:.)") + _ANY)
    return f"^(?:{'|'.join(ways)})$"


def _regex(keyword: str, value: object) -> str | None:
    match keyword, value:
        case "minLength", int(count):
            return f"(?s:.{{{count},}})"
        case "maxLength", int(count):
            return f"(?s:.{{0,{count}}})"
        case "format", str(name):
            return FORMAT_REGEXES.get(name)
        case "pattern", str(pattern):
            return "|".join(map(_as_whole_match, _alternatives(with_ecma_classes(pattern))))
    return None


def _alternatives(pattern: str) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    return alternatives


def _as_whole_match(parts: list[str]) -> str:
    """A pattern may match anywhere in a string, unless it is anchored."""
    at_start, at_end = parts[:1] == ["^"], parts[-1:] == ["$"]
    return f"{'' if at_start else _ANY}(?:{''.join(parts[at_start : len(parts) - at_end])}){'' if at_end else _ANY}"
