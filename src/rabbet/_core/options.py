"""The options of a model and of a turn, checked once, where they come in."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, get_args

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Image
from rabbet._core.salt import check_salt

CacheType = Literal["f32", "f16", "q8_0", "q4_0"]
Overflow = Literal["error", "drop_turns", "slide"]
Fallback = Literal["retry", "prompt_only", "raw"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MAX_RETRIES = 100
MAX_TOP_LOGPROBS = 20
MAX_ARGUMENT_DEPTH = 256  # of a call's: templates recurse through them
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
RANDOM_SEED = -1  # as in llama-server


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """`None` leaves the choice to rabbet."""

    context: int | None = None
    threads: int | None = None
    gpu_layers: int | None = None
    cache_type: CacheType | None = None
    cache_memory: int | None = None

    def __post_init__(self) -> None:
        check_count("context", self.context, 2, 1 << 24)
        check_count("threads", self.threads, 1, 512)
        check_count("gpu_layers", self.gpu_layers, -1, 1 << 16)
        check_count("cache_memory", self.cache_memory, 1)
        check_choice("cache_type", self.cache_type, (None, *get_args(CacheType)))


class SamplingArguments(TypedDict, total=False):
    """The keyword arguments of everything that generates. `None` stands for the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    greedy_answer: bool | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: bool | int | None
    stop: str | Sequence[str] | None
    grammar: str | None
    regex: str | None
    use_grammar: bool | None
    close_on_length: bool | None
    max_retries: int | None
    fallback: Fallback | None
    cache_prompt: bool | None
    cache_salt: str | None
    prediction: str | None


class CompleteArguments(SamplingArguments, total=False):
    parse_special: bool | None


class AnswerArguments(SamplingArguments, total=False):
    include_schema_in_prompt: bool | None
    thinking: bool | int | None
    reasoning_effort: Effort | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    max_tool_rounds: int | None
    template_variables: Mapping[str, Any] | None
    keep_partial: bool | None


