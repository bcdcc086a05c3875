"""Resolves a turn's options against the model's own: how each part of a reply is sampled, and how long it reasons.

Sampling is as the caller says, or else greedy for answers and as the model's publisher says for free text.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

from rabbet._backends.backend import Turn
from rabbet._core.arguments import Effort
from rabbet._core.options import Sampling
from rabbet._dialects.parser.stream import Parser
from rabbet._templates.template import Template

_SCALE = get_args(Effort)
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # tokens; above these there is no limit

# The values with which these options ask for nothing. Many clients send them unasked.
NEUTRAL: dict[str, Any] = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
}


def wants_right_answer(turn: Turn) -> bool:
    """Whether all that the reply holds besides reasoning is an answer. Otherwise only its calls are."""
    options = turn.options
    must_call = options.tool_choice not in ("auto", "none")
    return turn.is_structured or must_call or turn.in_batch or bool(options.greedy_answer)


def is_greedy(turn: Turn) -> bool:
    """Of the answer. Whoever narrows the choice of tokens expects a draw among them, but a seed asks for none."""
    options, given = turn.options, turn.options.sampling
    if options.greedy_answer is not None:
        return options.greedy_answer
    narrows = any(given.get(name, NEUTRAL[name]) != NEUTRAL[name] for name in ("top_k", "top_p", "min_p"))
    return "temperature" not in given and not narrows


def plan_sampling(turn: Turn, model: Mapping[str, Any], parser: Parser) -> tuple[Sampling, Callable[[], Sampling]]:
    """That of free text, and a function that gives the next token's."""
    given = turn.options.sampling
    # A publisher's penalty is meant for sampled prose. It would bend an answer away from what it has to copy.
    unpenalised = Sampling(**{**model, "repetition_penalty": 1.0, **given})
    free = unpenalised if given.get("temperature") == 0 else Sampling(**{**model, **given})
    answer = replace(unpenalised, temperature=0) if is_greedy(turn) else unpenalised
    text = answer if wants_right_answer(turn) else free
    return free, lambda: answer if parser.in_call else free if parser.in_reasoning else text


def with_effort(turn: Turn, template: Template | None) -> Turn:
    """`thinking` and the caller's own template variables have the last word."""
    options = turn.options
    if (effort := options.reasoning_effort) is None or options.thinking is False:
        return turn
    thinking: bool | int = effort != "none"
    variables = {}
    if thinking and (level := _level(effort, template.capabilities.efforts if template else ())):
        variables["reasoning_effort"] = level
    elif thinking:
        thinking = _BUDGETS.get(effort, True)
    if options.thinking is not None and not (options.thinking is True and thinking):
        thinking = options.thinking
    variables |= options.template_variables
    return replace(turn, options=options.replace(thinking=thinking, template_variables=variables))


def _level(effort: str, known: tuple[str, ...]) -> str | None:
    """The nearest one, if the template has a scale and not just a word for one extreme."""
    if effort not in known and not {"low", "high"} <= set(known):
        return None
    return min(reversed(known), key=lambda level: abs(_SCALE.index(level) - _SCALE.index(effort)))
