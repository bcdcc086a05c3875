"""Holds a dialect against its template: what the template writes must be allowed by the grammar and read back equal."""

from collections.abc import Sequence

from rabbet._constraints.matcher import Matchers
from rabbet._core.errors import RabbetError
from rabbet._core.events import OutputEvent, TextDelta, ToolCallEnd
from rabbet._core.messages import Tool, ToolCall
from rabbet._dialects.detection import Probe
from rabbet._dialects.dialect import Dialect
from rabbet._dialects.grammar.turn import turn_grammar
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.stream import Parser
from rabbet._templates.jinja import JinjaTemplate

_KINDS = {"a": "string", "b": "integer", "c": "boolean", "d": "array", "e": "object"}
_TOOLS = (
    Tool("look_up", {"type": "object", "properties": {key: {"type": kind} for key, kind in _KINDS.items()}}, "Looks."),
    Tool("ping", {"type": "object", "properties": {}}, "Pings."),
)
_CALLS = (
    ToolCall("callid001", "look_up", {"a": "Saint-Malo 2", "b": -7, "c": True, "d": ["x", 1.5], "e": {"y": "z"}}),
    ToolCall("callid002", "ping", {}),
)


def fault_in_calls(dialect: Dialect, template: JinjaTemplate, matchers: Matchers) -> str:
    """Empty if there is none."""
    turns = [_CALLS] if dialect.calls[0].several else [_CALLS[:1], _CALLS[1:]]
    try:
        probe = Probe(template, _TOOLS, dialect)
        return next(filter(None, (_fault(dialect, probe.turn("", "", *calls), calls, matchers) for calls in turns)), "")
    except RabbetError as error:
        return str(error)


def _fault(dialect: Dialect, written: str, calls: Sequence[ToolCall], matchers: Matchers) -> str:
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
    read = [(event.call.name, event.call.arguments) for event in events if isinstance(event, ToolCallEnd)]
    stray = any(isinstance(event, TextDelta) and event.text.strip() for event in events)
    return "its calls do not read back as written" if stray or read != [(c.name, c.arguments) for c in calls] else ""
