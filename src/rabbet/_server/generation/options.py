"""Turns the fields that the generating routes share into the library's arguments, which the library then checks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._core.arguments import check_flag
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.messages import MAX_CHANNELS, Channel, Message
from rabbet._core.misspellings import misplaced
from rabbet._core.options import Options
from rabbet._openai.messages import from_openai
from rabbet._openai.values import Json, invalid
from rabbet._schemas.schema import Schema
from rabbet._server.body import check_limit, without_nulls
from rabbet._server.generation import protocol
from rabbet._server.generation.aliases import read_schema
from rabbet._server.generation.fields import validated, with_field
from rabbet._server.generation.protocol import SENTINELS, SHARED_OPTIONS, TURN_OPTIONS
from rabbet._server.settings import MAX_IMAGES, MAX_MESSAGES

_SEED_STEP = 0xD1B54A32D192ED03  # so that a second choice is not the first one of the next seed
_BANNED = -100
_VERBOSITY = {  # for the system message: open models have no setting for it, but they follow words
    "low": "Keep your answers brief: give what was asked for, with no preamble or elaboration.",
    "high": "Give thorough answers, with details and explanations.",
}
_WITH_SCHEMA = '{"type": "json_schema", "json_schema": {"schema": ...}}'
_SCHEMA_KEYS = ("json_schema", "schema", "value", "properties", "required")


def completion_options(body: Json) -> Json:
    """All but `logprobs`."""
    options = {name: body[name] for name in SHARED_OPTIONS if name in body}
    for name, meanings in SENTINELS.items():
        if isinstance(given := options.get(name), int | float | str):
            options[name] = meanings.get(given, given)
    if "max_completion_tokens" in body:
        options["max_tokens"] = body["max_completion_tokens"]
    if "prediction" in options:
        options["prediction"] = _prediction(options["prediction"])
    if "logit_bias" in options:
        options["logit_bias"] = _biases(options["logit_bias"])
    return options


def turn_options(body: Json) -> Json:
    variables, budget = dict(body.get("chat_template_kwargs", {})), body.get("reasoning_budget_tokens", -1)
    if (in_template := variables.pop("enable_thinking", None)) is not None:
        check_flag("chat_template_kwargs.enable_thinking", in_template)
    enabled = body.get("enable_thinking", in_template)
    if in_template not in (None, enabled):
        raise InvalidRequest("chat_template_kwargs.enable_thinking says the opposite", "enable_thinking")
    thinking = enabled if enabled is False or budget == -1 else budget
    named = {name: body[name] for name in TURN_OPTIONS if name in body}
    return {**completion_options(body), **named, "thinking": thinking, "template_variables": variables}


def choice_options(body: Json, options: Json) -> list[Json]:
    """The options of each of `n` choices. Only the first may be greedy by default, or all would be the same."""
    choices = [options, *[{"greedy_answer": False} | options] * (body.get("n", 1) - 1)]
    if (seed := Options.of({"seed": options.get("seed")}).seed) is None:
        return choices
    return [{**choice, "seed": (seed + index * _SEED_STEP) % (1 << 64)} for index, choice in enumerate(choices)]


def schema_of(form: Json, field: str) -> Schema | None:
    """Reads `response_format`, or the Responses API's flat form of it. No string reaches the library as a file name."""
    match form:
        case _ if not form or form.get("type") == "text":
            _refuse_schema_in(form, field, field)
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as source, **rest}, **outer}:
            _refuse_schema_in(rest, f"{field}.json_schema", field)
            _refuse_schema_in({key: value for key, value in outer.items() if value != source}, field, field)
            return _compiled(source, field, rest)
        case {"type": "json_schema" | "json_object", "schema": dict() | bool() as source, **rest}:
            _refuse_schema_in(rest, field, field)
            return _compiled(source, field, rest)
        case {"type": "json_object", **rest} if "schema" not in rest:
            _refuse_schema_in(rest, field, field)
            return Schema({"type": "object"})
    raise invalid(field, f"must be of the type text or json_object, or {_WITH_SCHEMA}")


def response_schema(body: Json) -> Schema | None:
    formatted = schema_of(body.get("response_format", {}), "response_format")
    if "json_schema" not in body:
        return formatted
    schema = _compiled(read_schema(body["json_schema"], "json_schema"), "json_schema", {})
    if formatted and formatted.compiled.json not in (schema.compiled.json, {"type": "object"}):
        raise InvalidRequest("response_format has another schema: give one of them", "json_schema")
    return schema


def open_chat(model: Model, body: Json, messages: list[Any], tools: Any, verbosity: str) -> Chat:
    """`messages` and `tools` are in the shapes of chat completions."""
    check_limit("messages", len(messages), MAX_MESSAGES, "messages")
    check_limit("messages", sum(map(_count_images, messages)), MAX_IMAGES, "images")
    check_limit("channels", len(body.get("channels", ())), MAX_CHANNELS, "channels")
    channels = [_channel(validated(each, protocol.Channel, "channels")) for each in body.get("channels", ())]
    history = _instructed(from_openai(messages), _VERBOSITY.get(verbosity, ""))
    try:
        return model.chat(messages=history, tools=tools, channels=channels, overflow=body.get("overflow", "error"))
    except SchemaError as error:
        raise with_field(error, "tools") from None


def _instructed(messages: list[Message], instruction: str) -> list[Message]:
    if not (instruction and messages):
        return messages
    if (first := messages[0]).role in ("system", "developer") and not first.images:
        return [replace(first, content=f"{first.text}\n\n{instruction}"), *messages[1:]]
    return [Message("system", instruction), *messages]


def _refuse_schema_in(keys: Mapping[Any, object], where: str, field: str) -> None:
    """A schema, or a part of one, in a place where it would have no effect."""
    if stray := next((key for key in _SCHEMA_KEYS if keys.get(key)), None):
        raise misplaced(f"{where}.{stray}", f"{field} = {_WITH_SCHEMA}")


def _prediction(given: object) -> str:
    match given:
        case str(text) | {"content": str(text)} | {"type": "text", "text": str(text)}:
            return text
        case list(parts) | {"content": list(parts)}:
            return "".join(map(_prediction, parts))
    raise invalid("prediction", "must have a content, which is a string or a list of text parts")


def _biases(given: object) -> dict[object, object]:
    """llama-server also takes a list of pairs, and false to ban a token."""
    pairs = [[*pair] for pair in without_nulls(given).items()] if isinstance(given, dict) else given
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise invalid("logit_bias", "must map token ids to numbers, or list such pairs")
    if not all(str(token).isdecimal() and len(str(token)) < 10 for token, _ in pairs):
        raise invalid("logit_bias", "must name each token by its id")
    return {int(token): _BANNED if bias is False else bias for token, bias in pairs}


def _compiled(source: object, field: str, form: Mapping[Any, object]) -> Schema:
    """A format's description is meant for the model, which is shown the schema."""
    if not isinstance(description := form.get("description"), str | None):
        raise InvalidRequest(f"the description in {field} must be a string", field)
    try:
        return Schema({"description": description} | source if description and isinstance(source, dict) else source)
    except SchemaError as error:
        raise with_field(error, field) from None


def _count_images(message: object) -> int:
    parts = message.get("content") if isinstance(message, dict) else None
    return sum(isinstance(part, dict) and "image_url" in part for part in parts) if isinstance(parts, list) else 0


def _channel(fields: Json) -> Channel:
    return Channel(fields["name"], fields["opener"], fields["closer"], in_prompt=fields.get("in_prompt", False))
