"""The parts that every API's shapes are built from. `/openapi.json` is made from those shapes.

A request's shape also lists the fields that its route takes, and checks those that are the server's own. The library
checks its options, and their schemas here are taken from it. What is `Nested` is checked by the code that reads it.
"""

from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import ConfigDict, Field, WrapValidator, with_config
from typing_extensions import TypedDict  # Pydantic needs this one on Python 3.11

from rabbet._core.arguments import Overflow
from rabbet._core.options import MAX_TOP_LOGPROBS, CompletionOptions, Options
from rabbet._openai.values import Json

T = TypeVar("T")
Nested = Annotated[T, WrapValidator(lambda value, _: value)]  # SkipValidation would cost a shape its name
Option = Any  # the library's option of the same name

# Each route has logprobs in its own form, and none has validators.
SHARED_OPTIONS = frozenset(CompletionOptions.model_fields) - {"logprobs", "validation_context"}
# How the clients of llama-server and Ollama ask for an option's default, and what that stands for.
SENTINELS: dict[str, dict[object, object]] = {
    "max_tokens": {-1: None, -2: None},
    "top_k": {-1: 0},
    "grammar": {"": None},
    "adapter": {"": None},  # rabbet's own, for where one would be inherited
}


def _allow_nulls(schema: Json) -> None:
    """A null is as good as no field."""
    for name in schema["properties"].keys() - schema.get("required", ()):
        schema["properties"][name] = {"anyOf": [schema["properties"][name], {"type": "null"}]}


def _add_options(schema: Json) -> None:
    fields = schema["properties"]
    for name, option in Options.model_json_schema()["properties"].items():
        if (name in SHARED_OPTIONS or name in fields) and fields.get(name, {}).keys() <= {"title"}:
            fields[name] = {"anyOf": [option, {"enum": [*SENTINELS[name]]}]} if name in SENTINELS else option
    fields["model"] = {"type": "string", "description": "One that /v1/models lists. With only one, any name will do."}
    schema["description"] = "Other servers' names for these fields, such as `guided_json`, are taken too."
    _allow_nulls(schema)


@with_config(ConfigDict(json_schema_extra=_allow_nulls))
class Input(TypedDict):
    pass


class Channel(Input):
    name: str
    opener: str
    closer: str
    in_prompt: NotRequired[bool]


@with_config(ConfigDict(json_schema_extra=_add_options))
class Generation(TypedDict, total=False):
    stream: bool
    json_schema: Nested[Json | bool | str]
    logit_bias: Nested[dict[str, float | Literal[False] | None] | list[tuple[int | str, float | Literal[False]]]]
    prediction: Nested[str | Json | list[str | Json]]


class Turn(Generation, total=False):
    include_schema_in_prompt: Option
    parallel_tool_calls: Option
    reasoning_effort: Option
    tool_choice: Option
    channels: list[Nested[Channel]]
    chat_template_kwargs: Json
    enable_thinking: bool
    overflow: Nested[Overflow]
    reasoning_budget_tokens: Annotated[int, Field(ge=-1, description="-1 for no limit.")]
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


TURN_OPTIONS = [name for name, shape in Turn.__annotations__.items() if shape is Option]


class Source(TypedDict):
    message: int
    start: int
    end: int


class CallExtras(TypedDict, total=False):
    overruled: list[str]
    sources: dict[str, Source]


class Extras(CallExtras, total=False):
    valid: Literal[False]
    problem: str
    closed: list[str]
    relaxed: list[str]
    confidence: dict[str, float]
    dropped: dict[Literal["messages", "tokens"], int]