class SendArguments(AnswerArguments, total=False):
    images: Sequence[str | os.PathLike[str] | bytes | Image] | None
    tool_results: Mapping[str, object] | None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The defaults hold where neither the caller nor the model has a setting."""

    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.05
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_count("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        check_count("seed", self.seed, -(1 << 63), (1 << 64) - 1)
        if not isinstance(self.logit_bias, Mapping) or None in self.logit_bias:
            raise InvalidRequest("logit_bias must map token ids to numbers", "logit_bias")
        for token, bias in self.logit_bias.items():
            check_count("logit_bias", token, 0)
            check_number("logit_bias", bias, -100, 100)


@dataclass(frozen=True, kw_only=True)
class Options:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Sampling` that the caller has set
    greedy_answer: bool | None = None
    max_tokens: int | None = None
    logprobs: int | None = None  # how many alternatives each token gets; None for no logprobs at all
    stop: tuple[str, ...] = ()
    grammar: str | None = None  # GBNF
    regex: str | None = None
    use_grammar: bool = True
    close_on_length: bool = False
    max_retries: int = 3
    fallback: Fallback = "retry"
    cache_prompt: bool = True  # whether state from earlier requests may be reused
    cache_salt: str | None = None  # only requests with the same one share any state
    prediction: str | None = None  # what much of the reply is expected to be, to draft from
    include_schema_in_prompt: bool = True
    thinking: bool | int | None = None  # a number is a budget of tokens
    reasoning_effort: Effort | None = None
    tool_choice: str = "auto"  # or "none", "required", or a tool's name
    parallel_tool_calls: bool = True
    max_tool_rounds: int = 8
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    keep_partial: bool = False

    def __post_init__(self) -> None:
        Sampling(**self.sampling)
        if self.greedy_answer is not None:
            check_flag("greedy_answer", self.greedy_answer)
        check_count("max_tokens", self.max_tokens, 1)
        check_count("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        for name, text in (("grammar", self.grammar), ("regex", self.regex), ("prediction", self.prediction)):
            if not isinstance(text, str | None):
                raise InvalidRequest(f"{name} must be a string, not {type(text).__name__}", name)
        check_flag("use_grammar", self.use_grammar)
        check_flag("close_on_length", self.close_on_length)
        check_count("max_retries", self.max_retries, 0, MAX_RETRIES)
        check_choice("fallback", self.fallback, get_args(Fallback))
        check_flag("cache_prompt", self.cache_prompt)
        check_salt(self.cache_salt)
        check_flag("include_schema_in_prompt", self.include_schema_in_prompt)
        check_count("thinking", None if isinstance(self.thinking, bool) else self.thinking, 0)
        check_choice("reasoning_effort", self.reasoning_effort, (None, *get_args(Effort)))
        check_flag("parallel_tool_calls", self.parallel_tool_calls)
        check_count("max_tool_rounds", self.max_tool_rounds, 0)
        check_flag("keep_partial", self.keep_partial)
        if not isinstance(self.template_variables, Mapping):
            raise InvalidRequest("template_variables must map names to values", "template_variables")

    def check_constraint(self, *, has_schema: bool) -> None:
        given = {"schema": has_schema, "grammar": self.grammar is not None, "regex": self.regex is not None}
        kinds = [kind for kind in given if given[kind]]
        if len(kinds) > 1:
            raise InvalidRequest(f"{kinds[0]} and {kinds[1]} cannot both shape a reply: give one of them", kinds[1])
        if not self.use_grammar and kinds and not has_schema:
            raise InvalidRequest(f"with use_grammar false, nothing would enforce the {kinds[0]}", "use_grammar")
        if self.close_on_length and not (has_schema and self.use_grammar):
            raise InvalidRequest("close_on_length needs a schema, and use_grammar to be true", "close_on_length")

    @classmethod
    def of(cls, arguments: Mapping[str, Any], known: type = AnswerArguments) -> "Options":
        if unknown := arguments.keys() - known.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        given = {name: value for name, value in arguments.items() if value is not None}
        sampling = {option.name: given.pop(option.name) for option in fields(Sampling) if option.name in given}
        if isinstance(seed := sampling.get("seed"), Integral) and seed == RANDOM_SEED:
            del sampling["seed"]
        if isinstance(given.get("logprobs"), bool):
            given["logprobs"] = 0 if given["logprobs"] else None
        given["tool_choice"] = _tool_choice(given.get("tool_choice", "auto"))
        return cls(sampling=sampling, stop=_stop_strings(given.pop("stop", ())), **given)


def check_count(name: str, value: object, low: int, high: float = math.inf) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (whole and low <= value <= high):  # type: ignore[operator]
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InvalidRequest(f"{name} must be a whole number {bounds}, not {value!r:.40}", name)


def check_number(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise InvalidRequest(f"{name} must be a number from {low} to {high}, not {value!r:.40}", name)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InvalidRequest(f"{name} must be true or false, not {value!r:.40}", name)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        listed = ", ".join(str(choice) for choice in choices if choice is not None)
        raise InvalidRequest(f"{name} must be one of {listed}, not {value!r:.40}", name)


def nests_deeper(value: object, limit: int) -> bool:
    """For JSON data, whose outermost object or list is the first level."""
    level: list[Any] = [[value]]
    for _ in range(limit + 1):
        members = (holder.values() if isinstance(holder, dict) else holder for holder in level)
        if not (level := [member for each in members for member in each if isinstance(member, dict | list)]):
            return False
    return True


def _stop_strings(stop: object) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
        raise InvalidRequest("stop must be a string or a list of strings", "stop")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise InvalidRequest(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters", "stop")
    return tuple(filter(None, stops))


def _tool_choice(choice: object) -> str:
    match choice:
        case str():
            return choice
        case {"type": "function", "function": {"name": str(name)}} if name not in ("auto", "none", "required"):
            return name
    raise InvalidRequest("tool_choice must be auto, none, required, or name a function", "tool_choice")
