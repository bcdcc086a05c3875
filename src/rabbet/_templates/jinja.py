"""Jinja chat templates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rabbet._errors import InvalidRequest, TemplateError
from rabbet._messages import Message
from rabbet._prompt import Prompt
from rabbet._templates.habits import Habits
from rabbet._templates.probe import learn
from rabbet._templates.sandbox import Sandbox
from rabbet._templates.shapes import completed, inputs
from rabbet._templates.shield import END_MARK, IMAGE_MARK, Draft, Shield
from rabbet._templates.template import Conversation
from rabbet._templates.turns import arrange, is_prefill
from rabbet._vocabulary import Vocabulary

_RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})


class JinjaTemplate:
    stops: tuple[str, ...] = ()
    ends: frozenset[int] = frozenset()

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        self._sandbox = Sandbox(source, vocabulary)
        self._shield = Shield(vocabulary)
        self._habits: Habits | None = None

    @property
    def habits(self) -> Habits:
        return self._learned({}) or Habits()

    def render(self, conversation: Conversation) -> Prompt:
        draft = Draft(self._shield, conversation.channels)
        messages = draft.messages(conversation.messages, conversation.briefing)
        if is_prefill(messages):
            return draft.prompt(self._continue(conversation, messages))
        return draft.prompt(self._run(conversation, messages, generation_prompt=True))

    def text(self, conversation: Conversation, *, generation_prompt: bool) -> str:
        """What the template writes, with every message closed. To read, never to tokenise: it is no longer shielded."""
        draft = Draft(self._shield, conversation.channels)
        messages = draft.messages(conversation.messages, conversation.briefing)
        return draft.text(self._run(conversation, messages, generation_prompt=generation_prompt))

    def _continue(self, conversation: Conversation, messages: list[Message]) -> str:
        *history, last = messages
        if last.text or last.reasoning or not history:
            text = last.text.rstrip()  # many templates would trim the rest
            marked = [*history, replace(last, content=text + END_MARK)]
            start, mark, _ = self._run(conversation, marked, generation_prompt=False).rpartition(END_MARK)
            if mark:
                return start + last.text[len(text) :]
        return self._run(conversation, history, generation_prompt=True) + last.text

    def _run(self, conversation: Conversation, messages: Sequence[Message], *, generation_prompt: bool) -> str:
        if reserved := _RESERVED.intersection(conversation.variables):
            raise InvalidRequest(f"the template variable {min(reserved)!r} is not the caller's to set", "variables")
        own = self._shield.data(conversation.variables)
        learned = self._learned(own)
        habits = learned or Habits()
        turns = arrange(messages, habits, conversation.briefing)
        tools = [self._shield.tool(tool) for tool in conversation.tools]
        settings = {**_switches(conversation, habits), **own, "add_generation_prompt": generation_prompt}
        try:
            rendered = self._sandbox.run(inputs(turns, tools, habits) | settings, conversation.now)
        except TemplateError:
            # Which schemas a template chokes on cannot be probed in advance, and the others should stay as given.
            if not tools:
                raise
            rendered = self._sandbox.run(inputs(turns, [*map(completed, tools)], habits) | settings, conversation.now)
        if not learned:
            raise TemplateError("the chat template does not show the user's messages")
        if habits.image_placeholder:
            return re.sub(f"{re.escape(habits.image_placeholder)}(?={IMAGE_MARK.pattern})", "", rendered)
        return rendered

    def _learned(self, variables: Mapping[str, Any]) -> Habits | None:
        """The caller's variables count only for a template that cannot render without them."""
        if self._habits is None:
            self._habits = learn(self._sandbox, {}) or (learn(self._sandbox, variables) if variables else None)
        return self._habits


def _switches(conversation: Conversation, habits: Habits) -> dict[str, Any]:
    switches: dict[str, Any] = {}
    if (thinking := conversation.thinking) is not None:
        switches = {"enable_thinking": thinking, **(habits.thinking_on if thinking else habits.thinking_off)}
    if conversation.tools and conversation.tool_choice != "auto":
        switches["tool_choice"] = "none" if conversation.tool_choice == "none" else "required"
    return switches
