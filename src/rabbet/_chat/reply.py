"""A whole reply: its stream, folded up."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, cast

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
    ToolCallEnd,
    ToolResult,
    Usage,
)
from rabbet._core.messages import REASONING, Message, Source, ToolCall

T = TypeVar("T", default=Any)


@dataclass(frozen=True, kw_only=True)
class Reply(Generic[T]):
    text: str
    channels: Mapping[str, str]
    finish_reason: FinishReason
    usage: Usage
    tool_calls: tuple[ToolCall, ...] = ()  # those that were not run
    relaxed: tuple[str, ...] = field(default=(), repr=False)
    closed: tuple[str, ...] = ()  # paths of the value that are not the model's own answer
    overruled: tuple[str, ...] = ()  # paths of the value where the schema refused what the model wanted to write
    sources: Mapping[str, Source] = field(default_factory=dict, repr=False)  # by path, of strings in the user's text
    confidence: Mapping[str, float] = field(default_factory=dict, repr=False)  # by path, if logprobs were asked for
    dropped: Dropped = field(repr=False)
    logprobs: tuple[Logprob, ...] = field(default=(), repr=False)
    new_messages: tuple[Message, ...] = field(default=(), repr=False)  # what this reply added to the chat
    timings: Timings = field(default_factory=Timings, repr=False, compare=False)
    _value: T | None = field(default=None, repr=False)
    problem: str = field(default="", repr=False)
    failed: bool = field(default=False, repr=False)  # invalid output, which the raw fallback let through

    @property
    def reasoning(self) -> str:
        return self.channels.get(REASONING, "")

    @property
    def valid(self) -> bool:
        """Whether the reply holds a value that fits its schema."""
        return not self.problem

    @property
    def value(self) -> T:
        if self.problem:
            raise InvalidOutput(self.problem, self.text)
        return cast(T, self._value)

    def __str__(self) -> str:
        return self.text


class Fold:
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

    def copy(self) -> "Fold":
        copy = Fold()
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
