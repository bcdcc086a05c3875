"""Validates a finished generation: its answer against the schema or pattern, and its calls against their tools."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rabbet._backends.backend import Turn
from rabbet._constraints.lark import gbnf_rule, regex_rule
from rabbet._constraints.matcher import BYTES
from rabbet._core.errors import InvalidOutput
from rabbet._core.events import STOPPED_SHORT, Finish
from rabbet._core.messages import Message
from rabbet._json.extract import Place, candidates, is_json
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.quotes.keyword import QuoteCheck
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.schema import Schema

_UNFINISHED = {
    "length": "the reply was cut off at its token limit",
    "cancelled": "the reply was cancelled",
    "tool_calls": "the reply ends in tool calls",
}


@dataclass(frozen=True, kw_only=True)
class Validation:
    value: Any = None
    place: Place | None = None  # of the value's JSON in the text
    problem: str = ""  # why there is no value
    failed: bool = False  # whether the model is at fault, so that the fallback applies
    refused_calls: Mapping[str, str] = field(default_factory=dict)  # the problem of each, by id


NO_SCHEMA = Validation(problem="no schema was given, so the reply has no value")


def validate(turn: Turn, answer: Message, finish: Finish) -> Validation:
    reason = finish.reason
    # Whole calls of a reply that was cut off wait in the history, so they are validated too.
    if reason != "cancelled" and (faults := dict(_refused_calls(turn, answer)) | dict(finish.faults)):
        refused = {call.id: faults[call.id] for call in answer.tool_calls if call.id in faults}
        return Validation(problem=next(iter(faults.values())), failed=True, refused_calls=refused)
    if not turn.is_structured:
        return NO_SCHEMA
    if finish.stopped_short:
        return Validation(problem=STOPPED_SHORT, failed=True)
    if reason in _UNFINISHED and not (reason == "length" and finish.closed):
        return Validation(problem=f"{_UNFINISHED[reason]}, so it has no value")
    if not turn.schema:
        return _matched(turn, answer.text)
    context = turn.options.validation_context
    if turn.options.use_grammar:
        return read_value(turn.schema, answer.text, (0, len(answer.text)), turn.passages, context)
    return _search(turn.schema, answer.text, turn.passages, context)


def _matched(turn: Turn, text: str) -> Validation:
    regex, grammar = turn.options.regex, turn.options.grammar
    if _accepts(f"start: {gbnf_rule(grammar or '') if regex is None else regex_rule(regex)}", text):
        return Validation(value=text)
    return Validation(problem=f"the reply does not match the {'grammar' if regex is None else 'regex'}", failed=True)


def _accepts(lark: str, text: str) -> bool:
    matcher = BYTES.start(lark)
    return matcher.consume(text.encode(errors="replace")) and matcher.accepting


def _search(schema: Schema, text: str, passages: Passages, context: object) -> Validation:
    """The first JSON that fits, or else what is wrong with the longest."""
    failures = {}
    for start, end in candidates(text):
        validation = read_value(schema, text, (start, end), passages, context)
        if not validation.failed and json.loads(text[start:end]) == schema.compiled.json != {}:
            validation = Validation(problem="the reply repeats the schema, and is not a value of it", failed=True)
        if not validation.failed:
            return validation
        failures[end - start] = validation
    return failures[max(failures)]


def read_value(schema: Schema, text: str, place: Place, passages: Passages, context: object = None) -> Validation:
    try:
        with QuoteCheck(passages) as quotes:
            value = schema.parse(written := text[slice(*place)], context)
        if is_json(written):
            return Validation(value=quotes.with_quotes(value, written) if schema.adapter else value, place=place)
        problem = "the reply is not JSON, which has no NaN or Infinity"
    except InvalidOutput as error:
        problem = quotes.explain(str(error))
    except Exception as error:  # from a validator of the caller's
        problem = f"a validator refused the reply: {type(error).__name__}: {error!s:.300}"
    return Validation(problem=" ".join(problem.split()), failed=True)


def _refused_calls(turn: Turn, answer: Message) -> Iterator[tuple[str, str]]:
    tools = {tool.name: tool for tool in turn.tools}
    for call in answer.tool_calls:
        text = call.text or json.dumps(call.arguments, ensure_ascii=False)
        if problem := read_value(arguments_of(tools[call.name]).schema, text, (0, len(text)), turn.passages).problem:
            yield call.id, f"the call of {call.name} {problem.removeprefix('the reply ')}"
        elif not all(_accepts(lark, call.arguments[name]) for name, lark in tools[call.name].grammars.items()):
            yield call.id, f"the call of {call.name} does not match its grammar"
