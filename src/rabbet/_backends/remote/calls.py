"""Assembles the tool calls of a stream, and finds those that are malformed or may not be made."""

import json
from dataclasses import dataclass, field
from secrets import token_hex
from typing import cast

from rabbet._backends.backend import Turn
from rabbet._core.events import OutputEvent, ToolCallDelta, ToolCallEnd, ToolCallStart
from rabbet._core.messages import NamedTool, ToolCall
from rabbet._json.extract import is_json
from rabbet._openai.chunks import printable
from rabbet._openai.messages import parse_arguments
from rabbet._openai.values import Json
from rabbet._schemas.arguments import arguments_of


@dataclass
class _PartialCall:
    index: int
    sent_id: str | None
    id: str
    name: str = ""
    parts: list[str] = field(default_factory=list)  # of the arguments
    overruled: tuple[str, ...] = ()  # as a rabbet server reports it
    started: bool = False
    ended: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def is_followed_by(self, sent_id: str | None, text: str) -> bool:
        """Whether a piece with a name begins another call. Some servers give all of them one index, or even no id."""
        if sent_id and self.sent_id:
            return sent_id != self.sent_id
        return text.startswith("{") and text != self.text and is_json(self.text)  # a call sent twice must not run twice


class Calls:
    def __init__(self, turn: Turn) -> None:
        self.faults: dict[str, str] = {}  # by the call's id; under "" that of the reply as a whole
        self.relaxed: list[str] = []
        self.cut = False
        self.complete = 0
        self._options = turn.options
        self._tools = {tool.name: tool for tool in turn.tools}
        self._taken_ids = {call.id for message in turn.messages for call in message.tool_calls}
        self._calls: list[_PartialCall] = []
        self._open: dict[object, _PartialCall] = {}  # by the server's index

    def __bool__(self) -> bool:
        return bool(self._calls)

    def take(self, delta: Json) -> list[OutputEvent]:
        events: list[OutputEvent] = []
        index, sent_id, function = delta.get("index"), delta.get("id") or None, delta.get("function") or {}
        pending, name = self._open.get(index), printable(function.get("name") or "")
        text = _text(function.get("arguments") or "")
        if pending is None or (name and pending.is_followed_by(sent_id, text)):
            # Calls may be interleaved, so one ends early only if its arguments are whole.
            if self._calls and is_json(self._calls[-1].text):
                events += self._end(self._calls[-1])
            pending = self._open[index] = self._begin(sent_id)
        pending.overruled += tuple(delta.get("overruled") or ())
        if not pending.started and name != pending.name:
            pending.name += name
        if pending.ended and text.strip():
            self.faults[pending.id] = f"the arguments of {pending.name:.130} are not one JSON object"
        elif text and not pending.ended:
            pending.parts.append(text)
            events += [*self._start(pending), ToolCallDelta(pending.index, text)]
        return events

    def finish(self, *, whole: bool) -> list[OutputEvent]:
        """`whole` if the model ended its turn itself."""
        if whole and not self._calls and self._options.tool_choice not in ("auto", "none"):
            self.faults[""] = "a tool had to be called, and none was"
        return [event for pending in self._calls for event in self._end(pending, whole=whole)]

    def _begin(self, sent_id: str | None) -> _PartialCall:
        call_id = sent_id if isinstance(sent_id, str) and sent_id not in self._taken_ids else f"call_{token_hex(8)}"
        self._taken_ids.add(call_id)
        self._calls.append(pending := _PartialCall(len(self._calls), sent_id, call_id))
        return pending

    def _start(self, pending: _PartialCall) -> list[OutputEvent]:
        """Not before the arguments, since a name too can come in pieces."""
        started, pending.started = pending.started, True
        return [] if started else [ToolCallStart(pending.index, pending.id, pending.name)]

    def _end(self, pending: _PartialCall, *, whole: bool = True) -> list[OutputEvent]:
        if pending.ended:
            return []
        pending.ended, events, text = True, self._start(pending), pending.text
        if whole and not text.strip():
            events.append(ToolCallDelta(pending.index, "{}"))
            text += "{}"
        arguments = parse_arguments(text)
        if arguments is None and not whole:
            self.cut = True
        elif problem := self._forbidden(pending):
            self.faults[pending.id], arguments = problem, None
        elif arguments is None:
            self.faults[pending.id] = f"the arguments of {pending.name} are not a JSON object: {text!r:.200}"
        else:
            arguments = self._as_typed(pending.name, text)
        call = ToolCall(
            pending.id,
            pending.name,
            arguments or {},
            complete=arguments is not None,
            overruled=pending.overruled,
            text=text,
        )
        self.complete += call.complete
        return [*events, ToolCallEnd(pending.index, call)]

    def _forbidden(self, pending: _PartialCall) -> str:
        choice = self._options.tool_choice
        if pending.name not in self._tools:
            return f"there is no tool named {pending.name!r:.140}"
        if choice not in ("auto", "required", NamedTool(pending.name)):
            return f"{pending.name} may not be called here"
        if pending.index and not (self._options.parallel_tool_calls and choice in ("auto", "required")):
            return "only one call may be made at a time"
        return ""

    def _as_typed(self, name: str, text: str) -> Json:
        """With each number of the type that its schema gives it. The chat judges whether the arguments fit."""
        arguments = arguments_of(self._tools[name])
        self.relaxed += [f"{name}: {path or '/'}" for path in arguments.relaxed]
        return cast(Json, arguments.schema.compiled.numbers.plain(text))


def _text(arguments: object) -> str:
    return printable(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
