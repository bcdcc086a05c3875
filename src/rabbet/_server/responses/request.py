"""A request's fields, as a chat and the options of its reply."""

from collections.abc import Iterator
from contextlib import contextmanager

from rabbet._chat.model import Model
from rabbet._core.arguments import check_choice, check_count
from rabbet._core.errors import InvalidRequest, RabbetError, SchemaError
from rabbet._core.misspellings import misplaced, refuse_misspellings
from rabbet._core.options import MAX_TOP_LOGPROBS
from rabbet._schemas.schema import Schema
from rabbet._server.errors import Json, naming
from rabbet._server.fields import answer_options, blame, open_chat, response_schema, schema_of, verbosity_instruction
from rabbet._server.known_fields import ANSWER
from rabbet._server.limits import MAX_IMAGES
from rabbet._server.responses.conversation import Conversation
from rabbet._server.responses.inputs import History, declarations, discoveries
from rabbet._server.responses.store import Store
from rabbet._server.responses.tools import Tools
from rabbet._server.responses.values import optional, required

FIELDS = ANSWER | {
    "include", "input", "instructions", "json_schema", "max_output_tokens", "metadata", "previous_response_id", "store",
    "text", "top_logprobs", "truncation",
}  # fmt: skip
_FORMAT_KEYS = ("type", "name", "description", "schema", "strict")
_SPELLINGS = {"messages": "input", "max_tokens": "max_output_tokens"}


class Request:
    def __init__(self, model: Model, store: Store, body: Json) -> None:
        """`body` has been through `read_fields`."""
        self.body = body
        self.included: list[object] = optional(body, "include", list)
        self.conversation = Conversation(store, body)
        items = self.conversation.items
        self.tools = tools = Tools(declarations(body, items), discoveries(items))
        max_images = MAX_IMAGES if model.backend.capabilities.images else 0
        history = History(optional(body, "instructions", str), items, tools, max_images=max_images)
        self.options = self._options()
        instruction = verbosity_instruction(_text(body).get("verbosity"), "text.verbosity")
        self.chat = open_chat(model, _overflow(body) | body, history.messages, tools.functions(), instruction)
        added = len(self.chat.messages) - len(history.messages)  # for the verbosity
        self.positions = {index + added: position for index, position in history.positions.items()}
        self.skipped = [*_unheeded(body), *tools.skipped, *history.skipped]

    def echo(self) -> Json:
        """The fields that a response repeats."""
        body, metadata = self.body, optional(self.body, "metadata", dict)
        repeated = ("instructions", "max_output_tokens", "temperature", "top_logprobs", "top_p")
        return {name: body.get(name) for name in repeated} | {
            "background": False,
            "metadata": {key: required(metadata, key, str, "metadata") for key in metadata},
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "previous_response_id": body.get("previous_response_id") or None,
            "reasoning": {"effort": self.options.get("reasoning_effort"), "summary": None},
            "store": self.conversation.stores,
            "text": {"format": _format(body), "verbosity": _text(body).get("verbosity") or "medium"},
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": self.tools.served,
            "truncation": body.get("truncation", "disabled"),
        }

    def _options(self) -> Json:
        body = self.body
        renamed = {
            "max_tokens": body.get("max_output_tokens"),
            "tool_choice": self.tools.choose(body.get("tool_choice", "auto")),
        }
        check_count("max_output_tokens", renamed["max_tokens"], 1)
        check_count("top_logprobs", alternatives := body.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
        logprobs = alternatives if alternatives or "message.output_text.logprobs" in self.included else None
        options = answer_options(body | {name: value for name, value in renamed.items() if value is not None})
        return options | {"logprobs": logprobs, "schema": _schema(body)}


def restated(error: RabbetError, body: Json) -> RabbetError:
    """The library and chat completions have other names for some fields."""
    field = getattr(error, "field", None)
    if isinstance(error, SchemaError) and not field:
        shaping = (name for name in ("grammar", "regex", "tools", "json_schema") if body.get(name))
        naming(error, next(shaping, "text.format.schema"))
    if isinstance(error, InvalidRequest) and field in _SPELLINGS and field not in body:
        spelled, message = _SPELLINGS[field], str(error)
        return InvalidRequest(spelled + message.removeprefix(field) if message.startswith(field) else message, spelled)
    return blame(error, body, "input")


@contextmanager
def restating(body: Json) -> Iterator[None]:
    try:
        yield
    except RabbetError as error:
        raise restated(error, body) from None


def _text(body: Json) -> Json:
    text: Json = optional(body, "text", dict)
    refuse_misspellings(text, ("format", "verbosity"), "text")
    if stray := next((key for key in ("type", "schema", "json_schema") if text.get(key)), None):
        raise misplaced(f"text.{stray}", "text.format")
    return text


def _schema(body: Json) -> Schema | None:
    """`json_schema` is also what other servers' fields, such as `guided_json`, have become."""
    formatted = schema_of(_format(body), "text.format.schema")
    if formatted and "json_schema" in body:
        raise InvalidRequest("text.format also shapes the reply: give one of them", "json_schema")
    return formatted or response_schema(body)


def _format(body: Json) -> Json:
    where = "text.format"
    form = optional(_text(body), "format", dict, "text") or {"type": "text"}
    refuse_misspellings(form, _FORMAT_KEYS, where)
    check_choice(f"{where}.type", form.get("type"), ("text", "json_object", "json_schema"))
    if form["type"] != "json_schema":
        return dict(form)
    return {
        "type": "json_schema",
        "name": optional(form, "name", str, where),
        "description": optional(form, "description", str, where) or None,
        "schema": required(form, "schema", dict, where),
        "strict": optional(form, "strict", bool, where),
    }


def _overflow(body: Json) -> Json:
    check_choice("truncation", truncation := body.get("truncation", "disabled"), ("auto", "disabled"))
    return {"overflow": "drop_turns" if truncation == "auto" else "error"}


def _unheeded(body: Json) -> list[str]:
    """Wishes that clients send unasked, so that a refusal would lock them out. The response lists them."""
    reasoning = optional(body, "reasoning", dict)
    wishes = {
        "reasoning.summary": reasoning.get("summary") or reasoning.get("generate_summary"),
        "reasoning.mode": reasoning.get("mode") not in (None, "standard"),
        "reasoning.context": reasoning.get("context") not in (None, "auto"),
    }
    return [name for name, wished in wishes.items() if wished]
