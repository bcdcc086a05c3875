"""`/v1/chat/completions`"""

from collections.abc import Sequence
from dataclasses import dataclass

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._chat.reply import Reply
from rabbet._core.arguments import check_count
from rabbet._core.errors import InvalidRequest
from rabbet._core.events import (
    ChannelDelta,
    Event,
    Finish,
    Logprob,
    OutputEvent,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
)
from rabbet._core.messages import REASONING
from rabbet._core.options import MAX_TOP_LOGPROBS
from rabbet._server.choices import Choices
from rabbet._server.encoder import Job
from rabbet._server.errors import Json
from rabbet._server.fields import (
    answer_options,
    blaming,
    choices_of,
    flag,
    open_chat,
    refuse_unsupported,
    response_schema,
    verbosity_instruction,
)
from rabbet._server.known_fields import ANSWER, read_fields
from rabbet._server.usage import Positions, call_caveats, logprob_entries

_FIELDS = ANSWER | {
    "add_generation_prompt", "add_special_tokens", "continue_final_message", "include_reasoning", "json_schema",
    "logprobs", "max_completion_tokens", "messages", "n", "response_format", "top_logprobs", "verbosity",
}  # fmt: skip


def read(model: Model, name: str, body: Json) -> Job:
    body = read_fields(body, _FIELDS)
    with blaming(body, "messages"):
        chat, options = _prepare(model, body)
        streams = [chat.fork().stream(**choice) for choice in choices_of(body, options)]
    added = len(chat.messages) - len(body["messages"])  # for the verbosity
    positions = {index + added: index for index in range(len(body["messages"]))}
    spelling = _Messages(flag(body, "logprobs"), flag(body, "include_reasoning", True), positions)
    return Choices(streams, spelling, name, body, positions)


def count(model: Model, body: Json) -> int:
    body = read_fields(body, _FIELDS)
    with blaming(body, "messages"):
        chat, options = _prepare(model, body)
        return int(chat.count_tokens(**options))


def _prepare(model: Model, body: Json) -> tuple[Chat, Json]:
    options = answer_options(body)
    check_count("top_logprobs", alternatives := body.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
    if flag(body, "logprobs"):
        options["logprobs"] = alternatives
    elif alternatives:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    tools = body.get("tools")
    match options.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            tools, options["tool_choice"] = _only(tools, allowed), mode
    instruction = verbosity_instruction(body.get("verbosity"), "verbosity")
    chat = open_chat(model, body, body.get("messages"), tools, instruction)
    _check_framing(body, continues=any(message.role == "assistant" for message in chat.messages[-1:]))
    return chat, {**options, "schema": response_schema(body)}


def _check_framing(body: Json, *, continues: bool) -> None:
    """Other servers are told these. Here they follow from the messages."""
    for name, fact in (("continue_final_message", continues), ("add_generation_prompt", not continues)):
        if bool(body.get(name, fact)) != fact:
            raise InvalidRequest(
                f"{name} cannot be honoured: a last message is continued if it is the assistant's", name
            )
    refuse_unsupported(body, {"add_special_tokens": (False,)})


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
    reports_reasoning: bool
    positions: Positions

    prompt_field = "messages"
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, index: int, reply: Reply) -> Json:
        calls = [_call(call.id, call.name, call.text) | call_caveats(call, self.positions) for call in reply.tool_calls]
        channels = {name: text for name, text in reply.channels.items() if name != REASONING}
        reasoning = self.reports_reasoning and reply.reasoning
        optional = {"reasoning_content": reasoning, "channels": channels, "tool_calls": calls}
        message = {"role": "assistant", "content": None if calls and not reply.text else reply.text, "refusal": None}
        return {
            "message": message | {key: value for key, value in optional.items() if value},
            "logprobs": _logprobs(reply.logprobs) if self.reports_logprobs else None,
        }

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def piece(self, index: int, event: Event) -> Json | None:
        delta = _delta(event, self.positions)
        if not self.reports_reasoning:
            delta.pop("reasoning_content", None)
        if isinstance(event, Finish) or (isinstance(event, OutputEvent) and (delta or event.logprobs)):
            return {"delta": delta, "logprobs": _logprobs(event.logprobs) if event.logprobs else None}
        return None


def _delta(event: Event, positions: Positions) -> Json:
    match event:
        case TextDelta(text):
            return {"content": text}
        case ChannelDelta(channel, text):
            return {"reasoning_content": text} if channel == REASONING else {"channels": {channel: text}}
        case ToolCallStart(index, call_id, name):
            return {"tool_calls": [{"index": index, **_call(call_id, name, "")}]}
        case ToolCallDelta(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
        case ToolCallEnd(index, call) if said := call_caveats(call, positions):
            # Some clients expect a function in every delta.
            return {"tool_calls": [{"index": index, "function": {"arguments": ""}, **said}]}
    return {}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(logprobs: Sequence[Logprob]) -> Json:
    return {"content": logprob_entries(logprobs), "refusal": None}
