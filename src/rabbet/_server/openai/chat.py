"""`/v1/chat/completions`"""

from collections.abc import Sequence

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._chat.reply import Reply
from rabbet._core.events import Event, Finish, Logprob, OutputEvent, Retry, ToolCallEnd
from rabbet._openai.chunks import write_delta, write_logprobs
from rabbet._openai.messages import write_call, write_channels
from rabbet._openai.values import Json, invalid, without_empty
from rabbet._server.api import Context, Encoder
from rabbet._server.generation.extras import call_extras
from rabbet._server.generation.options import choice_options, open_chat, response_schema, turn_options
from rabbet._server.openai.choices import ChoicesEncoder


def create(context: Context, body: Json) -> Encoder:
    chat, options = _prepare(context.model, body)
    streams = [chat.fork().stream(**choice) for choice in choice_options(body, options)]
    added = len(chat.messages) - len(body["messages"])  # for the verbosity
    encoder = _ChatEncoder(streams, body, context.model_name, range(-added, len(body["messages"])))
    encoder.shows_retries = encoder.streamed and body.get("stream_options", {}).get("include_retries", False)
    return encoder


def count_tokens(context: Context, body: Json) -> Json:
    chat, options = _prepare(context.model, body)
    return {"object": "response.input_tokens", "input_tokens": chat.count_tokens(**options)}


def _prepare(model: Model, body: Json) -> tuple[Chat, Json]:
    options, tools = turn_options(body), body.get("tools", [])
    if body.get("logprobs"):
        options["logprobs"] = body.get("top_logprobs", 0)
    elif body.get("top_logprobs"):
        raise invalid("top_logprobs", "needs logprobs to be true")
    match options.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            tools, options["tool_choice"] = _allowed_tools(tools, allowed), mode
    chat = open_chat(model, body, body["messages"], tools, body.get("verbosity", ""))
    # Other servers are told these. Here they follow from the messages.
    continues = any(message.role == "assistant" for message in chat.messages[-1:])
    for name, fact in (("continue_final_message", continues), ("add_generation_prompt", not continues)):
        if bool(body.get(name, fact)) != fact:
            raise invalid(name, "cannot be honoured: a last message is continued if it is the assistant's")
    return chat, {**options, "schema": response_schema(body)}


def _allowed_tools(tools: list[object], allowed: list[object]) -> list[object]:
    declared = {_name_of(tool): tool for tool in tools}
    if not all(name and name in declared for name in map(_name_of, allowed)):
        raise invalid("tool_choice", "allows a tool that is not among the tools")
    return [declared[name] for name in dict.fromkeys(map(_name_of, allowed))]


def _name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


class _ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, index: int, reply: Reply) -> Json:
        calls = [write_call(c.id, c.name, c.text) | call_extras(c, self.positions) for c in reply.tool_calls]
        message = {"role": "assistant", "content": None if calls and not reply.text else reply.text, "refusal": None}
        return {
            "message": self._shown(message | write_channels(reply.channels) | without_empty({"tool_calls": calls})),
            "logprobs": _logprobs(reply.logprobs) if self.body.get("logprobs") else None,
        }

    def first_choice(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def next_choice(self, index: int, event: Event) -> Json | None:
        if isinstance(event, Retry):
            return {"delta": {}, "logprobs": None, "retry": {"attempt": event.attempt, "reason": event.reason}}
        delta = self._shown(write_delta(event))
        if isinstance(event, ToolCallEnd) and (extras := call_extras(event.call, self.positions)):
            # Some clients expect a function in every delta.
            delta = {"tool_calls": [{"index": event.index, "function": {"arguments": ""}, **extras}]}
        if isinstance(event, Finish) or (isinstance(event, OutputEvent) and (delta or event.logprobs)):
            return {"delta": delta, "logprobs": _logprobs(event.logprobs) if event.logprobs else None}
        return None

    def _shown(self, message: Json) -> Json:
        if not self.body.get("include_reasoning", True):
            message.pop("reasoning_content", None)
        return message


def _logprobs(logprobs: Sequence[Logprob]) -> Json:
    return {"content": write_logprobs(logprobs), "refusal": None}
