"""Ollama's own API, to and from OpenAI's shapes. Its OpenAI route cuts a long prompt and says nothing of it."""

import json
import re
from contextlib import suppress
from http import HTTPStatus

from rabbet._backends.backend import CHARACTERS_PER_TOKEN
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.errors import Json, ServerError
from rabbet._core.errors import BackendError, ContextOverflow

ROUTE = "../api/chat"
_MIN_VERSION = (0, 12, 6)  # the first with `truncate` and `shift`
_TOO_LONG = re.compile(r"(exceeds|longer than) the (available )?context")
_COUNTS = re.compile(r"request \((\d{1,9}) tokens\) exceeds the available context size \((\d{1,9}) tokens\)")


async def version(connection: Connection) -> tuple[int, ...] | None:
    """None if its own API does not answer."""
    with suppress(ServerError, BackendError):
        told = await connection.ask_once("../api/version")
        if found := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(told.get("version"))):
            return tuple(map(int, found.groups()))
    return None


async def can_refuse(connection: Connection, version: tuple[int, ...] | None) -> bool:
    """Whether its own route can be told to cut nothing, and is within reach: a gateway may pass on only the version."""
    if version is None or version < _MIN_VERSION:
        return False
    try:
        await connection.ask_once(ROUTE)
    except (ServerError, BackendError) as error:
        return isinstance(error, ServerError) and error.status == HTTPStatus.METHOD_NOT_ALLOWED
    return False


def native_request(body: Json) -> Json:
    """The profile has put the sampling options in their places already."""
    native = {name: value for name, value in body.items() if name not in ("stream_options", "response_format")}
    if form := body.get("response_format"):
        native["format"] = form["json_schema"]["schema"] or "json"
    if "stop" in body:
        native["options"] = {**body.get("options", {}), "stop": native.pop("stop")}
    messages, names = [], dict[str, str]()
    for message in body["messages"]:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        messages.append(_message(message, names))
    # Without `shift`, a reply that fills the context ends, where it would push the prompt out.
    return native | {"messages": messages, "truncate": False, "shift": False}


def as_chunk(line: Json) -> Json:
    message = line.get("message") or {}
    calls = [{"index": call["function"].get("index"), **call} for call in message.get("tool_calls") or ()]
    choice = {
        "delta": {"content": message.get("content"), "reasoning": message.get("thinking"), "tool_calls": calls},
        "logprobs": {"content": line.get("logprobs")},
    }
    if not line.get("done"):
        return {"choices": [choice]}
    usage = {
        "prompt_tokens": line.get("prompt_eval_count"),
        "prompt_tokens_details": {"cached_tokens": line.get("prompt_eval_cached_count")},
        "completion_tokens": line.get("eval_count"),
    }
    return {"choices": [choice | {"finish_reason": line.get("done_reason") or "stop"}], "usage": usage}


async def overflow(connection: Connection, body: Json, complaint: ServerError) -> ContextOverflow | None:
    """Only some of its runners tell the sizes."""
    if counts := _COUNTS.search(complaint.message):
        return ContextOverflow(int(counts[1]), int(counts[2]))
    return await estimated_overflow(connection, body) if _TOO_LONG.search(complaint.message) else None


async def estimated_overflow(connection: Connection, body: Json, kept: int = 0) -> ContextOverflow:
    """The context is the one that the model was loaded with, or if that is not told, the tokens that were `kept`."""
    tokens = len(json.dumps([body["messages"], body.get("tools")], ensure_ascii=False)) // CHARACTERS_PER_TOKEN
    context = kept or tokens
    with suppress(ServerError, BackendError, LookupError, TypeError, ValueError):
        loaded = (await connection.ask_once("../api/ps"))["models"]
        context = int({each["name"]: each for each in loaded}[body["model"]]["context_length"])
    return ContextOverflow(max(tokens, context), context, estimated=True)


def _message(message: Json, names: dict[str, str]) -> Json:
    native = dict(message)
    if isinstance(parts := message["content"], list):
        native["content"] = "\n".join(part["text"] for part in parts if "text" in part)
        native["images"] = [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part]
    if calls := message.get("tool_calls"):
        native["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in calls
        ]
    if message["role"] == "tool":
        native["tool_name"] = message.get("name") or names.get(message.get("tool_call_id", ""), "")
    return native
