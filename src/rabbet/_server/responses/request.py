"""A request's fields, as a chat and the options of its reply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rabbet._chat.model import Model
from rabbet._errors import InvalidRequest, RabbetError, SchemaError
from rabbet._options import MAX_TOP_LOGPROBS, check_choice, check_count
from rabbet._server.errors import Json, naming
from rabbet._server.fields import answer_options, blame, flag, open_chat, refuse_unsupported, schema_of
from rabbet._server.limits import MAX_IMAGES
from rabbet._server.responses.inputs import History, declarations, items_of
from rabbet._server.responses.tools import Tools
from rabbet._server.responses.values import optional, refusal, required

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_UNSUPPORTED: dict[str, Sequence[object]] = {
    "background": (False,),
    "context_management": ([],),
    "moderation": (),
    # Those of chat completions that would change the reply, sent here by mistake.
    "json_schema": (),
    "n": (1,),
    "response_format": (),
}
_SPELLINGS = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}


class Request:
    def __init__(self, model: Model, body: Json) -> None:
        if stateful := next((name for name in _STATEFUL if body.get(name)), None):
            raise refusal(stateful, "is not supported, since nothing is stored: send the whole conversation as input")
        refuse_unsupported(body, _UNSUPPORTED)
        self.body = body
        self.included: list[object] = optional(body, "include", list)
        items = items_of(body)
        self.tools = tools = Tools(declarations(body, items))
        max_images = MAX_IMAGES if model._backend.capabilities.images else 0
        history = History(optional(body, "instructions", str), items, tools, max_images=max_images)
        self.positions = history.positions
        self.options = self._options()
        self.chat = open_chat(model, _overflow(body) | body, history.messages, tools.functions())
        self.skipped = [*_unheeded(body), *tools.skipped, *history.skipped]

    def echo(self) -> Json:
        """The fields that a response repeats."""
        body, metadata = self.body, optional(self.body, "metadata", dict)
        repeated = ("instructions", "max_output_tokens", "temperature", "top_logprobs", "top_p")
        return {name: body.get(name) for name in repeated} | {
            "background": False,
            "metadata": {key: required(metadata, key, str, "metadata") for key in metadata},
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "previous_response_id": None,
            "reasoning": {"effort": self.options.get("reasoning_effort"), "summary": None},
            "store": False,
            "text": {"format": _format(body)},
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": self.tools.served,
            "truncation": body.get("truncation", "disabled"),
        }

    def _options(self) -> Json:
        body = self.body
        renamed = {
            "max_tokens": body.get("max_output_tokens"),
            "reasoning_effort": optional(body, "reasoning", dict).get("effort"),
            "tool_choice": self.tools.choose(body.get("tool_choice", "auto")),
        }
        check_count("max_output_tokens", renamed["max_tokens"], 1)
        check_count("top_logprobs", alternatives := body.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
        logprobs = alternatives if alternatives or "message.output_text.logprobs" in self.included else None
        options = answer_options(body | {name: value for name, value in renamed.items() if value is not None})
        return options | {"logprobs": logprobs, "schema": schema_of(_format(body), "text.format.schema")}


def restated(error: RabbetError, body: Json) -> RabbetError:
    """The library and chat completions have other names for some fields."""
    field = getattr(error, "field", None)
    if isinstance(error, SchemaError) and not field:
        shaping = (name for name in ("grammar", "regex", "tools") if body.get(name))
        return naming(error, next(shaping, "text.format.schema"))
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


def _format(body: Json) -> Json:
    where = "text.format"
    form = optional(optional(body, "text", dict), "format", dict, "text") or {"type": "text"}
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
        "store": flag(body, "store"),
        "reasoning.summary": reasoning.get("summary") or reasoning.get("generate_summary"),
        "reasoning.mode": reasoning.get("mode") not in (None, "standard"),
        "reasoning.context": reasoning.get("context") not in (None, "auto"),
        "text.verbosity": optional(body, "text", dict).get("verbosity") not in (None, "medium"),
    }
    return [name for name, wished in wishes.items() if wished]
