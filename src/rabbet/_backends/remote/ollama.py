"""Ollama's own API, to and from OpenAI's shapes, and detection of a prompt that its OpenAI route has truncated.

That route silently drops the oldest messages that do not fit. If the last one alone is too long, it keeps as many of
its tokens as fill the context, or in later versions half of it. This shows only in how many tokens it counts.
"""

import json
import re
from contextlib import suppress
from http import HTTPStatus

from rabbet._backends.backend import CHARACTERS_PER_TOKEN
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.errors import ServerError
from rabbet._core.errors import BackendError, ContextOverflow
from rabbet._openai.chunks import read_usage
from rabbet._openai.values import Json

ROUTE = "../api/chat"
_MIN_VERSION = (0, 12, 6)  # the first with `truncate` and `shift`
_TOO_LONG = re.compile(r"(exceeds|longer than) the (available )?context")
_COUNTS = re.compile(r"request \((\d{1,9}) tokens\) exceeds the available context size \((\d{1,9}) tokens\)")

_SMALLEST_CUT = 1024  # half of the smallest context that Ollama has had by default
_FEW = 8  # tokens, which a server reads again even of a prompt that is wholly cached
_PADDING = " 1 2 3 4"
_SPACELESS = "\u0e00-\u0eff\u2e80-\u9fff\uff00-\uffef"  # scripts whose tokens seldom have more than six letters
_MARKS = r"!-&(-/:-@\[-`{-~"  # ASCII's, but for the apostrophe
# Tokenizers split between these: words, and the marks that end them.
_PIECE = re.compile(rf"[{_SPACELESS}]{{1,6}}|[^\s{_MARKS}{_SPACELESS}]+|[{_MARKS}](?=\s)")
_MERGED = 0.1  # the share of pieces that some tokenizer may join to a neighbour all the same


async def version(connection: Connection) -> tuple[int, ...] | None:
    """None if its own API does not answer."""
    with suppress(BackendError):
        answer = await connection.ask_once("../api/version")
        if found := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(answer.get("version"))):
            return tuple(map(int, found.groups()))
    return None


async def can_refuse(connection: Connection, version: tuple[int, ...] | None) -> bool:
    """Whether its own route can be told to cut nothing, and is within reach: a gateway may pass on only the version."""
    if version is None or version < _MIN_VERSION:
        return False
    try:
        await connection.ask_once(ROUTE)
    except BackendError as error:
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


async def overflow(connection: Connection, body: Json, error: ServerError) -> ContextOverflow | None:
    """Only some of its runners tell the sizes."""
    if counts := _COUNTS.search(error.message):
        return ContextOverflow(int(counts[1]), int(counts[2]))
    return await estimated_overflow(connection, body) if _TOO_LONG.search(error.message) else None


async def estimated_overflow(connection: Connection, body: Json, kept: int = 0) -> ContextOverflow:
    """The context is the one that the model was loaded with, or if that is not told, the tokens that were `kept`."""
    tokens = len(json.dumps([body["messages"], body.get("tools")], ensure_ascii=False)) // CHARACTERS_PER_TOKEN
    context = kept or tokens
    with suppress(BackendError, LookupError, TypeError, ValueError):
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


async def was_truncated(connection: Connection, route: str, body: Json, counted: int) -> bool:
    """A count that looks wrong is tested with a request for one token, so that it raises no false alarm."""
    messages = body["messages"]
    least = _least_tokens(body)
    if least > _SMALLEST_CUT and _FEW < counted < least:
        pass  # a few versions leave cached tokens out, and then count the same prompt otherwise the second time
    elif counted >= _SMALLEST_CUT and _could_be_a_limit(counted):
        messages = [*messages[:-1], _padded(messages[-1])]  # only a whole prompt grows
    else:
        return False
    probe = body | {"messages": messages, "stream": False, "max_tokens": 1}
    probe.pop("stream_options", None)
    with suppress(BackendError):
        usage = read_usage(await connection.ask(route, probe))
        return usage is not None and usage.prompt_tokens == counted
    return False


def _least_tokens(body: Json) -> int:
    """Of the text that every template shows, so without earlier reasoning, or results where there are no tools."""
    shown = (message for message in body["messages"] if message["role"] != "tool" or "tools" in body)
    return int((1 - _MERGED) * sum(len(_PIECE.findall(_answer_or_text(message))) for message in shown))


def _answer_or_text(message: Json) -> str:
    content = message["content"] or ""
    text = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
    return text.rpartition("</think>")[2] if message["role"] == "assistant" else text


def _could_be_a_limit(count: int) -> bool:
    """Contexts are round numbers. What is kept differs by a token of headroom, or by the first few tokens."""
    return any((count + 1) % step <= 4 for step in (500, 512))


def _padded(message: Json) -> Json:
    if isinstance(content := message["content"], list):
        return message | {"content": [*content, {"type": "text", "text": _PADDING}]}
    return message | {"content": (content or "") + _PADDING}
