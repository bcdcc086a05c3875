"""The events that a reply streams as. A whole reply is accumulated from them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, TypeVar

from rabbet._core.messages import Message, ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
STOPPED_SHORT = "a stop string cut the reply, so it has no value"


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability as the model gave it, before any mask, penalty or temperature."""

    token: str
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Token counts."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The part of the prompt that was found in the cache."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    """The part of the completion that was reasoning."""
    forced_tokens: int = 0
    """The part of the completion that the grammar dictated."""
    drafted_tokens: int = 0
    """The part of the completion that was drafted by speculative decoding and accepted."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Timings:
    """In seconds. The first two count from when the reply was asked for."""

    first_token: float = 0
    whole: float = 0
    compiling: float = 0  # the grammar
    prefill: float = 0
    decode: float = 0
    masking: float = 0  # the part of decode that went on the grammar


_Counts = TypeVar("_Counts", Usage, Timings)


def add_up(first: _Counts, second: _Counts) -> _Counts:
    return type(first)(**{f.name: getattr(first, f.name) + getattr(second, f.name) for f in fields(first)})


@dataclass(frozen=True, slots=True)
class Dropped:
    """What the model did not see, because of the chat's overflow policy. It stays in the history."""

    messages: tuple[Message, ...] = ()
    tokens: int = 0

    def __bool__(self) -> bool:
        return bool(self.messages or self.tokens)


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the reply's text."""

    text: str
    _: KW_ONLY
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class ChannelDelta:
    """More text of a channel, such as `reasoning`."""

    channel: str
    text: str
    _: KW_ONLY
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    """The model has begun a call, and its tool is known."""

    index: int
    """Counts the reply's calls from 0."""
    id: str
    name: str
    _: KW_ONLY
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of a call's arguments."""

    index: int
    text: str
    """A piece of the arguments as JSON, whatever the model's own syntax."""
    _: KW_ONLY
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCallEnd:
    """A call has ended."""

    index: int
    call: ToolCall
    _: KW_ONLY
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A function has run, or its call was denied."""

    call: ToolCall
    text: str
    """As the model is shown it."""
    _: KW_ONLY
    failed: bool = False
    """The call was denied, its arguments were refused, or the function raised."""


@dataclass(frozen=True, slots=True)
class ValueUpdate:
    """A part of a structured reply is complete, or a string has grown. Its data is plain JSON, not yet validated."""

    path: str
    """A JSON Pointer."""
    complete: bool
    _value: Callable[[], Any] = field(repr=False, compare=False)
    _partial: Callable[[], Any] = field(repr=False, compare=False)

    @property
    def value(self) -> Any:
        """What is at `path`. Built anew on each read."""
        return self._value()

    @property
    def partial(self) -> Any:
        """The whole value as it stood at this event. Built anew on each read."""
        return self._partial()


@dataclass(frozen=True, slots=True)
class Retry:
    """An attempt failed, and another follows. Discard all text so far, and the calls that have no result."""

    attempt: int  # the one that failed, counting from 1
    reason: str


@dataclass(frozen=True, slots=True)
class Finish:
    """The last event of a stream. Its fields are those of the `Reply`."""

    reason: FinishReason
    usage: Usage
    _: KW_ONLY
    dropped: Dropped = field(default_factory=Dropped)
    closed: tuple[str, ...] = ()
    overruled: tuple[str, ...] = ()
    relaxed: tuple[str, ...] = ()
    logprobs: tuple[Logprob, ...] = ()  # of the last tokens, where they gave no other event
    # Internal, from the backend to the turn loop and the server.
    timings: Timings = field(default_factory=Timings, repr=False, compare=False)
    stopped_short: bool = field(default=False, repr=False)  # a stop string cut a constrained answer
    stop_string: str | None = field(default=None, repr=False, compare=False)  # the caller's, that ended the text
    raw_answer: str = field(default="", repr=False, compare=False)  # JSON, before its near misses were put right
    # A rabbet server's own, since only it knows which tokens stand for a near miss.
    confidence: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)
    # What a server did wrong about tools: by the call's id, and under "" where there is no call.
    faults: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)


OutputEvent = TextDelta | ChannelDelta | ToolCallStart | ToolCallDelta | ToolCallEnd  # what a model's tokens give
Event = OutputEvent | ToolResult | ValueUpdate | Retry | Finish
