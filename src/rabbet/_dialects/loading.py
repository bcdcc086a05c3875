"""Loads a model's dialect: the caller's, a built-in one, or one detected from its template."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pydantic

from rabbet._constraints.matcher import Matchers
from rabbet._core.errors import RabbetError, TemplateError
from rabbet._core.events import OutputEvent, TextDelta, ToolCallEnd
from rabbet._core.messages import Tool, ToolCall
from rabbet._core.vocabulary import Vocabulary
from rabbet._dialects.builtin import BUILTIN, GENERIC_CALLS
from rabbet._dialects.detection import THINK, Explanation, TurnProbe, detect_explanation, detect_syntax
from rabbet._dialects.dialect import NAME, Dialect
from rabbet._dialects.grammar.turn import turn_grammar
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.stream import Parser
from rabbet._json.extract import is_json
from rabbet._templates.jinja import JinjaTemplate
from rabbet._templates.template import Template

DialectSource = str | os.PathLike[str] | Mapping[str, Any]

_KINDS = {"a": "string", "b": "integer", "c": "boolean", "d": "array", "e": "object"}
_TOOLS = (
    Tool("look_up", {"type": "object", "properties": {key: {"type": kind} for key, kind in _KINDS.items()}}, "Looks."),
    Tool("ping", {"type": "object", "properties": {}}, "Pings."),
)
_CALLS = (
    ToolCall("callid001", "look_up", {"a": "Saint-Malo 2", "b": -7, "c": True, "d": ["x", 1.5], "e": {"y": "z"}}),
    ToolCall("callid002", "ping", {}),
)


@dataclass(frozen=True)
class LoadedDialect:
    dialect: Dialect
    origin: Literal["given", "written", "inferred", "explained", "generic"]
    tool_error: str = ""  # why tools cannot be used
    explanation: Explanation | None = None


def detect_dialect(template: Template | None, vocabulary: Vocabulary, matchers: Matchers) -> LoadedDialect:
    """Detected calls are not verified yet: that has to set up token masks, which is slow."""
    if not isinstance(template, JinjaTemplate):
        thinks = template and "<think>" in vocabulary.specials
        return LoadedDialect(Dialect(reasoning=THINK if thinks else None, calls=(GENERIC_CALLS,)), "generic")
    if template.needs_variables:
        reasoning = THINK if "</think>" in template.source else None
        return LoadedDialect(Dialect(reasoning=reasoning), "generic", "it cannot be probed without variables")
    if not template.capabilities.writes_calls:
        explained = detect_explanation(template) if template.capabilities.shows_tools else None
        dialect, _ = detect_syntax(template, vocabulary)
        dialect = replace(dialect, calls=(explained.calls if explained else GENERIC_CALLS,))
        return LoadedDialect(dialect, "explained" if explained else "generic", explanation=explained)
    for mark, builtin in BUILTIN:
        if mark in template.source and not _verify_calls(builtin, template, matchers):
            return LoadedDialect(builtin, "written")
    dialect, error = detect_syntax(template, vocabulary)
    return LoadedDialect(dialect, "inferred", error)


def given_dialect(dialect: Dialect, template: Template | None) -> LoadedDialect:
    """The template's own instructions are kept only if they describe the same calls."""
    found = detect_explanation(template) if isinstance(template, JinjaTemplate) else None
    return LoadedDialect(dialect, "given", explanation=found if found and found.calls in dialect.calls else None)


def verify_dialect(loaded: LoadedDialect, template: Template | None, matchers: Matchers) -> LoadedDialect:
    if loaded.origin == "inferred" and not loaded.tool_error and isinstance(template, JinjaTemplate):
        return replace(loaded, tool_error=_verify_calls(loaded.dialect, template, matchers))
    return loaded


def _verify_calls(dialect: Dialect, template: JinjaTemplate, matchers: Matchers) -> str:
    """Empty if the calls that the template writes are allowed by the dialect's grammar and parse back equal."""
    turns = [_CALLS] if dialect.calls[0].several else [_CALLS[:1], _CALLS[1:]]
    try:
        probe = TurnProbe(template, _TOOLS, dialect)
        errors = (_round_trip(dialect, probe.turn("", "", *calls), calls, matchers) for calls in turns)
        return next(filter(None, errors), "")
    except RabbetError as error:
        return str(error)


def _round_trip(dialect: Dialect, written: str, calls: Sequence[ToolCall], matchers: Matchers) -> str:
    vocabulary, layout = matchers.vocabulary, Layout(dialect=dialect, tools=_TOOLS)
    matcher, parser = matchers.start(turn_grammar(vocabulary, layout).source), Parser(vocabulary, layout)
    events: list[OutputEvent] = []
    for token in vocabulary.encode_pieces(vocabulary.parse(written)):
        if token in vocabulary.ends or parser.stopped or matcher.finished:
            break
        if not matcher.consume([token]):
            return "it writes calls that the grammar made from its description refuses"
        events += parser.feed([vocabulary.pieces[token]])
    events += parser.finish()
    ended = [event.call for event in events if isinstance(event, ToolCallEnd)]
    parsed = [(call.name, is_json(call.text) and json.loads(call.text)) for call in ended if call.complete]
    stray = any(isinstance(event, TextDelta) and event.text.strip() for event in events)
    return "its calls do not read back as written" if stray or parsed != [(c.name, c.arguments) for c in calls] else ""


def read_dialect(source: DialectSource) -> Dialect:
    """A caller's description, as `rabbet inspect --dialect-only` prints it."""
    try:
        data = dict(source) if isinstance(source, Mapping) else json.loads(Path(source).expanduser().read_bytes())
        dialect = pydantic.TypeAdapter(Dialect).validate_python(data, extra="forbid")
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        path = "/".join(map(str, first["loc"]))
        raise TemplateError(f"the dialect is malformed at /{path}: {first['msg']}") from error
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise TemplateError(f"cannot read the dialect {source!s:.200}: {getattr(error, 'strerror', error)}") from error
    if problem := _validate(dialect):
        raise TemplateError(f"the dialect is malformed: {problem}")
    return dialect


def _validate(dialect: Dialect) -> str:
    if dialect.reasoning and not dialect.reasoning.closer.strip():
        return "reasoning needs a closer"
    if not all(text.opener for text in dialect.texts) or not all(dialect.ends):
        return "a text's opener and an end cannot be empty"
    for calls in dialect.calls:
        arguments = calls.arguments
        if NAME not in calls.header:
            return f"a header must hold {NAME}"
        if not calls.opener.strip() and not dialect.texts:
            return "calls need an opener"
        if "" in (arguments.assign, arguments.separator, arguments.closer, arguments.empty, calls.separator):
            return "assign, separator, closer and empty need some markup"
        if arguments.bare_strings and not arguments.string_end.strip():
            return "with bare strings, separator and closer must begin alike"
        if arguments.notation in ("fenced", "elements") and not arguments.fence:
            return f"the {arguments.notation} notation needs a fence"
        if arguments.notation == "elements" and not arguments.closer.startswith(f"{arguments.fence}</"):
            return "the closer of elements must be a closing tag, after the fence"
    return ""
