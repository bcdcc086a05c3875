"""The request fields that the generating routes share, as the library's arguments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._core.arguments import SamplingArguments, check_choice, check_count, check_flag
from rabbet._core.errors import BackendError, InvalidOutput, InvalidRequest, RabbetError, SchemaError
from rabbet._core.messages import MAX_CHANNELS, Channel, Message
from rabbet._core.misspellings import misplaced, refuse_misspellings
from rabbet._core.options import RANDOM_SEED
from rabbet._openai.messages import from_openai
from rabbet._schemas.schema import Schema
from rabbet._server.aliases import aliases_in, read_schema
from rabbet._server.body import without_nulls
from rabbet._server.errors import Json, naming
from rabbet._server.limits import MAX_CHOICES, MAX_IMAGES, MAX_MESSAGES, MAX_TOOLS, check_limit

_ANSWER_FIELDS = ("include_schema_in_prompt", "tool_choice", "parallel_tool_calls", "reasoning_effort")
_SEED_STEP = 0xD1B54A32D192ED03  # so that a second choice is not the first one of the next seed
_BANNED = -100
_VERBOSITY = {
    "low": "Keep your answers brief: give what was asked for, with no preamble or elaboration.",
    "medium": "",
    "high": "Give thorough answers, with details and explanations.",
}
_WITH_SCHEMA = '{"type": "json_schema", "json_schema": {"schema": ...}}'
_FORMAT_KEYS = ("type", "json_schema", "schema", "name", "description", "strict")
_SCHEMA_KEYS = ("json_schema", "schema", "value", "properties", "required")


def refuse_unsupported(body: Json, neutral: Mapping[str, Sequence[object]]) -> None:
    """For known fields that nothing here can honour, each with the values that ask for nothing."""
    for name, values in neutral.items():
        if name in body and body[name] not in values:
            raise InvalidRequest(f"{name} is not supported", name)


def flag(body: Json, name: str, default: bool = False) -> bool:
    check_flag(name, value := body.get(name, default))
    return bool(value)


def sampling_options(body: Json) -> Json:
    """All but `logprobs`, which each route spells in its own way."""
    options = {name: body[name] for name in SamplingArguments.__annotations__ if name in body and name != "logprobs"}
    if "max_completion_tokens" in body:
        check_count("max_completion_tokens", body["max_completion_tokens"], 1)
        options["max_tokens"] = body["max_completion_tokens"]
    if "prediction" in options:
        options["prediction"] = _prediction(options["prediction"])
    # The rest is how the clients of llama-server and Ollama ask.
    for name, nothing in (("grammar", ""), ("max_tokens", -1), ("max_tokens", -2), ("seed", RANDOM_SEED)):
        if options.get(name) == nothing:
            del options[name]
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if "logit_bias" in options:
        options["logit_bias"] = _biases(options["logit_bias"])
    return options


def answer_options(body: Json) -> Json:
    if not isinstance(given := body.get("chat_template_kwargs", {}), dict):
        raise InvalidRequest("chat_template_kwargs must be an object", "chat_template_kwargs")
    variables = dict(given)
    switches = {"chat_template_kwargs.enable_thinking": variables.pop("enable_thinking", None)}
    switches["enable_thinking"] = body.get("enable_thinking")
    thinking = _thinking(without_nulls(switches), body.get("reasoning_budget_tokens", -1))
    named = {name: body[name] for name in _ANSWER_FIELDS if name in body}
    return {**sampling_options(body), **named, "thinking": thinking, "template_variables": variables}


def verbosity_instruction(verbosity: object, field: str) -> str:
    """For the system message: open models have no setting for it, but they follow words."""
    check_choice(field, verbosity, (None, *_VERBOSITY))
    return _VERBOSITY.get(str(verbosity), "")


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
    if isinstance(form, dict):
        refuse_misspellings(form := without_nulls(form), _FORMAT_KEYS, field)
        if isinstance(inner := form.get("json_schema"), dict):
            refuse_misspellings(inner, _FORMAT_KEYS, f"{field}.json_schema")
    match form:
        case None | {} if not form:
            return None
        case {"type": "text", **rest}:
            _refuse_schema_in(rest, field, field)
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as source, **rest}, **outer}:
            _refuse_schema_in(rest, f"{field}.json_schema", field)
            _refuse_schema_in({key: value for key, value in outer.items() if value != source}, field, field)
            return _compiled(_described(source, rest.get("description"), field), field)
        case {"type": "json_schema" | "json_object", "schema": dict() | bool() as source, **rest}:
            _refuse_schema_in(rest, field, field)
            return _compiled(_described(source, rest.get("description"), field), field)
        case {"type": "json_object", **rest} if "schema" not in rest:
            _refuse_schema_in(rest, field, field)
            return Schema({"type": "object"})
    raise InvalidRequest(f"{field} must be of the type text or json_object, or {_WITH_SCHEMA}", field)


def response_schema(body: Json) -> Schema | None:
    formatted = schema_of(body.get("response_format"), "response_format")
    if "json_schema" not in body:
        return formatted
    schema = _compiled(read_schema(body["json_schema"], "json_schema"), "json_schema")
    if formatted and formatted.compiled.json not in (schema.compiled.json, {"type": "object"}):
        raise InvalidRequest("response_format has another schema: give one of them", "json_schema")
    return schema


def open_chat(model: Model, body: Json, messages: object, tools: Any, instruction: str = "") -> Chat:
    """`messages` and `tools` are in the shapes of chat completions. An `instruction` joins the system message."""
    if not isinstance(messages, list):
        raise InvalidRequest("messages must be a list", "messages")
    check_limit("messages", len(messages), MAX_MESSAGES, "messages")
    check_limit("messages", sum(map(_count_images, messages)), MAX_IMAGES, "images")
    check_limit("tools", len(tools) if isinstance(tools, list) else 0, MAX_TOOLS, "tools")
    channels = _channels(body.get("channels", []))
    history = _instructed(from_openai(messages), instruction)
    try:
        return model.chat(messages=history, tools=tools, channels=channels, overflow=body.get("overflow", "error"))
    except SchemaError as error:
        raise naming(error, "tools") from None


def blame(error: RabbetError, body: Json, prompt_field: str) -> RabbetError:
    """Names the field of an error that was raised while the prompt and the grammar were made."""
    field = getattr(error, "field", None)
    if not field and isinstance(error, SchemaError):
        shaping = ("grammar", "regex", "tools", "json_schema", "response_format")
        field = next((name for name in shaping if body.get(name)), "response_format")
    if not field:
        return error if isinstance(error, BackendError | InvalidOutput) else naming(error, prompt_field)
    spellings = {"variables": "chat_template_kwargs", "tool_results": prompt_field}
    with suppress(InvalidRequest):  # a route may have a field of its own under an alias's name
        spellings |= {alias.field: alias.path for alias in aliases_in(body)}
    return naming(error, spellings.get(field, field))


@contextmanager
def blaming(body: Json, prompt_field: str) -> Iterator[None]:
    try:
        yield
    except RabbetError as error:
        raise blame(error, body, prompt_field) from None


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
    raise InvalidRequest("prediction must have a content, which is a string or a list of text parts", "prediction")


def _biases(given: object) -> dict[object, object]:
    """llama-server also takes a list of pairs, and false to ban a token."""
    pairs = [[*pair] for pair in without_nulls(given).items()] if isinstance(given, dict) else given
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InvalidRequest("logit_bias must map token ids to numbers, or list such pairs", "logit_bias")
    if not all(str(token).isdecimal() and len(str(token)) < 10 for token, _ in pairs):
        raise InvalidRequest("logit_bias must name each token by its id", "logit_bias")
    return {int(token): _BANNED if bias is False else bias for token, bias in pairs}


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


def _thinking(switches: Json, budget: int) -> bool | int | None:
    """As llama-server has it, a budget of -1 is no limit."""
    for name, switch in switches.items():
        check_flag(name, switch)
    if len({*switches.values()}) > 1:
        raise InvalidRequest("chat_template_kwargs.enable_thinking says the opposite", "enable_thinking")
    enabled = next(iter(switches.values()), None)
    check_count("reasoning_budget_tokens", budget, -1)
    return enabled if enabled is False or budget == -1 else budget


def _count_images(message: object) -> int:
    parts = message.get("content") if isinstance(message, dict) else None
    return sum(isinstance(part, dict) and "image_url" in part for part in parts) if isinstance(parts, list) else 0


def _channels(described: object) -> list[Channel]:
    if not isinstance(described, list) or not all(isinstance(each, dict) for each in described):
        raise InvalidRequest("channels must be a list of objects, each with a name, opener and closer", "channels")
    check_limit("channels", len(described), MAX_CHANNELS, "channels")
    channels: list[Any] = [without_nulls(each) for each in described]
    for each in channels:
        refuse_misspellings(each, ("name", "opener", "closer", "in_prompt"), "channels")
        check_flag("channels.in_prompt", each.get("in_prompt", False))
    return [
        Channel(each.get("name"), each.get("opener"), each.get("closer"), in_prompt=each.get("in_prompt", False))
        for each in channels
    ]
