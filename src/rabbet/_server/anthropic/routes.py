"""`/v1/messages`: turns a request's fields into the library's arguments."""

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._core.errors import InvalidRequest
from rabbet._core.misspellings import misplaced
from rabbet._openai.values import Json, invalid, required
from rabbet._schemas.schema import Schema
from rabbet._server.anthropic.encoder import MessageEncoder
from rabbet._server.anthropic.history import History
from rabbet._server.anthropic.tools import Tools
from rabbet._server.api import Context, Encoder
from rabbet._server.generation.options import open_chat, response_schema, schema_of, turn_options

_REFUSED = {
    "container": "no code is run here",
    "mcp_servers": "the server runs no tools: connect to them in the client",
    "compaction": "shorten the history in the client, or give overflow",
    "thread": "send the whole conversation each time",
}


def create(context: Context, body: Json) -> Encoder:
    chat, options, history = _prepare(context.model, body)
    return MessageEncoder(chat.stream(**options), body, context, history.positions)


def count_tokens(context: Context, body: Json) -> Json:
    chat, options, _ = _prepare(context.model, body)
    return {"input_tokens": chat.count_tokens(**options)}


def _prepare(model: Model, body: Json) -> tuple[Chat, Json, History]:
    _refuse_unsupported(body)
    history = History(body, reads_images=model.backend.capabilities.images)
    options = turn_options(body | _reasoning(body, history.effort)) | _tool_choice(body, history.tools)
    options["schema"] = _schema(body)
    if options["thinking"] is None:  # whoever has not asked for it takes the first block for the answer
        options["thinking"] = False
    if (stops := body.get("stop_sequences")) and options.setdefault("stop", stops) != stops:
        raise InvalidRequest("stop and stop_sequences ask for different things: give one", "stop")
    if body.get("max_tokens") == 0:  # the encoder drops the token
        options["max_tokens"] = 1
    return open_chat(model, body, history.messages, history.tools.offered(), ""), options, history


def _refuse_unsupported(body: Json) -> None:
    for name, cause in _REFUSED.items():
        if body.get(name):
            raise invalid(name, f"is not supported: {cause}")
    if body.get("resumption", {"type": "disabled"}) != {"type": "disabled"}:
        raise invalid("resumption", "is not supported: send the reply back as the last message, to have it continued")
    if body.get("output_config", {}).get("task_budget"):
        raise invalid("output_config.task_budget", "is not supported: use max_tokens")
    for index, edit in enumerate(body.get("context_management", {}).get("edits", ())):
        match edit:
            case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:  # which changes nothing
                continue
        raise invalid(f"context_management.edits[{index}]", f"is not supported: {_REFUSED['compaction']}")


def _reasoning(body: Json, latest_effort: str | None) -> Json:
    """As the fields of a chat completion."""
    fields = {"reasoning_effort": latest_effort or body.get("output_config", {}).get("effort")}
    if not (thinking := body.get("thinking")):
        return fields
    enabled = thinking["type"] in ("enabled", "adaptive")
    return fields | {"enable_thinking": enabled, "reasoning_budget_tokens": thinking.get("budget_tokens", -1)}


def _tool_choice(body: Json, tools: Tools) -> Json:
    choice = body.get("tool_choice", {"type": "auto"})
    serial = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    if choice["type"] != "tool":
        if choice.get("name"):
            raise invalid("tool_choice.name", "needs the type tool")
        return serial | {"tool_choice": "required" if choice["type"] == "any" else choice["type"]}
    tools.offer(name := required(choice, "name", str, "tool_choice"), "tool_choice.name")
    return {"tool_choice": {"type": "function", "function": {"name": name}}}


def _schema(body: Json) -> Schema | None:
    """`output_format` is the older name. `json_schema` is also what other servers' fields have become."""
    config = body.get("output_config", {})
    if stray := next((key for key in ("type", "schema", "json_schema") if config.get(key)), None):
        raise misplaced(f"output_config.{stray}", "output_config.format")
    forms = {"output_config.format": config.get("format"), "output_format": body.get("output_format")}
    schemas = {field: schema_of(form, field) for field, form in forms.items() if form}
    if "json_schema" in body:
        schemas["json_schema"] = response_schema(body)
    if len(schemas) > 1:
        raise InvalidRequest(f"{' and '.join(schemas)} each shape the reply: give one of them", [*schemas][-1])
    return next(iter(schemas.values()), None)
