"""`/v1/chat/completions`"""

from collections.abc import Sequence
from dataclasses import dataclass

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._chat.reply import Reply
from rabbet._errors import InvalidRequest
from rabbet._events import (
    ChannelDelta,
    Event,
    Finish,
    Logprob,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    Written,
)
from rabbet._messages import REASONING
from rabbet._options import MAX_TOP_LOGPROBS, check_count
from rabbet._server.choices import Choices
from rabbet._server.errors import Json
from rabbet._server.fields import (
    answer_options,
    blaming,
    choices_of,
    flag,
    open_chat,
    refuse_unsupported,
    response_schema,
)
from rabbet._server.job import Job
from rabbet._server.usage import call_caveats, logprob_entries

_UNSUPPORTED: dict[str, Sequence[object]] = {
    "audio": (),
    "function_call": ("auto", "none"),
    "functions": ([],),
    "modalities": ([], ["text"]),
    "moderation": (),
    "prediction": (),
    "store": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


def read(model: Model, name: str, body: Json) -> Job:
    chat, options = _prepare(model, body)
    with blaming(body, "messages"):
        streams = [chat.fork().stream(**choice) for choice in choices_of(body, options)]
    return Choices(streams, _Messages(reports_logprobs=flag(body, "logprobs")), name, body)


def count(model: Model, body: Json) -> int:
    chat, options = _prepare(model, body)
    with blaming(body, "messages"):
        return int(chat.count_tokens(**options))


def _prepare(model: Model, body: Json) -> tuple[Chat, Json]:
    refuse_unsupported(body, _UNSUPPORTED)
    options = answer_options(body)
    if "max_completion_tokens" in body:
        check_count("max_completion_tokens", body["max_completion_tokens"], 1)
        options["max_tokens"] = body["max_completion_tokens"]
    check_count("top_logprobs", alternatives := body.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
    if flag(body, "logprobs"):
        options["logprobs"] = alternatives
    elif alternatives:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    tools = body.get("tools")
    match options.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            tools, options["tool_choice"] = _only(tools, allowed), mode
    return open_chat(model, body, body.get("messages"), tools), {**options, "schema": response_schema(body)}


def _only(tools: object, allowed: list[object]) -> list[object]:
    declared = {_name_of(tool): tool for tool in tools} if isinstance(tools, list) else {}
    if not all(name and name in declared for name in map(_name_of, allowed)):
        raise InvalidRequest("tool_choice allows a tool that is not among the tools", "tool_choice")
    return [declared[name] for name in dict.fromkeys(map(_name_of, allowed))]


def _name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


@dataclass
class _Messages:
    reports_logprobs: bool

    prompt_field = "messages"
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, index: int, reply: Reply) -> Json:
        calls = [_call(call.id, call.name, call.text) | call_caveats(call) for call in reply.tool_calls]
        channels = {name: text for name, text in reply.channels.items() if name != REASONING}
        optional = {"reasoning_content": reply.reasoning, "channels": channels, "tool_calls": calls}
        message = {"role": "assistant", "content": None if calls and not reply.text else reply.text, "refusal": None}
        return {
            "message": message | {key: value for key, value in optional.items() if value},
            "logprobs": _logprobs(reply.logprobs) if self.reports_logprobs else None,
        }

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def piece(self, index: int, event: Event) -> Json | None:
        if isinstance(event, Finish) or (isinstance(event, Written) and (_delta(event) or event.logprobs)):
            return {"delta": _delta(event), "logprobs": _logprobs(event.logprobs) if event.logprobs else None}
        return None


def _delta(event: Event) -> Json:
    match event:
        case TextDelta(text):
            return {"content": text}
        case ChannelDelta(channel, text):
            return {"reasoning_content": text} if channel == REASONING else {"channels": {channel: text}}
        case ToolCallStart(index, call_id, name):
            return {"tool_calls": [{"index": index, **_call(call_id, name, "")}]}
        case ToolCallDelta(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
        case ToolCallEnd(index, call) if said := call_caveats(call):  # some clients expect a function in every delta
            return {"tool_calls": [{"index": index, "function": {"arguments": ""}, **said}]}
    return {}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(logprobs: Sequence[Logprob]) -> Json:
    return {"content": logprob_entries(logprobs), "refusal": None}
