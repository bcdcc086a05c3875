"""A whole reply, accumulated from the events of its generations."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias, cast

from typing_extensions import TypeVar

from rabbet._core.errors import InvalidOutput
from rabbet._core.events import (
    ChannelDelta,
    Dropped,
    Finish,
    FinishReason,
    Logprob,
    OutputEvent,
    TextDelta,
    Timings,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    ToolResult,
    Usage,
    add_up,
)
from rabbet._core.messages import REASONING, Message, Source, ToolCall
from rabbet._schemas.schema import Schema

T = TypeVar("T", default=Any)
# The first of a method's overloads, since a `TypeForm` would take a file's name, or `None`, for a type. The second has
# that for unions and `Literal`, by itself, as mypy needs it.
SchemaOf: TypeAlias = type[T] | Schema[T] | str | None

_BREAK = "\n\n"
_NOTHING_YET = Finish("stop", Usage())


@dataclass(frozen=True, kw_only=True)
class Reply(Generic[T]):
    """A whole reply. `str(reply)` is its text."""

    text: str
    """What the model wrote, without its reasoning, channels and tool calls."""
    channels: Mapping[str, str]
    """The text of each channel, by its name."""
    finish_reason: FinishReason
    """`"stop"`, `"length"`, `"tool_calls"` or `"cancelled"`."""
    usage: Usage
    """Token counts, summed over retries and tool rounds."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that were not run, and wait for your results."""
    relaxed: tuple[str, ...] = field(default=(), repr=False)
    """Keywords of tools' schemas that were not enforced, each as `"name: /path"`."""
    closed: tuple[str, ...] = ()
    """Paths of the value that `close_on_length` cut short or filled in."""
    overruled: tuple[str, ...] = ()
    """Paths of the value where the schema refused what the model wanted to write."""
    sources: Mapping[str, Source] = field(default_factory=dict, repr=False)
    """By path, where the value's strings stand in the user's text."""
    confidence: Mapping[str, float] = field(default_factory=dict, repr=False)
    """By path, the model's probability for each part of the value. Empty without `logprobs`."""
    dropped: Dropped = field(repr=False)
    """What the model did not see, because the context was full."""
    logprobs: tuple[Logprob, ...] = field(default=(), repr=False)
    """One for each token, if `logprobs` was asked for."""
    new_messages: tuple[Message, ...] = field(default=(), repr=False)
    """What this reply added to the chat's history."""
    timings: Timings = field(default_factory=Timings, repr=False, compare=False)
    _value: T | None = field(default=None, repr=False)
    problem: str = field(default="", repr=False)  # why there is no value
    failed: bool = field(default=False, repr=False)  # invalid output, which the raw fallback let through

    @property
    def reasoning(self) -> str:
        """The text of the reasoning channel."""
        return self.channels.get(REASONING, "")

    @property
    def valid(self) -> bool:
        """Whether the reply holds a value that fits its schema."""
        return not self.problem

    @property
    def value(self) -> T:
        """The answer, as the schema's type. Raises `InvalidOutput` if there is no valid one."""
        if self.problem:
            raise InvalidOutput(self.problem, self.text)
        return cast(T, self._value)

    def __str__(self) -> str:
        return self.text


class Accumulator:
    """Gathers the events of a generation, or of a whole reply."""

    def __init__(self) -> None:
        self.logprobs: list[Logprob] = []
        self.calls: dict[str, ToolCall] = {}  # by id, those without a result
        self._text: list[str] = []
        self._channels: defaultdict[str, list[str]] = defaultdict(list)

    @property
    def has_content(self) -> bool:
        return bool(self._text or self._channels)

    def add(self, event: OutputEvent | ToolResult | Finish) -> None:
        self.logprobs += () if isinstance(event, ToolResult) else event.logprobs
        match event:
            case TextDelta(text):
                self._text.append(text)
            case ChannelDelta(name, text):
                self._channels[name].append(text)
            case ToolCallEnd(_, call):
                self.calls[call.id] = call
            case ToolResult(call):
                self.calls.pop(call.id, None)

    def replace_text(self, text: str) -> None:
        self._text = [text]

    def copy(self) -> "Accumulator":
        copy = Accumulator()
        copy.logprobs, copy.calls, copy._text = self.logprobs[:], dict(self.calls), self._text[:]
        copy._channels.update((name, parts[:]) for name, parts in self._channels.items())
        return copy

    def replay(self) -> list[OutputEvent]:
        """Events that give the same text and channels."""
        whole = self.message()
        channels = (ChannelDelta(name, text) for name, text in whole.channels.items())
        return [*channels, TextDelta(whole.text)] if whole.text else [*channels]

    def message(self) -> Message:
        channels = {name: "".join(parts) for name, parts in list(self._channels.items())}
        calls = tuple(call for call in list(self.calls.values()) if call.complete)
        return Message("assistant", "".join(self._text), channels=channels, tool_calls=calls)


class Rounds:
    """Joins several generations into one reply: numbers their calls on, parts their texts, and sums their usage."""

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
        self._first_token = self._first_token or max(0, self._elapsed() - finish.timings.decode)

    def _elapsed(self) -> float:
        return time.perf_counter() - self.asked_at


def _followed_by(total: Finish, finish: Finish) -> Finish:
    relaxed = tuple(dict.fromkeys(total.relaxed + finish.relaxed))
    return replace(_charged(finish, total), relaxed=relaxed, logprobs=total.logprobs + finish.logprobs)


def _charged(finish: Finish, other: Finish) -> Finish:
    """With what the other cost on top."""
    return replace(finish, usage=add_up(finish.usage, other.usage), timings=add_up(finish.timings, other.timings))
