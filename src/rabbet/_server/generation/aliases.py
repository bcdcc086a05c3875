"""Other servers' ways to ask for what rabbet does, as rabbet's own fields."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rabbet._core.misspellings import misplaced, refuse_misspellings
from rabbet._openai.values import Json, invalid

T = TypeVar("T")
_Reader = Callable[[Any, str], tuple[str, object] | None]  # a value and its path become a field and its value
_ANY_OBJECT = {"type": "object"}


def aliases_in(body: Json, own: frozenset[str]) -> Iterator[tuple[str, str, object]]:
    """Each one's path, with the field and the value that it stands for. A route's `own` field is no alias."""
    for name, value in body.items():
        if name in own or name not in NAMES:
            continue
        for path, given in _members(name, value):
            if given not in (None, ""):
                meaning = _MEANINGS[path]
                if found := (meaning, given) if isinstance(meaning, str) else meaning(given, path):
                    yield path, *found


def read_schema(value: object, path: str) -> object:
    """vLLM and SGLang also take a schema as JSON text."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict | bool):
        raise invalid(path, "must be a JSON Schema, as an object or as JSON text")
    return schema


def literal(text: str) -> str:
    """As a regex, in escapes that every dialect of them knows."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda mark: f"\\x{ord(mark[0]):02x}", text)


def _members(name: str, value: object) -> list[tuple[str, object]]:
    keys = [path.partition(".")[2] for path in _MEANINGS if path.startswith(f"{name}.")]
    if name in _MEANINGS and not (keys and isinstance(value, dict)):
        return [(name, value)]
    if not isinstance(value, dict):
        raise invalid(name, "must be an object")
    refuse_misspellings(value, keys, name)
    if name == "structured_outputs":
        for key in (key for key in value if key not in keys and value[key]):
            raise misplaced(f"{name}.{key}", f"{name}.json, .regex, .choice or .grammar")
    return [(f"{name}.{key}", value[key]) for key in keys if key in value]


def _schema(value: object, path: str) -> tuple[str, object]:
    return "json_schema", read_schema(value, path)


def _format(value: object, path: str) -> tuple[str, object] | None:
    return None if value == "text" else _schema(_ANY_OBJECT if value == "json" else value, path)


def _choice(value: object, path: str) -> tuple[str, object]:
    if not (isinstance(value, list) and value and all(isinstance(text, str) for text in value)):
        raise invalid(path, "must be a list of one or more strings")
    return "regex", "|".join(map(literal, value))


def _thinking(value: object, path: str) -> tuple[str, object] | None:
    """A switch, a budget or an effort."""
    match value:
        case "auto" | "adaptive":
            return None
        case bool() | "enabled" | "disabled":
            return "enable_thinking", value in (True, "enabled")
        case int():
            return "reasoning_budget_tokens", value
    return "reasoning_effort", value


def each(names: str, value: T) -> dict[str, T]:
    return dict.fromkeys(names.split(), value)


_MEANINGS: dict[str, str | _Reader] = {
    **each("guided_json structured_outputs.json", _schema),
    **each("guided_regex structured_outputs.regex regex_pattern", "regex"),
    **each("guided_choice structured_outputs.choice", _choice),
    **each("guided_grammar structured_outputs.grammar ebnf grammar_string", "grammar"),
    "structured_outputs.json_object": lambda value, path: _schema(_ANY_OBJECT, path) if value else None,
    "structured_outputs.disable_fallback": lambda *_: None,  # it is about vLLM's choice of a grammar library
    "format": _format,
    **each("n_predict num_predict max_new_tokens max_output_tokens", "max_tokens"),
    **each("repeat_penalty rep_pen", "repetition_penalty"),
    "chat_template_args": "chat_template_kwargs",
    "n_cmpl": "n",
    "random_seed": "seed",
    "stop_sequences": "stop",
    **each("think thinking thinking.type reasoning reasoning.enabled", _thinking),
    **each("thinking_budget thinking_budget_tokens thinking_token_budget", "reasoning_budget_tokens"),
    **each("reasoning_budget thinking.budget_tokens reasoning.max_tokens", "reasoning_budget_tokens"),
    "reasoning.effort": "reasoning_effort",
    "reasoning.exclude": lambda value, _: ("include_reasoning", not value),
}
NAMES = frozenset(path.partition(".")[0] for path in _MEANINGS)
