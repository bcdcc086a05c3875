"""Joins the events of several generations into those of one reply."""

from dataclasses import fields, replace

from rabbet._events import (
    ChannelDelta,
    Finish,
    FinishReason,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    Usage,
    Written,
)

_BREAK = "\n\n"


class Rounds:
    def __init__(self) -> None:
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
        total = self._total
        usage = _sum(total.usage, finish.usage)
        relaxed = tuple(dict.fromkeys(total.relaxed + finish.relaxed))
        self._total = replace(finish, usage=usage, relaxed=relaxed, logprobs=total.logprobs + finish.logprobs)
        self._earlier_calls, self._break_due, self._kept = self._calls, set(self._written), set(self._written)

    def discard(self, finish: Finish) -> None:
        """Takes back a generation that failed, all but what it cost."""
        self._total = replace(self._total, usage=_sum(self._total.usage, finish.usage), logprobs=())
        self._calls = self._earlier_calls
        self._written, self._break_due = set(self._kept), set(self._kept)

    def finish(self, reason: FinishReason) -> Finish:
        return replace(self._total, reason=reason)


def _sum(first: Usage, second: Usage) -> Usage:
    return Usage(**{f.name: getattr(first, f.name) + getattr(second, f.name) for f in fields(Usage)})
