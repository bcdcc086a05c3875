"""Checks a request's fields, so that none which asks for something is accepted and ignored, and names them in errors.

The tables follow the requests of OpenAI, llama-server, vLLM, SGLang and Ollama.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from pydantic import TypeAdapter, ValidationError
from typing_extensions import is_typeddict

from rabbet._core.errors import BackendError, InvalidOutput, InvalidRequest, RabbetError, SchemaError
from rabbet._core.misspellings import closest, misplaced, refuse_misspellings
from rabbet._openai.values import Json, invalid
from rabbet._server.api import Context, Deferred, Encoder, Route
from rabbet._server.body import check_limit, without_nulls
from rabbet._server.generation import aliases, protocol
from rabbet._server.generation.aliases import each

_adapter = cache(TypeAdapter[Any])
MAX_FIELDS = 512
_TYPES = {  # by Pydantic's error, in JSON's words
    "bool_type": "true or false", "int_type": "a whole number", "string_type": "a string", "list_type": "a list",
    "dict_type": "an object", "int_parsing": "a whole number",
}  # fmt: skip
_OFF_IF_EMPTY = """
    channels chat_template_kwargs enable_thinking include_schema_in_prompt tools
    messages prompt input instructions system images text schema template_variables
    response_format json_schema max_completion_tokens logprobs top_logprobs echo suffix parse_special
    previous_response_id conversation background context_management max_tool_calls
    functions chat_template template raw documents input_ids prompt_embeds lora lora_path
    continue_final_message truncate truncate_prompt_tokens mm_processor_kwargs media_io_kwargs
    mirostat mirostat_mode dynatemp_range dry_multiplier xtc_probability top_a samplers
    use_beam_search bad_words banned_strings allowed_token_ids no_repeat_ngram_size
    logits_processors custom_logit_processor custom_params vllm_xargs watermark watermarking
    ignore_eos min_tokens stop_token_ids stop_regex repetition_detection n_indent
    include_stop_str_in_output no_stop_trim reasoning_budget_message
    structural_tag guided_whitespace_pattern grammar_lazy grammar_triggers
    n_probs post_sampling_probs logprob_token_ids return_tokens return_token_ids
    return_tokens_as_token_ids return_hidden_states return_prompt_text response_fields
"""
# Refused where they are not the route's own, but for the values that ask for nothing.
_NEUTRAL: dict[str, Sequence[object]] = {
    **each(_OFF_IF_EMPTY, (0, "", [], {})),  # 0 is false too
    **each("audio moderation web_search_options add_special_tokens prompt_logprobs", ()),
    **each("top_n_sigma adaptive_target t_max_predict_ms", (0, -1)),
    **each("n best_of typical_p typ_p tfs tfs_z", (1,)),
    **each("add_generation_prompt skip_special_tokens include_reasoning separate_reasoning", (True,)),
    **each("function_call tool_choice", ("auto", "none")),
    "modalities": ([], ["text"]),
    "overflow": ("error",),
    "parallel_tool_calls": (True, False),
    "reasoning_budget_tokens": (-1,),
    "reasoning_effort": ("none",),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (64,),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}
# The first of these that the route has is what was meant.
_INSTEAD: dict[str, Sequence[str]] = {
    **each("schema json_schema response_format text", ("response_format", "text.format", "output_config.format")),
    **each("messages prompt input instructions system images", ("messages", "input", "prompt")),
    "function_call": ("tool_choice",),
    "functions": ("tools",),
    "max_completion_tokens": ("max_output_tokens", "max_tokens"),
    **each("enable_thinking reasoning_budget_tokens", ("thinking",)),
    "reasoning_effort": ("output_config.effort",),
    "n_probs": ("top_logprobs", "logprobs"),
    "template_variables": ("chat_template_kwargs",),
    "truncation": ("overflow",),
    "verbosity": ("text.verbosity",),
}
# Objects in which SDKs, and other APIs, keep what goes at the top of the body here.
_WRAPPERS = ("extra_body", "options", "parameters", "sampling_params", "generation_config", "model_kwargs", "nvext")
_HARMLESS = ("model", "models", "speed", "prompt_id", "return_token_offsets")  # others' fields that ask for nothing


def with_checks(route: Route, prompt_field: str, schema_field: str) -> Route:
    """It gets a body that fits its shape, and its errors name the request's own fields."""
    shape = route.request
    assert shape
    taken = protocol.SHARED_OPTIONS.union(shape.__annotations__)

    def handle(context: Context, body: Json) -> Json | Encoder | Deferred:
        body, paths = _resolve_aliases(body, taken)
        name_field = partial(_name_field, body, paths, prompt_field, schema_field)
        try:
            result = route.handle(context, validated(body, shape))
        except RabbetError as error:
            raise name_field(error) from None
        if isinstance(result, Encoder):
            result.name_field = name_field
        return result

    return replace(route, handle=handle)


