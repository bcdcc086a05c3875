"""Turns a reasoning effort into the template's own setting, or else into a budget."""

from dataclasses import replace
from typing import get_args

from rabbet._backends.backend import Turn
from rabbet._options import Effort
from rabbet._templates.template import Template

_SCALE = get_args(Effort)
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # tokens; above these there is no limit


def with_effort(turn: Turn, template: Template | None) -> Turn:
    """`thinking` and the caller's own template variables have the last word."""
    options = turn.options
    if (effort := options.reasoning_effort) is None or options.thinking is False:
        return turn
    thinking: bool | int = effort != "none"
    variables = {}
    if thinking and (level := _level(effort, template.habits.efforts if template else ())):
        variables["reasoning_effort"] = level
    elif thinking:
        thinking = _BUDGETS.get(effort, True)
    if options.thinking is not None and not (options.thinking is True and thinking):
        thinking = options.thinking
    variables |= options.template_variables
    return replace(turn, options=replace(options, thinking=thinking, template_variables=variables))


def _level(effort: str, known: tuple[str, ...]) -> str | None:
    """The nearest one, if the template has a scale and not just a word for one extreme."""
    if effort not in known and not {"low", "high"} <= set(known):
        return None
    return min(reversed(known), key=lambda level: abs(_SCALE.index(level) - _SCALE.index(effort)))
