"""Puts the near misses of a reply right, as its events go by."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from rabbet._backends.backend import Turn
from rabbet._core.events import OutputEvent, TextDelta, ToolCallDelta, ToolCallEnd, ToolCallStart
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.guards.repair import Repairer


class Mending:
    """`answer` is for a reply whose text is JSON. `overruled` has the paths of each call, by the time that it ends."""

    def __init__(self, answer: Repairer | None, turn: Turn, overruled: Mapping[int, tuple[str, ...]]) -> None:
        self._answer = answer
        self._tools = {tool.name: tool for tool in turn.tools}
        self._passages = turn.passages
        self._overruled = overruled
        self._call: Repairer | None = None
        self._arguments: list[str] = []
        self._written: list[str] = []

    @property
    def written(self) -> str:
        """The answer as the model spelled it."""
        return "".join(self._written)

    def of(self, events: Iterable[OutputEvent]) -> Iterator[OutputEvent]:
        for event in events:
            if isinstance(event, TextDelta) and self._answer:
                self._written.append(event.text)
                yield from _text(self._answer.feed(event.text))
            elif isinstance(event, ToolCallDelta) and self._call:
                yield from self._delta(event.index, self._call.feed(event.text))
            elif isinstance(event, ToolCallEnd) and self._call:
                yield from self._delta(event.index, self._call.finish(whole=False))
                text, overruled = "".join(self._arguments), self._overruled.get(event.index, ())
                arguments = json.loads(text) if event.call.complete else {}
                yield replace(event, call=replace(event.call, arguments=arguments, overruled=overruled, text=text))
            else:
                if isinstance(event, ToolCallStart):
                    shape = arguments_of(self._tools[event.name]).decoder.shape
                    self._call, self._arguments = Repairer(shape, self._passages), []
                yield event

    def rest(self, *, whole: bool) -> list[OutputEvent]:
        return _text(self._answer.finish(whole=whole) if self._answer else "")

    def _delta(self, index: int, text: str) -> list[OutputEvent]:
        self._arguments.append(text)
        return [ToolCallDelta(index, text)] if text else []


def _text(text: str) -> list[OutputEvent]:
    return [TextDelta(text)] if text else []
