"""The request fields that the generating routes share, as the library's arguments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._chat.setup import MAX_CHANNELS
from rabbet._errors import BackendError, InvalidOutput, InvalidRequest, RabbetError, SchemaError
from rabbet._messages import Channel
from rabbet._options import SamplingArguments, check_count, check_flag
from rabbet._schemas.schema import Schema
from rabbet._server.errors import Json, naming
from rabbet._server.limits import MAX_CHOICES, MAX_IMAGES, MAX_MESSAGES, MAX_TOOLS, check_limit

_ANSWER_FIELDS = ("include_schema_in_prompt", "tool_choice", "parallel_tool_calls", "reasoning_effort")
_SEED_STEP = 0xD1B54A32D192ED03  # so that a second choice is not the first one of the next seed


def refuse_unsupported(body: Json, neutral: Mapping[str, Sequence[object]]) -> None:
    """For known fields that nothing here can honour, each with the values that ask for nothing."""
    for name, values in {"chat_template": (), **neutral}.items():
        if name in body and body[name] not in values:
            raise InvalidRequest(f"{name} is not supported", name)


def flag(body: Json, name: str, default: bool = False) -> bool:
    check_flag(name, value := body.get(name, default))
    return bool(value)


def sampling_options(body: Json) -> Json:
    """All but `logprobs`, which each route spells in its own way."""
    options = {name: body[name] for name in SamplingArguments.__annotations__ if name in body and name != "logprobs"}
    # The rest is how llama-server's clients ask.
    if "repeat_penalty" in body:
        options.setdefault("repetition_penalty", body["repeat_penalty"])
    for name, nothing in (("grammar", ""), ("max_tokens", -1)):
        if options.get(name) == nothing:
            del options[name]
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if isinstance(bias := options.get("logit_bias"), dict):
        options["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 10 else key: bias[key] for key in bias}
    return options


def answer_options(body: Json) -> Json:
    if not isinstance(given := body.get("chat_template_kwargs", {}), dict):
        raise InvalidRequest("chat_template_kwargs must be an object", "chat_template_kwargs")
    variables = dict(given)
    thinking = _thinking(variables.pop("enable_thinking", None), body.get("reasoning_budget_tokens", -1))
    named = {name: body[name] for name in _ANSWER_FIELDS if name in body}
    return {**sampling_options(body), **named, "thinking": thinking, "template_variables": variables}


def choices_of(body: Json, options: Json) -> list[Json]:
    """The options of each of `n` choices. Only the first may be greedy by default, or all would be the same."""
    check_count("n", count := body.get("n", 1), 1, MAX_CHOICES)
    choices = [options, *[{"greedy_answer": False} | options] * (count - 1)]
    if (seed := options.get("seed")) is None:
        return choices
    check_count("seed", seed, -(1 << 63), (1 << 64) - 1)
    return [{**choice, "seed": (seed + index * _SEED_STEP) % (1 << 64)} for index, choice in enumerate(choices)]


def schema_of(form: object, field: str) -> Schema | None:
    """Only ever data: the library would take a string for a file's name. The Responses API's flat form does too."""
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as source, **rest}}:
            return _compiled(_described(source, rest.get("description"), field), field)
        case {"type": "json_schema" | "json_object", "schema": dict() | bool() as source, **rest}:
            return _compiled(_described(source, rest.get("description"), field), field)
        case {"type": "json_object", **rest} if rest.get("schema") is None:
            return Schema({"type": "object"})
    raise InvalidRequest(f"{field} must be text, json_object, or json_schema with a schema", field)


def response_schema(body: Json) -> Schema | None:
    if "json_schema" not in body:
        return schema_of(body.get("response_format"), "response_format")
    if "response_format" in body or not isinstance(body["json_schema"], dict | bool):
        raise InvalidRequest("json_schema must be a schema, in place of response_format", "json_schema")
    return _compiled(body["json_schema"], "json_schema")


def open_chat(model: Model, body: Json, messages: object, tools: Any) -> Chat:
    """`messages` and `tools` are in the shapes of chat completions."""
    if not isinstance(messages, list):
        raise InvalidRequest("messages must be a list", "messages")
    check_limit("messages", len(messages), MAX_MESSAGES, "messages")
    check_limit("messages", sum(map(_count_images, messages)), MAX_IMAGES, "images")
    check_limit("tools", len(tools) if isinstance(tools, list) else 0, MAX_TOOLS, "tools")
    channels = _channels(body.get("channels", []))
    try:
        return model.chat(messages=messages, tools=tools, channels=channels, overflow=body.get("overflow", "error"))
    except SchemaError as error:
        raise naming(error, "tools") from None


def blame(error: RabbetError, body: Json, prompt_field: str) -> RabbetError:
    """Names the field of an error that was raised while the prompt and the grammar were made."""
    if field := getattr(error, "field", None):
        return naming(error, {"variables": "chat_template_kwargs", "tool_results": prompt_field}.get(field, field))
    if isinstance(error, SchemaError):
        shaping = ("grammar", "regex", "tools", "json_schema", "response_format")
        return naming(error, next((name for name in shaping if body.get(name)), "response_format"))
    return error if isinstance(error, BackendError | InvalidOutput) else naming(error, prompt_field)


@contextmanager
def blaming(body: Json, prompt_field: str) -> Iterator[None]:
    try:
        yield
    except RabbetError as error:
        raise blame(error, body, prompt_field) from None


def _described(source: Json | bool, description: object, field: str) -> Json | bool:
    """A format's description is meant for the model, which is shown the schema."""
    if not isinstance(description, str | None):
        raise InvalidRequest(f"the description in {field} must be a string", field)
    return {"description": description} | source if description and isinstance(source, dict) else source


def _compiled(source: object, field: str) -> Schema:
    try:
        return Schema(source)
    except SchemaError as error:
        raise naming(error, field) from None


def _thinking(enabled: bool | None, budget: int) -> bool | int | None:
    """As llama-server has it, a budget of -1 is no limit."""
    if enabled is not None:
        check_flag("chat_template_kwargs.enable_thinking", enabled)
    check_count("reasoning_budget_tokens", budget, -1)
    return enabled if enabled is False or budget == -1 else budget


def _count_images(message: object) -> int:
    parts = message.get("content") if isinstance(message, dict) else None
    return sum(isinstance(part, dict) and "image_url" in part for part in parts) if isinstance(parts, list) else 0


def _channels(described: object) -> list[Channel]:
    if not isinstance(described, list) or not all(isinstance(each, dict) for each in described):
        raise InvalidRequest("channels must be a list of objects, each with a name, opener and closer", "channels")
    check_limit("channels", len(described), MAX_CHANNELS, "channels")
    for each in described:
        check_flag("channels.in_prompt", each.get("in_prompt", False))
    return [
        Channel(each.get("name"), each.get("opener"), each.get("closer"), in_prompt=each.get("in_prompt", False))
        for each in described
    ]
