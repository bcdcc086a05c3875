"""The types that every kind of chat template takes and gives."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

from rabbet._core.messages import Channel, Message, ToolCall, ToolChoice
from rabbet._core.vocabulary import Prompt

Json = dict[str, Any]
Messages = Sequence[Message]
PROBE_TIME = datetime(2025, 1, 1)  # fixed, so that two renderings differ only where their inputs do

# A message's field, or a kind of typed content: a part of type "thinking", or a block of type "thoughts".
ReasoningForm = Literal["reasoning_content", "thinking", "reasoning", "part", "block"]


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    """What a template can show, and in which form it wants its inputs. Detected once, by probing it."""

    typed_roles: frozenset[str] = frozenset()  # whose content must be a list of typed parts
    blank: str = ""  # stands for a message without text
    image_placeholder: str | None = None  # set if a message that opens with an image has a header of its own

    has_system: bool = True
    system_in_last_turn: bool = False  # it shows the system message only inside a final user message
    several_systems: bool = True  # at the start
    late_system: bool = True  # shown where it stands
    alternates: bool = False  # user and assistant must take turns, the user first
    needs_user: bool = False  # before any call, and before the reply

    # How it wants the tools: a list or None, always a list, or as JSON text in `functions`.
    tools_form: Literal["optional", "list", "json"] = "optional"
    shows_tools: bool = True
    writes_calls: bool = True
    several_calls: bool = True  # in one turn
    text_beside_calls: bool = True
    shows_results: bool = True
    string_arguments: bool = False
    null_content: bool = False  # for a call without text
    short_ids: bool = False  # nine letters or digits

    reasoning: ReasoningForm | None = None  # None if it never shows any
    needs_reasoning: bool = False  # the field must be there, even if empty
    thinking_on: Mapping[str, Any] = field(default_factory=dict)  # the variables that switch it, beside its default
    thinking_off: Mapping[str, Any] = field(default_factory=dict)
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that it knows, the lowest first


RunTemplate = Callable[[Messages, list[Json], TemplateCapabilities, Json], str]
"""Runs a Jinja template on messages, tools and other variables. Raises TemplateError."""


def date_variables(now: datetime) -> Json:
    """Under each name by which templates ask for the date."""
    formats = {"date_string": "%d %b %Y", "current_date": "%Y-%m-%d", "datetime": "%b %d %Y %H:%M:%S"}
    return {"strftime_now": lambda form: now.strftime(form)} | {name: now.strftime(f) for name, f in formats.items()}


def _in_tags(calls: Sequence[ToolCall]) -> str:
    bodies = (json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


@dataclass(frozen=True, kw_only=True)
class ToolPrompt:
    """What a template needs added if it lacks support for tools. `tools` and `usage` join the system message."""

    tools: str = ""  # escaped, like a user's text
    usage: str = ""  # not escaped, so that its example shows the model the special tokens that it is to write
    serialize_calls: Callable[[Sequence[ToolCall]], str] = _in_tags  # for a template that writes none
    result_tag: str = "tool_response"  # for one that has no tool role
    serialize_string: Callable[[str], str] = str  # for one that writes arguments without quotes or escapes


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """If the last message is the assistant's, the prompt ends inside it, for the model to continue."""

    messages: tuple[Message, ...]  # their preambles are already part of their content
    now: datetime  # the only clock that a template sees
    channels: tuple[Channel, ...] = ()  # those with `in_prompt` go back ahead of their message's text
    tools: tuple[Mapping[str, Any], ...] = ()  # as OpenAI's `{"type": "function", "function": ...}`
    tool_choice: ToolChoice = "auto"
    tool_prompt: ToolPrompt = field(default_factory=ToolPrompt)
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
    def capabilities(self) -> TemplateCapabilities: ...

    def render(self, conversation: Conversation) -> Prompt: ...
