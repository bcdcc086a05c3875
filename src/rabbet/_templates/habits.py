"""What a template takes and shows. The defaults describe one that takes everything as OpenAI spells it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# A message's field, or a kind of typed content: a part of type "thinking", or a block of type "thoughts".
ReasoningForm = Literal["reasoning_content", "thinking", "reasoning", "part", "block"]


@dataclass(frozen=True, kw_only=True)
class Habits:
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
    keeps_old_reasoning: bool = False  # after the next user message
    thinking_on: Mapping[str, Any] = field(default_factory=dict)  # the variables that switch it, beside its default
    thinking_off: Mapping[str, Any] = field(default_factory=dict)
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that it knows, the lowest first
