"""A chat-completions request becomes a stream of the library's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rabbet._chat.model import Model
from rabbet._chat.stream import Stream
from rabbet._errors import InvalidRequest
from rabbet._options import SamplingArguments, SendArguments, check_count, check_flag

_SAME_NAMES = (*SamplingArguments.__annotations__, "include_schema_in_prompt", "tool_choice", "parallel_tool_calls")
# Known fields that nothing here can honour, each with the value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "functions": [],
    "audio": None,
}


@dataclass(frozen=True, kw_only=True)
class Completion:
    stream: Stream
    streamed: bool
    reports_usage: bool
    reports_logprobs: bool


def read_request(model: Model, raw: bytes) -> Completion:
    body = _json_object(raw)
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name, neutral) != neutral:
            raise InvalidRequest(f"{name} is not supported", name)
    if not isinstance(body.get("messages"), list):
        raise InvalidRequest("messages must be a list", "messages")
    for name in ("stream", "logprobs"):
        check_flag(name, body.get(name, False))
    schema, stream_options = _schema(body), body.get("stream_options")
    stream = model.chat(messages=body["messages"], tools=body.get("tools")).stream(schema=schema, **_options(body))
    return Completion(
        stream=stream._irrevocable() if body.get("stream") else stream._without_values(),
        streamed=body.get("stream", False),
        reports_usage=isinstance(stream_options, dict) and stream_options.get("include_usage") is True,
        reports_logprobs=body.get("logprobs", False),
    )


def _json_object(raw: bytes) -> dict[str, Any]:
    """Without its nulls, which clients send for whatever is not set."""
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    return {name: value for name, value in body.items() if value is not None}


def _options(body: Mapping[str, Any]) -> SendArguments:
    options: Any = {name: body[name] for name in _SAME_NAMES if name in body}
    if options.get("grammar") == "":  # how llama-server's clients ask for none
        del options["grammar"]
    check_count("max_completion_tokens", body.get("max_completion_tokens"), 1)
    options["max_tokens"] = body.get("max_completion_tokens", body.get("max_tokens"))
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    options["logprobs"] = body.get("top_logprobs", 0) if body.get("logprobs") else None
    if isinstance(bias := body.get("logit_bias"), dict):
        options["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 10 else key: bias[key] for key in bias}
    if not isinstance(variables := body.get("chat_template_kwargs", {}), dict):
        raise InvalidRequest("chat_template_kwargs must be an object", "chat_template_kwargs")
    options["thinking"] = _thinking(variables.pop("enable_thinking", None), body.get("reasoning_budget_tokens", -1))
    options["template_variables"] = variables
    arguments: SendArguments = options
    return arguments


def _thinking(enabled: bool | None, budget: int) -> bool | int | None:
    """As llama-server has it, a budget of -1 is no limit."""
    if enabled is not None:
        check_flag("chat_template_kwargs.enable_thinking", enabled)
    check_count("reasoning_budget_tokens", budget, -1)
    return enabled if enabled is False or budget == -1 else budget


def _schema(body: Mapping[str, Any]) -> object:
    """Only ever data: the library would take a string for a file's name."""
    match body.get("response_format"):
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return schema
        case {"type": "json_object", "schema": dict() as schema}:  # llama-server's spelling
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise InvalidRequest("response_format must be text, json_object, or json_schema with a schema", "response_format")
