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
Name = Literal["records", "calls", "agent", "clients", "document", "prose", "rewrite", "file", "chats"]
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
    """The cases in the order to send them. `size` is from 1 to `MAX_SIZE`, and the agent and the document ignore it."""
    match name:
        case "records":
            return [case for cases in _records() for case in cases[:size]]
        case "clients":
            return [case for cases in _records()[:size] for case in cases[-CLIENTS:]]
        case "calls":
            return _calls()[: 3 * size]
        case "agent":
            return _agent()
        case "document":
            return [_record("survey", **_read("document"))]
        case "prose":
            return [Case(_body([_user(text)], 96)) for text in _read("tasks")["prose"][:size]]
        case "rewrite":
            return [_rewrite(**task, max_tokens=128) for task in _read("tasks")["rewrites"][:size]]
        case "file":
            return [_rewrite(**task, max_tokens=512) for task in _read("tasks")["files"][: (size + 1) // 2]]
        case "chats":
            return _chats(size)


def record_case(body: Json, gold: Json) -> Case:
    return Case(body, partial(_check_record, body["response_format"]["json_schema"]["schema"], gold))


def _records() -> list[list[Case]]:
    return [
        [_record(name, family["schema"], **case) for case in family["cases"]]
        for name, family in _read("records").items()
    ]


def _record(name: str, schema: str, text: str, gold: Json) -> Case:
    parsed = json.loads(schema)
    system = f"Extract the {name} from the user's text, as JSON that fits this schema:\n{json.dumps(parsed)}"
    shape = {"type": "json_schema", "json_schema": {"name": name, "schema": parsed}}
    return record_case(_body([{"role": "system", "content": system}, _user(text)], 256, response_format=shape), gold)


def _calls() -> list[Case]:
    tasks = _read("tasks")
    tools = {name: {**tool, "parameters": json.loads(tool["parameters"])} for name, tool in tasks["tools"].items()}
    return [_call([*tasks["example"], _user(call["text"])], tools, call["gold"], 160) for call in tasks["calls"]]


def _agent() -> list[Case]:
    """The past calls are scripted, so that all servers read the same prompts whatever they answer."""
    script = _read("agent")
    tools = {name: {**tool, "parameters": _object_of(tool["parameters"])} for name, tool in script["tools"].items()}
    messages, cases = [{"role": "system", "content": script["system"]}, _user(script["task"])], []
    for number, step in enumerate(script["steps"], 1):
        cases.append(_call(messages, tools, {"name": step["name"], "arguments": step["arguments"]}, 320))
        function = {"name": step["name"], "arguments": json.dumps(step["arguments"] | step.get("free_text", {}))}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        messages = [
            *messages,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": step["result"]},
        ]
    return cases


def _object_of(types: dict[str, str]) -> Json:
    return {"type": "object", "properties": {name: {"type": types[name]} for name in types}, "required": list(types)}


def _call(messages: list[Json], tools: dict[str, Json], gold: Json, max_tokens: int) -> Case:
    listed = [{"type": "function", "function": {"name": name, **tool}} for name, tool in tools.items()]
    body = _body(messages, max_tokens, tools=listed, tool_choice="required", parallel_tool_calls=False)
    return Case(body, partial(_check_call, {name: tool["parameters"] for name, tool in tools.items()}, gold))


def _rewrite(task: str, text: str, changes: dict[str, str], max_tokens: int) -> Case:
    wanted = re.sub(r"\w+", lambda word: changes.get(word[0], word[0]), text)
    return Case(_body([_user(f"{task}\n\n{text}")], max_tokens), partial(_check_rewrite, wanted))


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
    """Valid is a call that fits its tool's schema. The tool's name counts as a field.

    Only the first call is scored, since llama-server may allow more despite `parallel_tool_calls`.
    """
    match message.get("tool_calls"):
        case [{"function": {"name": str(name), "arguments": text}}, *_] if name in schemas:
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
