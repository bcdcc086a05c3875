"""Sorts a reply's events into output items, of which one is open at a time."""

from collections.abc import Callable, Mapping, Sequence

from rabbet._core.events import (
    ChannelDelta,
    Event,
    Finish,
    Logprob,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
)
from rabbet._core.messages import REASONING
from rabbet._server.errors import Json
from rabbet._server.responses.items import CustomCall, FunctionCall, Item, Reasoning, SearchCall, Text
from rabbet._server.responses.tools import Callee
from rabbet._server.usage import Positions, call_caveats

_CALLS: dict[str, Callable[[str, Callee], Item]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    "tool_search": SearchCall,
}


class Output:
    def __init__(self, callees: Mapping[str, Callee], positions: Positions, *, packs_reasoning: bool) -> None:
        self._callees = callees
        self._positions = positions
        self._packs_reasoning = packs_reasoning
        self._items: list[Item] = []
        self._open: Item | None = None

    def whole(self) -> list[Json]:
        return [item.whole() for item in self._items]

    def take(self, event: Event) -> list[Json]:
        """The stream's events for one of the library's, not yet numbered."""
        match event:
            case TextDelta(text):
                opening = [] if isinstance(self._open, Text) else self._begin(Text())
                return opening + self._add(text, event.logprobs)
            case ChannelDelta(channel, text) if channel == REASONING:
                goes_on = isinstance(self._open, Reasoning)
                return ([] if goes_on else self._begin(Reasoning(packs=self._packs_reasoning))) + self._add(text)
            case ToolCallStart(_, call_id, name):
                callee = self._callees[name]
                return self._begin(_CALLS[callee.kind](call_id, callee))
            case ToolCallDelta(_, text):
                return self._add(text)
            case ToolCallEnd(_, call):
                self._items[-1].caveats = call_caveats(call, self._positions)
                return self._end("completed" if call.complete else "incomplete")
            case Finish("stop") if all(isinstance(item, Reasoning) for item in self._items):
                return self._begin(Text()) + self._end("completed")  # clients look for a message, even an empty one
            case Finish(reason):
                return self._end("completed" if reason in ("stop", "tool_calls") else "incomplete")
        return []

    def abandon(self) -> None:
        """With no event, since agents act on every item that they are told is done."""
        if self._open:
            self._open.status, self._open = "incomplete", None

    def _begin(self, item: Item) -> list[Json]:
        ended = self._end("completed")
        self._items.append(item)
        self._open = item
        return [*ended, self._about("output_item.added"), *self._within(item.begin())]

    def _add(self, text: str, logprobs: Sequence[Logprob] = ()) -> list[Json]:
        return self._within(self._items[-1].add(text, logprobs))

    def _end(self, status: str) -> list[Json]:
        if not (item := self._open):
            return []
        item.status, self._open = status, None
        return [*self._within(item.end()), self._about("output_item.done")]

    def _about(self, kind: str) -> Json:
        return {"type": kind, "output_index": len(self._items) - 1, "item": self._items[-1].whole()}

    def _within(self, events: list[Json]) -> list[Json]:
        return [event | {"item_id": self._items[-1].id, "output_index": len(self._items) - 1} for event in events]
