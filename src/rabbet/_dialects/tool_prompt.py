"""Lists the tools, explains how to call them and serializes earlier calls, for a template that does not."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial

from rabbet._core.messages import Message, Tool, ToolCall
from rabbet._core.vocabulary import Vocabulary
from rabbet._dialects.detection import Explanation
from rabbet._dialects.dialect import FIELD, ID, INDEX, NAME, Arguments, Calls
from rabbet._dialects.grammar.arguments import ITEM
from rabbet._json.values import kind_of
from rabbet._schemas.formats import with_notation_note
from rabbet._templates.template import TemplateCapabilities, ToolPrompt

_EXAMPLE = ToolCall("call00001", "tool_name", {"parameter": "value"})


def build_tool_prompt(
    tools: Sequence[Tool],
    messages: Sequence[Message],
    calls: Calls,
    capabilities: TemplateCapabilities,
    explained: Explanation | None,
    vocabulary: Vocabulary,
) -> ToolPrompt:
    """`explained` is what the template itself says of these calls."""
    has_system = any(message.role in ("system", "developer") for message in messages[:1])
    explains = explained and (explained.beside_system or not has_system)
    lists, instructs = tools and not capabilities.shows_tools, tools and not (capabilities.writes_calls or explains)
    functions = (with_notation_note(tool).as_openai()["function"] for tool in tools if lists)
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    usage = f"To call a tool, write:\n{_serialize(calls, [_EXAMPLE])}\nWhen you have its result, answer in plain words."
    return ToolPrompt(
        tools=f"You can call these tools:\n{listed}" if lists else "",
        usage=usage if lists or instructs else "",
        serialize_calls=partial(_serialize, calls),
        serialize_string=partial(_serialize_string, calls, vocabulary),
        result_tag=(explained and explained.result_tag) or ToolPrompt.result_tag,
    )


def _serialize_string(calls: Calls, vocabulary: Vocabulary, value: str) -> str:
    """A bare string in a history's call. One that would read as ending early is shown in JSON's quotes and escapes.

    Where the closing tag is a special token, the same text inside the string cannot be mistaken for it.
    """
    syntax = calls.arguments
    if not calls.followers or vocabulary.special_pattern.search(syntax.string_end):
        return value
    end = re.escape((syntax.wrapper.closer if syntax.wrapper else "") + syntax.string_end)
    heads = "|".join(map(re.escape, calls.heads))
    ends_early = re.search(f"{end}\n*(?:{heads})", "\n" + value)
    return json.dumps(value, ensure_ascii=False).replace("</", "<\\/") if ends_early else value


def _serialize(calls: Calls, made: Sequence[ToolCall]) -> str:
    each = [_call(calls, call, index) for index, call in enumerate(made)]
    blocks = each if calls.separator is None else [calls.separator.join(each)]
    return "\n".join((calls.opener + block + calls.closer).strip() for block in blocks)


def _call(calls: Calls, call: ToolCall, index: int) -> str:
    fields = {NAME: call.name, ID: call.id, INDEX: str(index)}
    header, trailer = (FIELD.sub(lambda field: fields[field[0]], markup) for markup in (calls.header, calls.trailer))
    return header + _arguments(calls.arguments, call.arguments) + trailer


def _arguments(syntax: Arguments, arguments: Mapping[str, object]) -> str:
    if syntax.notation == "elements":
        return _elements(syntax.fence, arguments) + syntax.closer

    def entry(key: str, value: object) -> str:
        key = json.dumps(key, ensure_ascii=False)[1:-1] if syntax.is_json else key
        text = value if isinstance(value, str) and syntax.bare_strings else _value(syntax, value)
        return key + syntax.assign_for(kind_of(value)) + text

    entries = syntax.separator.join(entry(*item) for item in arguments.items())
    return syntax.opener + entries + syntax.closer if arguments else syntax.empty


def _elements(fence: str, value: object) -> str:
    if isinstance(value, Mapping | list):
        children = value.items() if isinstance(value, Mapping) else ((ITEM, item) for item in value)
        return "".join(f"{fence}<{key}>{_elements(fence, child)}{fence}</{key}>" for key, child in children)
    return value if isinstance(value, str) else json.dumps(value)


def _value(syntax: Arguments, value: object) -> str:
    fenced = syntax.notation == "fenced"
    if isinstance(value, Mapping):
        entries = ((k if fenced else _value(syntax, k)) + syntax.colon + _value(syntax, v) for k, v in value.items())
        return f"{{{syntax.comma.join(entries)}}}"
    if isinstance(value, list):
        return f"[{syntax.comma.join(_value(syntax, item) for item in value)}]"
    if isinstance(value, str) and fenced:
        return syntax.fence + value + syntax.fence
    return repr(value) if syntax.notation == "python" else json.dumps(value, ensure_ascii=False)
