"""Joins the events of several generations into those of one reply."""

import time
from dataclasses import fields, replace
from typing import TypeVar

from rabbet._events import (
    ChannelDelta,
    Finish,
    FinishReason,
    TextDelta,
    Timings,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    Usage,
    Written,
)

Figures = TypeVar("Figures", Usage, Timings)

_BREAK = "\n\n"


class Rounds:
    def __init__(self) -> None:
        self.asked_at = time.perf_counter()
        self._first_token = 0.0
        self._total = Finish("stop", Usage())  # its logprobs are those that no event has carried yet
        self._calls = self._earlier_calls = 0
        self._written: set[str | None] = set()  # channels, and None for the text
        self._kept: set[str | None] = set()  # those that earlier generations wrote
        self._break_due: set[str | None] = set()

    def join(self, event: Written) -> list[Written]:
        if carried := self._total.logprobs:
            event, self._total = replace(event, logprobs=carried + event.logprobs), replace(self._total, logprobs=())
        if isinstance(event, ToolCallStart | ToolCallDelta | ToolCallEnd):
            self._calls += isinstance(event, ToolCallStart)
            return [replace(event, index=self._earlier_calls + event.index)]
        channel = event.channel if isinstance(event, ChannelDelta) else None
        self._written.add(channel)
        if channel not in self._break_due:
            return [event]
        self._break_due.remove(channel)
        return [TextDelta(_BREAK) if channel is None else ChannelDelta(channel, _BREAK), event]

    def end(self, finish: Finish) -> None:
        total = self._charged(finish)
        relaxed = tuple(dict.fromkeys(total.relaxed + finish.relaxed))
        logprobs = total.logprobs + finish.logprobs
        self._total = replace(finish, usage=total.usage, _timings=total._timings, relaxed=relaxed, logprobs=logprobs)
        self._earlier_calls, self._break_due, self._kept = self._calls, set(self._written), set(self._written)

    def discard(self, finish: Finish) -> None:
        """Takes back a generation that failed, all but what it cost."""
        self._total = replace(self._charged(finish), logprobs=())
        self._calls = self._earlier_calls
        self._written, self._break_due = set(self._kept), set(self._kept)

    def finish(self, reason: FinishReason) -> Finish:
        timings = replace(self._total._timings, first_token=self._first_token, whole=self._elapsed())
        return replace(self._total, reason=reason, _timings=timings)

    def _charged(self, finish: Finish) -> Finish:
        total = self._total
        self._first_token = self._first_token or max(0, self._elapsed() - finish._timings.writing)
        return replace(total, usage=add_up(total.usage, finish.usage), _timings=add_up(total._timings, finish._timings))

    def _elapsed(self) -> float:
        return time.perf_counter() - self.asked_at


def add_up(first: Figures, second: Figures) -> Figures:
    return type(first)(**{f.name: getattr(first, f.name) + getattr(second, f.name) for f in fields(first)})
