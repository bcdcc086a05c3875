"""What a conversation is made of."""

import hashlib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from rabbet._core.errors import InvalidRequest

Role = Literal["system", "developer", "user", "assistant", "tool"]
Detail = Literal["auto", "low", "high"]
REASONING = "reasoning"
MAX_CHANNELS = 32


@dataclass(frozen=True)
class Channel:
    """A part of replies that the model writes between two delimiters, and that streams under its own name."""

    name: str
    opener: str
    closer: str
    _: KW_ONLY
    in_prompt: bool = False
    """Whether later prompts show the model what it wrote here."""

    def __post_init__(self) -> None:
        if not all(isinstance(part, str) and part for part in (self.name, self.opener, self.closer)):
            raise InvalidRequest("a channel needs a name, an opener and a closer, none of them empty", "channels")


@dataclass(frozen=True)
class Image:
    """An image in a message or a tool's result."""

    data: bytes = field(repr=False)
    """The file as it was given."""
    media_type: str
    detail: Detail = "auto"

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.detail.encode() + self.data).digest()


@dataclass(frozen=True)
class Tool:
    """A tool as the model is told of it."""

    name: str
    parameters: Mapping[str, Any]  # a JSON Schema of an object
    description: str = ""
    strict: bool = False  # whether a schema that calls cannot be validated against is an error
    as_validated: Mapping[str, Any] | None = field(default=None, repr=False, kw_only=True)  # of a function's types
    as_sent: Mapping[str, Any] | None = field(default=None, repr=False, kw_only=True)  # of those, to a server
    grammars: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)  # Lark, by string argument

    @property
    def enforced(self) -> Mapping[str, Any]:
        """The JSON Schema that calls are held to. `parameters` is the one that the model is shown."""
        return self.parameters if self.as_validated is None else self.as_validated

    def as_openai(self) -> dict[str, Any]:
        described = {"description": self.description} if self.description else {}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": self.parameters}}


@dataclass(frozen=True)
class NamedTool:
    """The choice of one tool. It is no string, since a tool may have the name of a mode."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class Source:
    """Where a string stands in the user's text: it is `messages[message].text[start:end]`."""

    message: int
    start: int
    end: int


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made."""

    id: str
    name: str
    arguments: dict[str, Any]
    """Empty unless the call is complete."""
    _: KW_ONLY
    complete: bool = True
    """False if `text` is no JSON object, as when the reply was cut inside it."""
    overruled: tuple[str, ...] = field(default=(), compare=False)
    """Paths of arguments that the model wanted otherwise."""
    sources: Mapping[str, Source] = field(default_factory=dict, repr=False, compare=False)
    """If its tool has a quote."""
    text: str = field(default="", repr=False, compare=False)
    """The arguments as they streamed: JSON, as far as it got."""

    @property
    def shown_arguments(self) -> dict[str, Any]:
        """For a prompt. Templates and servers need an object, so text that is none becomes a string inside one."""
        return self.arguments if self.complete else {"INVALID_JSON": self.text}


Part = str | Image


@dataclass(frozen=True)
class Message:
    """One message of a chat's history."""

    role: Role
    content: str | tuple[Part, ...] = ""
    """A string unless it holds an image."""
    _: KW_ONLY
    name: str | None = None
    channels: Mapping[str, str] = field(default_factory=dict)
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    # Goes into the prompt ahead of the content, as the schema does. Kept, so that later prompts begin alike.
    preamble: str = field(default="", repr=False, compare=False)

    @property
    def text(self) -> str:
        """The content, without images."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part for part in self.content if isinstance(part, str))

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(part for part in self.parts if isinstance(part, Image))

    @property
    def reasoning(self) -> str:
        return self.channels.get(REASONING, "")

    def with_preamble(self) -> "Message":
        if not self.preamble:
            return self
        if isinstance(self.content, str):
            return replace(self, content=self.preamble + self.content)
        return replace(self, content=(self.preamble, *self.content))

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content
