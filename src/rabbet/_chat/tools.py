"""A chat's tools, and what becomes of one call."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import pydantic

from rabbet._chat.functions import CallContext, Function, ToolFailure
from rabbet._chat.mcp.server import McpServer, McpTool
from rabbet._chat.waits import Steps, called
from rabbet._core.errors import InvalidRequest
from rabbet._core.images import read_image
from rabbet._core.messages import Image, Message, Part, Tool, ToolCall
from rabbet._json.pointers import pointer
from rabbet._openai.tools import read_declaration

MAX_TOOLS = 512
_MAX_PROBLEMS = 5

ToolSource = Callable[..., Any] | Mapping[str, Any] | Tool | McpServer
Approve = Callable[[ToolCall], bool | str | Awaitable[bool | str | None] | None]


@dataclass(frozen=True)
class Toolbox:
    tools: tuple[Tool, ...] = ()
    functions: Mapping[str, Function | McpTool] = field(default_factory=dict)  # the tools that run here
    approve: Approve | None = None
    sources: tuple[ToolSource, ...] = ()
    listed: Mapping[McpServer, tuple[McpTool, ...]] = field(default_factory=dict)  # what each server then had

    @classmethod
    def of(cls, sources: Iterable[ToolSource] | None, approve: Approve | None) -> "Toolbox":
        if isinstance(sources, str | Mapping) or not isinstance(sources, Iterable | None):
            raise InvalidRequest("tools must be a list", "tools")
        if len(sources := list(islice(sources or (), MAX_TOOLS + 1))) > MAX_TOOLS:
            raise InvalidRequest(f"a chat takes up to {MAX_TOOLS} tools", "tools")
        if approve is not None and not callable(approve):
            raise InvalidRequest("approve must be a function that takes a call", "approve")
        listed = {source: source.functions() for source in sources if isinstance(source, McpServer)}
        tools: dict[str, Tool] = {}
        functions = {}
        for index, source in enumerate(sources):
            where = f"tools[{index}]"
            for each in listed[source] if isinstance(source, McpServer) else [_read(source, where)]:
                tool = each if isinstance(each, Tool) else each.tool
                if tools.setdefault(tool.name, tool) is not tool:
                    hint = ": give an MCP server a prefix, or choose its tools with only" if listed else ""
                    raise InvalidRequest(f"two tools are named {tool.name}{hint}", where)
                if not isinstance(each, Tool):
                    functions[tool.name] = each
        if len(tools) > MAX_TOOLS:
            raise InvalidRequest(f"a chat takes up to {MAX_TOOLS} tools, and its servers make {len(tools)}", "tools")
        return cls(tuple(tools.values()), functions, approve, tuple(sources), listed)

    def current(self) -> "Toolbox":
        """With the tools that the servers have now."""
        unchanged = all(server.functions() is tools for server, tools in self.listed.items())
        return self if unchanged else self.of(self.sources, self.approve)

    def admit(self, call: ToolCall, context: CallContext) -> Steps[Callable[[], Any] | str]:
        """The call ready to run, or what the model is told instead."""
        try:
            work = self.functions[call.name].bind(call, context)
        except pydantic.ValidationError as error:
            problems = (f"{pointer(each['loc']) or '/'}: {each['msg']}" for each in error.errors()[:_MAX_PROBLEMS])
            return f"Error: the arguments were refused: {'; '.join(problems)}"
        except Exception as error:  # from a validator of the caller's
            return _error_text(error)
        approval = (yield from called(partial(self.approve, call))) if self.approve else True
        if approval is True:
            return work
        return f"The call was denied: {approval}" if isinstance(approval, str) and approval else "The call was denied."


def _read(source: object, where: str) -> Tool | Function:
    if isinstance(source, Tool):
        return source
    if isinstance(source, Mapping):
        return read_declaration(source, where)
    if callable(source):
        return Function(source, where)
    raise InvalidRequest(f"{where} must be a function, an OpenAI tool object or an MCP server", where)


def run_call(call: ToolCall, work: Callable[[], Any]) -> Steps[tuple[Message, bool]]:
    """The result, and whether it tells of a failure."""
    try:
        value = yield from called(work)
    except Exception as error:
        return result_of(call, _error_text(error)), True
    try:
        return result_of(call, value), False
    except InvalidRequest as error:
        return result_of(call, f"Error: the call ran, but {error}"), True


def result_of(call: ToolCall, value: object) -> Message:
    try:
        return Message("tool", _content(value), tool_call_id=call.id)
    except Exception as error:  # serialising runs the caller's code
        raise InvalidRequest(f"the result of {call.name} cannot be shown: {error}", "tool_results") from error


def _content(value: object) -> str | tuple[Part, ...]:
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, Image) for part in parts):
        return tuple(read_image(part) if isinstance(part, Image) else _text(part) for part in parts)
    return _text(value)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(pydantic.TypeAdapter(object).dump_python(value, mode="json", fallback=str), ensure_ascii=False)


def _error_text(error: Exception) -> str:
    if isinstance(error, ToolFailure):
        return f"Error: {error}"
    return f"Error: {type(error).__name__}: {error}".removesuffix(": ")
