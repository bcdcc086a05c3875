"""Reads messages as OpenAI's API spells them."""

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

_ELSEWHERE = {"function_call": "tool_calls", "images": "image_url parts in the content"}


def from_openai(messages: Iterable[Mapping[str, Any] | Message]) -> list[Message]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise InvalidRequest("messages must be a list", "messages")
    return [m if isinstance(m, Message) else _message(m, f"messages[{index}]") for index, m in enumerate(messages)]


def content_of(parts: Sequence[Part]) -> str | tuple[Part, ...]:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)


def _message(message: Any, where: str) -> Message:
    if hasattr(message, "model_dump"):  # a reply of the openai package's, appended as it came
        message = message.model_dump()
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"{where} must be an object with a role and content", where)
    check_choice(f"{where}.role", message.get("role"), get_args(Role))
    if "content" not in message and message["role"] != "assistant":  # most likely it is there, under another name
        raise InvalidRequest(f"{where} has no content", f"{where}.content")
    _check_keys(message, where)
    channels = _field(message, "channels", Mapping, where) or {}
    channels = {name: _field(channels, name, str, f"{where}.channels") or "" for name in channels}
    if reasoning := _field(message, "reasoning_content", str, where) or _field(message, "reasoning", str, where):
        channels[REASONING] = reasoning
    calls = _field(message, "tool_calls", list, where) or []
    if calls and message["role"] != "assistant":
        raise InvalidRequest(f"{where} has tool_calls, which only the assistant makes", f"{where}.tool_calls")
    return Message(
        message["role"],
        _content(message.get("content"), f"{where}.content") or _field(message, "refusal", str, where) or "",
        name=_field(message, "name", str, where),
        channels=channels,
        tool_calls=tuple(_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)),
        tool_call_id=_field(message, "tool_call_id", str, where),
    )


def _check_keys(message: Mapping[str, Any], where: str) -> None:
    """What a message holds under a key that is not read would never reach the model."""
    refuse_misspellings(message, ("tool_calls", "tool_call_id", "reasoning_content"), where)
    for key, meant in _ELSEWHERE.items():
        if message.get(key):
            raise misplaced(f"{where}.{key}", meant)


def _field(owner: Mapping[str, Any], name: str, kind: type, where: str) -> Any:
    if (value := owner.get(name)) is not None and not isinstance(value, kind):
        expected = "a string" if kind is str else "a list" if kind is list else "an object"
        raise InvalidRequest(f"{where}.{name} must be {expected}", f"{where}.{name}")
    return value


def _content(content: object, where: str) -> str | tuple[Part, ...]:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where} must be a string or a list of parts", where)
    return content_of([_part(part, f"{where}[{index}]") for index, part in enumerate(content)])


def _part(part: object, where: str) -> Part:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url)}:
            return _image(url, None, where)
        case {"type": "image_url", "image_url": {"url": str(url), **rest}}:
            return _image(url, rest.get("detail"), where)
    raise InvalidRequest(f"{where} must be a text part or an image_url part", where)


def _image(url: str, detail: Any, where: str) -> Image:
    try:
        return from_data_url(url, detail or "auto")
    except InvalidRequest as error:
        raise InvalidRequest(f"{where}: {error}", where) from error


def _call(call: object, where: str) -> ToolCall:
    match call:
        case {"id": str(call_id), "function": {"name": str(name), **rest}}:
            refuse_misspellings(rest, ["arguments"], f"{where}.function")
            return read_call(call_id, name, rest.get("arguments"), f"{where}.function.arguments")
    raise InvalidRequest(f"{where} must have an id and a function with a name", where)


def read_call(call_id: str, name: str, arguments: object, where: str) -> ToolCall:
    """Any text will do as arguments: a model wrote it, and to refuse it would end the conversation for good."""
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{where} is not JSON: {error}", where) from error
    if text.strip() in ("", "null"):
        return ToolCall(call_id, name, {})
    if is_json(text) and isinstance(parsed := json.loads(text), dict) and not nests_deeper(parsed, MAX_ARGUMENT_DEPTH):
        return ToolCall(call_id, name, parsed)
    return ToolCall(call_id, name, {}, complete=False, text=text)


def to_openai(message: Message) -> dict[str, Any]:
    content = message.content if isinstance(message.content, str) else [_spell_part(part) for part in message.content]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "channels": {name: text for name, text in message.channels.items() if name != REASONING},
        "tool_calls": [_spell_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def _spell_part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": to_data_url(part), "detail": part.detail}}


def _spell_call(call: ToolCall) -> dict[str, Any]:
    # Empty text would read back as a whole call without arguments.
    arguments = json.dumps(call.arguments, ensure_ascii=False) if call.complete else call.text or "{"
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
