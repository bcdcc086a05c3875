"""The types of arguments, and checks for those that are no options. Free of Pydantic, so that `--help` is quick."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Image

CacheType = Literal["f32", "f16", "q8_0", "q4_0"]
Overflow = Literal["error", "drop_turns", "slide"]
Kind = Literal["chat", "embedding", "reranker"]
InputType = Literal["query", "document"]
Fallback = Literal["retry", "prompt_only", "raw"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class SamplingArguments(TypedDict, total=False):
    """For type checkers and editors, which cannot read `**options` off a model. A test keeps the two alike."""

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
    validation_context: Any
    adapter: str | None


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