def validated(value: object, shape: type, where: str = "", *, strict: bool = True) -> Any:
    try:
        return _adapter(shape).validate_python(_tidied(value, shape, where), strict=strict, extra="allow")
    except ValidationError as error:
        first = error.errors()[0]
        expected = _TYPES.get(first["type"]) or first["msg"].removeprefix("Input should be ")
        path = ".".join(map(str, (where, *first["loc"]))).lstrip(".")
        if first["type"] == "missing":
            raise InvalidRequest(f"{path} is required", where or path) from None
        raise invalid(path, f"must be {expected}, not {first['input']!r:.40}") from None


def with_field(error: RabbetError, field: str) -> RabbetError:
    """Any kind of error can name a field here, which the client gets as `param`."""
    vars(error)["field"] = field
    return error


def _name_field(
    body: Json, paths: dict[str, str], prompt_field: str, schema_field: str, error: RabbetError
) -> RabbetError:
    """The library has other names for some fields, and knows none for an error in a prompt or a grammar."""
    field = getattr(error, "field", None)
    if not field and isinstance(error, SchemaError):
        field = next((name for name in ("grammar", "regex", "tools", "json_schema") if body.get(name)), schema_field)
    if not field:
        return error if isinstance(error, BackendError | InvalidOutput) else with_field(error, prompt_field)
    names = {
        "template_variables": "chat_template_kwargs",
        "tool_results": prompt_field,
        "messages": prompt_field,
        **paths,
    }
    if limit := next((name for name in ("max_completion_tokens", "max_output_tokens") if name in body), None):
        names["max_tokens"] = limit
    if field in names and type(error) is InvalidRequest and str(error).startswith(f"{field} "):
        return invalid(names[field], str(error).removeprefix(f"{field} "))
    return with_field(error, names.get(field, field))


def _tidied(value: object, shape: Any, where: str) -> object:
    """Drops the nulls of the objects that a shape checks, and refuses their misspelt keys."""
    if not (is_typeddict(shape) and isinstance(value, dict)):
        return value
    shapes = shape.__annotations__
    if where:  # the body's own keys have been checked against other servers' too
        refuse_misspellings(value, shapes, where)
    members = without_nulls(value).items()
    return {name: _tidied(member, shapes.get(name), f"{where}.{name}".lstrip(".")) for name, member in members}


def _resolve_aliases(body: Json, taken: frozenset[str]) -> tuple[Json, dict[str, str]]:
    """The body with rabbet's field beside each alias, and the aliases' paths. `taken` is what the route reads."""
    check_limit("the body", len(body), MAX_FIELDS, "fields")
    for name in body:
        if name not in taken and name not in aliases.NAMES and not _repeats(body, name, taken):
            _check(name, name, body[name], taken)
    read, paths = dict(body), dict[str, str]()
    for path, field, value in aliases.aliases_in(body, taken):
        if field not in taken:
            _check(path, field, value, taken)
        elif read.setdefault(field, value) != value:
            raise InvalidRequest(f"{path} and {paths.get(field, field)} ask for different things: give one", path)
        paths[field] = path
    return read, paths


def _repeats(body: Json, name: str, taken: frozenset[str]) -> bool:
    """Clients that pass their own settings on send `maxTokens` beside `max_tokens`."""
    return name not in _NEUTRAL and (meant := _meant(name, taken)) in taken and body.get(str(meant)) == body[name]


def _check(path: str, name: str, value: object, taken: frozenset[str]) -> None:
    if name in _NEUTRAL:
        if value not in _NEUTRAL[name]:
            instead = next((other for other in _INSTEAD.get(name, ()) if other.split(".")[0] in taken), None)
            raise InvalidRequest(f"{path} is not supported here" + (f": use {instead}" if instead else ""), path)
    elif isinstance(value, dict) and closest(name, _WRAPPERS):
        check_limit(path[:200], len(value), MAX_FIELDS, "fields")
        for key, member in value.items():
            if member is not None and (meant := _meant(key, taken)) and member not in _NEUTRAL.get(meant, ()):
                raise misplaced(f"{path}.{key}", f"{meant}, at the top of the body")
    elif (meant := _meant(name, taken)) and value not in _NEUTRAL.get(meant, ("", [], {})):
        raise misplaced(path, meant)


def _meant(name: str, taken: frozenset[str]) -> str | None:
    return None if name in _HARMLESS else closest(name, [*sorted(taken), *sorted(aliases.NAMES), *_NEUTRAL])
