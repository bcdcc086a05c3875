"""A string's keywords as a terminal of a grammar, for text that is written without JSON's quotes and escapes."""

import re
from collections.abc import Mapping
from typing import Any

from rabbet._constraints.matcher import lark_regex

_ANY = "(?s:.*)"
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def string_terminal(keywords: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The terminal, empty if any text will do, and the keywords that it leaves out."""
    regexes = {key: _regex(key, value) for key, value in keywords.items() if key != "type"}
    spelled = {key: regex and lark_regex(regex) for key, regex in regexes.items()}
    return " & ".join(filter(None, spelled.values())), [key for key, regex in spelled.items() if not regex]


def _regex(keyword: str, value: object) -> str | None:
    match keyword, value:
        case "minLength", int(count):
            return f"(?s:.{{{count},}})"
        case "maxLength", int(count):
            return f"(?s:.{{0,{count}}})"
        case "pattern", str(pattern):
            return "|".join(map(_as_whole_match, _alternatives(pattern)))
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
