"""Spells messages and tools as the variables that a Jinja template reads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rabbet._core.messages import Message, ToolCall
from rabbet._templates.escaping import IMAGE_MARK
from rabbet._templates.template import TemplateCapabilities

Json = dict[str, Any]


def inputs(messages: Sequence[Message], tools: Sequence[Json], capabilities: TemplateCapabilities) -> Json:
    variables: Json = {
        "messages": [_message(message, capabilities) for message in messages],
        "tools": list(tools) if tools or capabilities.tools_form == "list" else None,
    }
    if capabilities.tools_form == "json":
        variables["functions"] = json.dumps([tool["function"] for tool in tools], indent=4, ensure_ascii=False)
    return variables


def completed(tool: Json) -> Json:
    """The tool with the optional keys that some templates cannot do without."""
    function = {**tool["function"], "description": tool["function"].get("description") or ""}
    parameters = {"type": "object", "properties": {}, "required": [], **(function.get("parameters") or {})}
    return {**tool, "function": {**function, "parameters": {**parameters, **_completed_children(parameters)}}}


def _completed_schema(schema: Any) -> Json:
    schema = dict(schema) if isinstance(schema, Mapping) else {}
    given = schema.pop("type", [])
    # Templates that spell types in another language know no null, and no object inside a union.
    kinds = [kind for kind in (given if isinstance(given, list) else [given]) if kind != "null"]
    if "object" in kinds:
        schema = {"type": "object", "additionalProperties": {}, **schema}
    elif kinds:
        schema = {"type": kinds[0] if len(kinds) == 1 else kinds, **schema}
    if "default" in schema and ("enum" in schema or "oneOf" in schema) and not isinstance(schema["default"], str):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return {**schema, "description": schema.get("description") or "", **_completed_children(schema)}


def _completed_children(schema: Json) -> Json:
    children: Json = {key: _completed_schema(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if isinstance(properties := schema.get("properties"), Mapping):
        children["properties"] = {name: _completed_schema(child) for name, child in properties.items()}
    return children


def _message(message: Message, capabilities: TemplateCapabilities) -> Json:
    shaped: Json = {"role": message.role, "content": _content(message, capabilities)}
    if message.name:
        shaped["name"] = message.name
    if message.tool_calls:
        shaped["tool_calls"] = [_call(call, capabilities) for call in message.tool_calls]
    if message.tool_call_id is not None:
        shaped["tool_call_id"] = message.tool_call_id
    shown = message.role == "assistant" and (message.reasoning or capabilities.needs_reasoning)
    if shown and capabilities.reasoning not in ("part", "block"):
        # A template that showed the probes none may yet do so under a caller's variables.
        shaped[capabilities.reasoning or "reasoning_content"] = message.reasoning
    return shaped


def _content(message: Message, capabilities: TemplateCapabilities) -> str | list[Json] | Json | None:
    text = message.text or ("" if message.tool_calls else capabilities.blank)
    parts = [{"type": "text", "text": text}]
    if message.role == "assistant" and capabilities.reasoning == "block":
        blocks = {"thoughts": message.reasoning, "response": text}
        return {"blocks": [{"type": kind, "text": said} for kind, said in blocks.items() if said]}
    if message.role == "assistant" and capabilities.reasoning == "part" and message.reasoning:
        return [{"type": "thinking", "thinking": message.reasoning}, *parts]
    if message.tool_calls and not text and capabilities.null_content:
        return None
    if message.role == "user" and capabilities.image_placeholder and IMAGE_MARK.match(text):
        return [{"type": "image"}, *parts]
    return parts if message.role in capabilities.typed_roles else text


def _call(call: ToolCall, capabilities: TemplateCapabilities) -> Json:
    arguments = (
        json.dumps(call.arguments, ensure_ascii=False) if capabilities.string_arguments else dict(call.arguments)
    )
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
