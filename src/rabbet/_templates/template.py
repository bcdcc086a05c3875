"""What every kind of chat template takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from rabbet._messages import Channel, Message
from rabbet._prompt import Prompt
from rabbet._templates.habits import Habits


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """If the last message is the assistant's, the prompt ends inside it, for the model to continue."""

    messages: tuple[Message, ...]  # their preambles are already part of their content
    now: datetime  # the only clock that a template sees
    channels: tuple[Channel, ...] = ()  # those with `in_prompt` go back ahead of their message's text
    tools: tuple[Mapping[str, Any], ...] = ()  # as OpenAI's `{"type": "function", "function": ...}`
    tool_choice: str = "auto"  # or "none", "required", or a tool's name
    thinking: bool | None = None  # None leaves it to the template
    variables: Mapping[str, Any] = field(default_factory=dict)  # the caller's own, for a Jinja template


class Template(Protocol):
    @property
    def stops(self) -> tuple[str, ...]:
        """Text that ends a reply."""

    @property
    def ends(self) -> frozenset[int]:
        """Tokens that end a reply, beside the vocabulary's own."""

    @property
    def habits(self) -> Habits: ...

    def render(self, conversation: Conversation) -> Prompt: ...
