"""Messages and their tool calls, read from OpenAI's shape and written in it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

from rabbet._core.arguments import check_choice, nests_deeper
from rabbet._core.errors import InvalidRequest
from rabbet._core.images import from_data_url, to_data_url
from rabbet._core.messages import REASONING, Image, Message, Part, Role, ToolCall
from rabbet._core.misspellings import misplaced, refuse_misspellings
from rabbet._core.options import MAX_ARGUMENT_DEPTH
from rabbet._json.extract import is_json
from rabbet._openai.values import Json, invalid, optional, without_empty

_ELSEWHERE = {"function_call": "tool_calls", "images": "image_url parts in the content"}


def from_openai(messages: Iterable[Mapping[str, Any] | Message]) -> list[Message]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise invalid("messages", "must be a list")
    return [m if isinstance(m, Message) else _read_message(m, f"messages[{i}]") for i, m in enumerate(messages)]


def to_openai(message: Message) -> Json:
    content = message.content if isinstance(message.content, str) else [_write_part(part) for part in message.content]
    calls = [write_call(call.id, call.name, _write_arguments(call)) for call in message.tool_calls]
    rest = {"name": message.name, **write_channels(message.channels), "tool_calls": calls}
    return {"role": message.role, "content": content} | without_empty(rest | {"tool_call_id": message.tool_call_id})


def _read_message(message: Any, where: str) -> Message:
    if hasattr(message, "model_dump"):  # a reply of the openai package's, appended as it came
        message = message.model_dump()
    if not isinstance(message, Mapping):
        raise invalid(where, "must be an object with a role and content")
    check_choice(f"{where}.role", message.get("role"), get_args(Role))
    if "content" not in message and message["role"] != "assistant":  # most likely it is there, under another name
        raise InvalidRequest(f"{where} has no content", f"{where}.content")
    _check_keys(message, where)
    calls = optional(message, "tool_calls", list, where)
    if calls and message["role"] != "assistant":
        raise InvalidRequest(f"{where} has tool_calls, which only the assistant makes", f"{where}.tool_calls")
    return Message(
        message["role"],
        _read_content(message.get("content"), f"{where}.content") or optional(message, "refusal", str, where),
        name=optional(message, "name", str, where) or message.get("name"),
        channels=_read_channels(message, where),
        tool_calls=tuple(_read_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)),
        tool_call_id=optional(message, "tool_call_id", str, where) or message.get("tool_call_id"),
    )


def _check_keys(message: Mapping[str, Any], where: str) -> None:
    """What a message holds under a key that is not read would never reach the model."""
    refuse_misspellings(message, ("tool_calls", "tool_call_id", "reasoning_content"), where)
    for key, meant in _ELSEWHERE.items():
        if message.get(key):
            raise misplaced(f"{where}.{key}", meant)


def _read_channels(message: Mapping[str, Any], where: str) -> dict[str, str]:
    given = optional(message, "channels", dict, where)
    channels = {name: optional(given, name, str, f"{where}.channels") for name in given}
    if reasoning := optional(message, "reasoning_content", str, where) or optional(message, "reasoning", str, where):
        channels[REASONING] = reasoning
    return channels


def write_channels(channels: Mapping[str, str]) -> Json:
    others = {name: text for name, text in channels.items() if name != REASONING}
    return without_empty({"reasoning_content": channels.get(REASONING), "channels": others})


def _read_content(content: object, where: str) -> str | tuple[Part, ...]:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise invalid(where, "must be a string or a list of parts")
    return content_of([_read_part(part, f"{where}[{index}]") for index, part in enumerate(content)])


def content_of(parts: Sequence[Part]) -> str | tuple[Part, ...]:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)


def _read_part(part: object, where: str) -> Part:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url)}:
            return read_image_url(url, None, where)
        case {"type": "image_url", "image_url": {"url": str(url), **rest}}:
            return read_image_url(url, rest.get("detail"), where)
    raise invalid(where, "must be a text part or an image_url part")


def read_image_url(url: str, detail: Any, where: str) -> Image:
    try:
        return from_data_url(url, detail or "auto")
    except InvalidRequest as error:
        raise InvalidRequest(f"{where}: {error}", where) from error


def _write_part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": to_data_url(part), "detail": part.detail}}


def _read_tool_call(call: object, where: str) -> ToolCall:
    match call:
        case {"id": str(call_id), "function": {"name": str(name), **rest}}:
            refuse_misspellings(rest, ["arguments"], f"{where}.function")
            return read_call(call_id, name, rest.get("arguments"), f"{where}.function.arguments")
    raise invalid(where, "must have an id and a function with a name")


def read_call(call_id: str, name: str, arguments: object, where: str) -> ToolCall:
    """Any text will do as arguments: a model wrote it, and to refuse it would end the conversation for good."""
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(where, f"is not JSON: {error}") from error
    if (parsed := {} if text.strip() in ("", "null") else parse_arguments(text)) is None:
        return ToolCall(call_id, name, {}, complete=False, text=text)
    return ToolCall(call_id, name, parsed)


def write_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_arguments(text: str) -> Json | None:
    """None unless the text is a JSON object that a template can be given."""
    parsed = json.loads(text) if is_json(text) else None
    return parsed if isinstance(parsed, dict) and not nests_deeper(parsed, MAX_ARGUMENT_DEPTH) else None


def _write_arguments(call: ToolCall) -> str:
    # Empty text would read back as a whole call without arguments.
    return json.dumps(call.arguments, ensure_ascii=False) if call.complete else call.text or "{"
