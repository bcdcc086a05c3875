"""The options of a model and of a turn. The library, the flags and the routes are all checked by these models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from rabbet._core.arguments import CacheType, Effort, Fallback
from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import NamedTool, ToolChoice
from rabbet._core.salt import MAX_SALT_LENGTH

MAX_TOP_LOGPROBS = 20
MAX_ARGUMENT_DEPTH = 256  # of a call's: templates recurse through them
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
MAX_ADAPTER_NAME = 200
RANDOM_SEED = -1  # as in llama-server


def _builtin_number(value: object) -> object:
    """NumPy's numbers count as numbers, and `True` does not."""
    if isinstance(value, bool | int | float) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


_NUMBER = BeforeValidator(_builtin_number)
_Count = Annotated[int, Field(ge=0)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[tuple[_Stop, ...], Field(max_length=MAX_STOPS)]


def _option(description: str, default: object = None, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class _Options(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """`None` stands for an option's default. Raises `InvalidRequest` with what the option takes."""
        refuse_unknown(arguments, cls)
        try:
            return cls(**{name: _builtin_number(value) for name, value in arguments.items() if value is not None})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            form = _json_schemas(cls)[name]
            given = "" if "minLength" in str(form) else f", not {arguments[name]!r:.40}"  # a salt may be a secret
            raise InvalidRequest(f"{name} must be {_describe(form)}{given}", name) from None

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class LoadOptions(_Options):
    """`None` leaves the choice to rabbet."""

    context: int | None = _option("The most tokens that a prompt and its reply can have together.", ge=2, le=1 << 24)
    threads: int | None = _option("CPU threads for the model.", ge=1, le=512)
    gpu_layers: int | None = _option("Layers to put on the GPU; -1 for all.", ge=-1, le=1 << 16)
    cache_type: CacheType | None = _option("The number format of the KV cache.")
    cache_memory: int | None = _option("Bytes for the KV cache, idle chats included.", ge=1)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Like `of`, where the arguments hold others too."""
        return cls.of({name: arguments.get(name) for name in cls.model_fields})


class CompletionOptions(_Options):
    """The options of everything that generates. A sampling option that is `None` is left to the model."""

    max_tokens: int | None = _option("The most tokens that the reply can have.", ge=1)
    temperature: float | None = _option("0 always takes the likeliest token.", ge=0, le=100)
    top_k: _Count | None = _option("Keep this many tokens; 0 for all.")
    top_p: float | None = _option("Keep the likeliest tokens that make up this share.", ge=0, le=1)
    min_p: float | None = _option("Drop tokens below this share of the likeliest one's probability.", ge=0, le=1)
    greedy_answer: bool | None = _option("Whether all but the reasoning takes the likeliest token.")
    repetition_penalty: float | None = _option("Divides the logits of the last 64 tokens.", ge=0.01, le=100)
    presence_penalty: _Bias | None = _option("Subtracted once for each token of this reply.")
    frequency_penalty: _Bias | None = _option("Subtracted for each time that a token was written.")
    logit_bias: Mapping[Annotated[_Count, _NUMBER], Annotated[_Bias, _NUMBER]] | None = _option(
        "Added to the logits of these token ids."
    )
    seed: int | None = _option("Makes sampling repeatable; -1 for a random one.", ge=-(1 << 63), le=(1 << 64) - 1)
    logprobs: _Alternatives | None = _option("Report log probabilities, with this many alternatives.")
    stop: _Stops = _option("Strings that end the text.", default=())
    grammar: str | None = _option("A GBNF grammar that the answer must match.")
    regex: str | None = _option("A regular expression that the answer must match.")
    use_grammar: bool = _option("False only asks for the schema, and checks the reply afterwards.", default=True)
    close_on_length: bool = _option("Complete the value so that it is valid within max_tokens.", default=False)
    max_retries: int = _option("Further attempts after an invalid answer.", default=3, ge=0, le=100)
    fallback: Fallback = _option("What follows an invalid answer.", default="retry")
    cache_prompt: bool = _option("Whether state from earlier requests may be reused.", default=True)
    cache_salt: str | None = _option(
        "Only requests with the same salt share anything that is cached.", min_length=1, max_length=MAX_SALT_LENGTH
    )
    prediction: str | None = _option("Text that much of the reply is expected to repeat.")
    validation_context: Any = _option("What Pydantic's validators get as `info.context`.")
    adapter: str | None = _option("The name of a loaded LoRA adapter.", min_length=1, max_length=MAX_ADAPTER_NAME)

    @field_validator("seed")
    @classmethod
    def _unless_random(cls, seed: int | None) -> int | None:
        return None if seed == RANDOM_SEED else seed

    @field_validator("logprobs", mode="before", json_schema_input_type=bool | _Alternatives | None)
    @classmethod
    def _alternatives(cls, logprobs: object) -> object:
        return 0 if logprobs is True else None if logprobs is False else logprobs

    @field_validator("stop", mode="before", json_schema_input_type=_Stop | _Stops)
    @classmethod
    def _stop_strings(cls, stop: object) -> object:
        if not isinstance(stop, Sequence):
            raise ValueError
        return tuple(text for text in ([stop] if isinstance(stop, str) else stop) if text != "")

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that the caller has set."""
        return {each.name: value for each in fields(Sampling) if (value := getattr(self, each.name)) is not None}

    def check_constraint(self, *, has_schema: bool) -> None:
        given = {"schema": has_schema, "grammar": self.grammar is not None, "regex": self.regex is not None}
        kinds = [kind for kind in given if given[kind]]
        if len(kinds) > 1:
            raise InvalidRequest(f"{kinds[0]} and {kinds[1]} cannot both shape a reply: give one of them", kinds[1])
        if not self.use_grammar and kinds and not has_schema:
            raise InvalidRequest(f"with use_grammar false, nothing would enforce the {kinds[0]}", "use_grammar")
        if self.close_on_length and not (has_schema and self.use_grammar):
            raise InvalidRequest("close_on_length needs a schema, and use_grammar to be true", "close_on_length")


class Options(CompletionOptions):
    """The options of a chat's turn."""

    include_schema_in_prompt: bool = _option("Whether the model is shown the schema.", default=True)
    thinking: bool | _Count | None = _option("Reasoning on or off, or its budget of tokens.")
    reasoning_effort: Effort | None = _option("How much the model reasons.")
    tool_choice: ToolChoice = _option("auto, none, required, or the tool to call.", default="auto")
    parallel_tool_calls: bool = _option("Whether a reply can hold several calls.", default=True)
    max_tool_rounds: _Count = _option("How often functions are run before calls are handed back.", default=8)
    template_variables: Mapping[str, Any] = _option("Further variables for a Jinja template.", default={})
    keep_partial: bool = _option("Keep a cancelled or failed reply in the history.", default=False)

    @field_validator("tool_choice", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _tool_name(cls, choice: object) -> object:
        match choice:
            case "auto" | "none" | "required":
                return choice
            case str(name) | {"type": "function", "function": {"name": str(name)}}:
                return NamedTool(name)
        raise InvalidRequest("tool_choice must be auto, none, required, or name a function", "tool_choice")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What the sampler is given. The defaults hold where neither the caller nor the model has a setting."""

    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.05
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


def refuse_unknown(arguments: Mapping[str, Any], known: type[BaseModel]) -> None:
    if unknown := arguments.keys() - known.model_fields.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


@cache
def _json_schemas(options: type[BaseModel]) -> dict[str, Any]:
    return dict(options.model_json_schema()["properties"])


def _describe(form: Mapping[str, Any]) -> str:
    """The values that an option's JSON Schema allows, in words."""
    match form:
        case {"anyOf": forms}:
            return ", or ".join(_describe(each) for each in forms if each["type"] != "null")
        case {"enum": choices}:
            return f"one of {', '.join(choices)}"
        case {"type": "integer" | "number" as kind, "minimum": low}:
            bounds = f"from {low} to {form['maximum']}" if "maximum" in form else f"at least {low}"
            return f"a {'whole ' * (kind == 'integer')}number {bounds}"
        case {"type": "string", "maxLength": high}:
            return f"a string of {form.get('minLength', 'up')} to {high} characters"
        case {"type": "array", "maxItems": high}:
            return f"a list of up to {high} of them"
        case {"type": "object", "additionalProperties": {"type": _} as value}:
            return f"a map from token ids to {_describe(value)}"
    return {"boolean": "true or false", "string": "a string", "object": "a map from names to values"}[form["type"]]
