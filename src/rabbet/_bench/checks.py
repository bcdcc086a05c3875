"""Scores a reply's message: whether it is `valid`, and how many of its `fields` are `right`."""

import json
from collections import Counter
from difflib import SequenceMatcher
from typing import Any

import jsonschema_rs

Json = dict[str, Any]


def nothing(message: Json) -> Counter[str]:
    return Counter()


def record(schema: Json, gold: Json, message: Json) -> Counter[str]:
    return _score(gold, _valid_value(schema, message.get("content")))


def call(schemas: dict[str, Json], gold: Json, message: Json) -> Counter[str]:
    """Valid is one call that fits its tool's schema. The tool's name counts as a field."""
    match message.get("tool_calls"):
        case [{"function": {"name": str(name), "arguments": text}}] if name in schemas:
            if (arguments := _valid_value(schemas[name], text)) is not None:
                return _score(gold, {"name": name, "arguments": arguments})
    return _score(gold, None)


def rewrite(wanted: str, message: Json) -> Counter[str]:
    """The fields are the words of the right answer."""
    words = wanted.split()
    matcher = SequenceMatcher(None, words, str(message.get("content") or "").split(), autojunk=False)
    return Counter(fields=len(words), right=sum(block.size for block in matcher.get_matching_blocks()))


def _valid_value(schema: Json, text: Any) -> Json | None:
    try:
        value: Json = json.loads(text)
        return value if jsonschema_rs.is_valid(schema, value) else None
    except (ValueError, TypeError, RecursionError):
        return None


def _score(gold: Json, value: Json | None) -> Counter[str]:
    wanted = _leaves(gold)
    return Counter(fields=len(wanted), valid=int(value is not None), right=len(wanted & _leaves(value or {})))


def _leaves(value: object, path: tuple[object, ...] = ()) -> set[tuple[object, ...]]:
    if not isinstance(value, dict | list):
        return {(*path, value.casefold() if isinstance(value, str) else value)}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, member in members for leaf in _leaves(member, (*path, key))}
