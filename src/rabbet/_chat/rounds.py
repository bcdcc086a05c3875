"""Joins the events of several generations into those of one reply."""

import time
from dataclasses import replace

from rabbet._core.events import (
    ChannelDelta,
    Finish,
    FinishReason,
    OutputEvent,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    Usage,
    add_up,
)

_BREAK = "\n\n"
_NOTHING_YET = Finish("stop", Usage())


class Rounds:
    def __init__(self) -> None:
        self.asked_at = time.perf_counter()
        self._first_token = 0.0
        self._total = _NOTHING_YET  # its logprobs are those that no event has carried yet
        self._calls = self._earlier_calls = 0
        self._written: set[str | None] = set()  # channels, and None for the text
        self._kept: set[str | None] = set()  # those that earlier generations wrote
        self._break_due: set[str | None] = set()

    def join(self, event: OutputEvent) -> list[OutputEvent]:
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
        total = self._total
        self._note_first_token(finish)
        self._total = finish if total is _NOTHING_YET else _followed_by(total, finish)
        self._earlier_calls, self._break_due, self._kept = self._calls, set(self._written), set(self._written)

    def discard(self, finish: Finish) -> None:
        """Takes back a generation that failed, all but what it cost."""
        self._note_first_token(finish)
        self._total = replace(_charged(self._total, finish), logprobs=())
        self._calls = self._earlier_calls
        self._written, self._break_due = set(self._kept), set(self._kept)

    def finish(self, reason: FinishReason) -> Finish:
        timings = replace(self._total.timings, first_token=self._first_token, whole=self._elapsed())
        return replace(self._total, reason=reason, timings=timings)

    def _note_first_token(self, finish: Finish) -> None:
        self._first_token = self._first_token or max(0, self._elapsed() - finish.timings.writing)

    def _elapsed(self) -> float:
        return time.perf_counter() - self.asked_at


def _followed_by(total: Finish, finish: Finish) -> Finish:
    relaxed = tuple(dict.fromkeys(total.relaxed + finish.relaxed))
    return replace(_charged(finish, total), relaxed=relaxed, logprobs=total.logprobs + finish.logprobs)


def _charged(finish: Finish, other: Finish) -> Finish:
    """With what the other cost on top."""
    return replace(finish, usage=add_up(finish.usage, other.usage), timings=add_up(finish.timings, other.timings))
