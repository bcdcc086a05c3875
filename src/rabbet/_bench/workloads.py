"""The requests that are timed, as chat-completions bodies, each with a way to check its reply."""

import json
import random
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from importlib.resources import files
from typing import Any, Literal

import jsonschema_rs

Json = dict[str, Any]
Name = Literal["records", "calls", "clients", "prose", "rewrite", "chats"]
MAX_SIZE = 4
CLIENTS = 4
_CHAT_OWNERS = ("Alice", "Bruno", "Chen", "Dara", "Emil", "Farah", "Gita", "Hans")
_NOTES_PER_SIZE = 3
_QUESTIONS = ("Which of these notes should I deal with first?", "Sum up the last note in one sentence.")


@dataclass(frozen=True)
class Case:
    body: Json
    # Scores the reply's message: whether it is `valid`, and how many of its `fields` are `right`.
    check: Callable[[Json], Counter[str]] = lambda message: Counter()
    timed: bool = True  # False for a request that only warms the cache


def workload(name: Name, size: int = MAX_SIZE) -> list[Case]:
    """The cases in the order to send them. Their cost grows in step with `size`, from 1 to `MAX_SIZE`."""
    match name:
        case "records":
            return [case for cases in _records() for case in cases[:size]]
        case "clients":
            return [case for cases in _records()[:size] for case in cases[-CLIENTS:]]
        case "calls":
            return _calls()[: 3 * size]
        case "prose":
            return [Case(_body([_user(text)], 96)) for text in _read("tasks")["prose"][:size]]
        case "rewrite":
            return [_rewrite(**task) for task in _read("tasks")["rewrites"][:size]]
        case "chats":
            return _chats(size)


def _records() -> list[list[Case]]:
    return [
        [_record(name, json.loads(family["schema"]), **case) for case in family["cases"]]
        for name, family in _read("records").items()
    ]


def _record(name: str, schema: Json, text: str, gold: Json) -> Case:
    system = f"Extract the {name} from the user's text, as JSON that fits this schema:\n{json.dumps(schema)}"
    shape = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
    body = _body([{"role": "system", "content": system}, _user(text)], 256, response_format=shape)
    return Case(body, partial(_check_record, schema, gold))


def _calls() -> list[Case]:
    tasks = _read("tasks")
    schemas = {name: json.loads(tool["parameters"]) for name, tool in tasks["tools"].items()}
    tools = [
        {"type": "function", "function": {"name": name, **tool, "parameters": schemas[name]}}
        for name, tool in tasks["tools"].items()
    ]
    choice = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    return [
        Case(
            _body([*tasks["example"], _user(call["text"])], 160, **choice),
            partial(_check_call, schemas, call["gold"]),
        )
        for call in tasks["calls"]
    ]


def _rewrite(task: str, text: str, changes: dict[str, str]) -> Case:
    wanted = re.sub(r"\w+", lambda word: changes.get(word[0], word[0]), text)
    return Case(_body([_user(f"{task}\n\n{text}")], 128), partial(_check_rewrite, wanted))


def _chats(size: int) -> list[Case]:
    """Every chat's first turn, then every chat's second, and so on.

    The assistant's past turns are scripted, so that all servers read the same prompts whatever they answer.
    """
    notes = [case["text"] for family in _read("records").values() for case in family["cases"]]
    chats = []
    for owner in _CHAT_OWNERS:
        messages = [{"role": "system", "content": f"{owner} sends you notes. Keep track of them and answer briefly."}]
        for number, note in enumerate(random.Random(owner).sample(notes, _NOTES_PER_SIZE * size), 1):
            messages += [_user(note), {"role": "assistant", "content": f"Saved as note {number}."}]
        chats.append(messages[:-1])
    cases = [Case(_body(messages, 4, stream=True), timed=False) for messages in chats]
    for question in _QUESTIONS:
        chats = [[*messages, {"role": "assistant", "content": "Understood."}, _user(question)] for messages in chats]
        cases += [Case(_body(messages, 4, stream=True)) for messages in chats]
    return cases


def _body(messages: list[Json], max_tokens: int, **more: object) -> Json:
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **more}


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((files("rabbet._bench") / f"{name}.toml").read_text(encoding="utf-8"))


def _check_record(schema: Json, gold: Json, message: Json) -> Counter[str]:
    return _score(gold, _valid_value(schema, message.get("content")))


def _check_call(schemas: dict[str, Json], gold: Json, message: Json) -> Counter[str]:
    """Valid is one call that fits its tool's schema. The tool's name counts as a field."""
    match message.get("tool_calls"):
        case [{"function": {"name": str(name), "arguments": text}}] if name in schemas:
            if (arguments := _valid_value(schemas[name], text)) is not None:
                return _score(gold, {"name": name, "arguments": arguments})
    return _score(gold, None)


def _check_rewrite(wanted: str, message: Json) -> Counter[str]:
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
