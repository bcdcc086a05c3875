"""Jinja chat templates."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from rabbet._core.errors import InvalidRequest, TemplateError
from rabbet._core.messages import Message
from rabbet._core.salt import current_salt, salted_cache
from rabbet._core.vocabulary import Prompt, Vocabulary
from rabbet._templates.detection import learn
from rabbet._templates.escaping import END_MARK, IMAGE_MARK, Draft, Shield
from rabbet._templates.omissions import omitted
from rabbet._templates.roles import arrange, is_prefill
from rabbet._templates.sandbox import Sandbox
from rabbet._templates.template import Conversation, TemplateCapabilities
from rabbet._templates.variables import Json, completed, inputs

_RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})
_NOTE = "The parameters also follow this schema:"
_NOTED_TOOLS = 4096


class _Note(NamedTuple):
    text: str
    replaces_schema: bool  # the template fails on the schema in any form


class JinjaTemplate:
    stops: tuple[str, ...] = ()
    ends: frozenset[int] = frozenset()

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        self._sandbox = Sandbox(source, vocabulary)
        self._shield = Shield(vocabulary)
        self._habits_with = salted_cache(32)(lambda variables: learn(self._sandbox, json.loads(variables)))
        self._notes: dict[bytes, _Note] = {}  # by a digest of the tool

    @cached_property
    def _own_habits(self) -> TemplateCapabilities | None:
        return learn(self._sandbox, {})

    @property
    def stands_alone(self) -> bool:
        """Whether it shows a conversation without any variables of the caller's."""
        return self._own_habits is not None

    @property
    def capabilities(self) -> TemplateCapabilities:
        return self._own_habits or TemplateCapabilities()

    def render(self, conversation: Conversation) -> Prompt:
        draft = Draft(self._shield, conversation.channels)
        messages = draft.messages(conversation.messages, conversation.tool_prompt)
        if is_prefill(messages):
            return draft.prompt(self._continue(conversation, messages))
        return draft.prompt(self._run(conversation, messages, generation_prompt=True))

    def text(self, conversation: Conversation, *, generation_prompt: bool) -> str:
        """What the template writes, with every message closed. To read, never to tokenise: it is no longer shielded."""
        draft = Draft(self._shield, conversation.channels)
        messages = draft.messages(conversation.messages, conversation.tool_prompt)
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
        # The caller's variables count only for a template that cannot render without them.
        learned = self._own_habits or (self._habits_with(json.dumps(own)) if own else None)
        capabilities = learned or TemplateCapabilities()
        turns = arrange(messages, capabilities, conversation.tool_prompt)
        tools = [self._whole(self._shield.tool(tool), capabilities, own) for tool in conversation.tools]
        settings = {**_switches(conversation, capabilities), **own, "add_generation_prompt": generation_prompt}
        rendered = self._write(turns, tools, capabilities, settings, conversation.now)
        if not learned:
            raise TemplateError("the chat template does not show the user's messages")
        if capabilities.image_placeholder:
            return re.sub(f"{re.escape(capabilities.image_placeholder)}(?={IMAGE_MARK.pattern})", "", rendered)
        return rendered

    def _write(
        self,
        turns: Sequence[Message],
        tools: list[Json],
        capabilities: TemplateCapabilities,
        settings: Json,
        now: datetime,
    ) -> str:
        try:
            return self._sandbox.run(inputs(turns, tools, capabilities) | settings, now)
        except TemplateError:
            # Which schemas a template chokes on cannot be probed in advance, and the others should stay as given.
            if not tools:
                raise
            return self._sandbox.run(inputs(turns, [*map(completed, tools)], capabilities) | settings, now)

    def _whole(self, tool: Json, capabilities: TemplateCapabilities, variables: Json) -> Json:
        """The tool, with what the template leaves out of its schema, or cannot take, in its description."""
        key = hashlib.sha256(ascii((current_salt(), tool, variables)).encode()).digest()
        if (note := self._notes.get(key)) is None:
            if len(self._notes) > _NOTED_TOOLS:
                self._notes.clear()
            note = self._notes[key] = self._note(tool, capabilities, variables)
        if note.replaces_schema:
            tool = _with_function(tool, parameters=_no_parameters())
        description = f"{tool['function'].get('description') or ''} {note.text}".lstrip()
        return _with_function(tool, description=description) if note.text else tool

    def _note(self, tool: Json, capabilities: TemplateCapabilities, variables: Json) -> _Note:
        def render(schema: Json) -> str:
            tools, settings = [_with_function(tool, parameters=schema)], {**variables, "add_generation_prompt": True}
            try:
                return self._write([Message("user", "?")], tools, capabilities, settings, datetime(2025, 1, 1))
            except TemplateError:
                return ""

        schema = tool["function"].get("parameters") or {}
        usual = render(schema)
        rest = capabilities.shows_tools and (omitted(schema, usual, render) if usual else schema)
        text = self._shield.text(f"{_NOTE} {json.dumps(rest, ensure_ascii=False)}") if rest else ""
        return _Note(text, replaces_schema=not usual)


def _no_parameters() -> Json:
    return {"type": "object", "properties": {}}


def _with_function(tool: Json, **fields: Any) -> Json:
    return {**tool, "function": {**tool["function"], **fields}}


def _switches(conversation: Conversation, capabilities: TemplateCapabilities) -> dict[str, Any]:
    switches: dict[str, Any] = {}
    if (thinking := conversation.thinking) is not None:
        switches = {
            "enable_thinking": thinking,
            **(capabilities.thinking_on if thinking else capabilities.thinking_off),
        }
    if conversation.tools and conversation.tool_choice != "auto":
        switches["tool_choice"] = "none" if conversation.tool_choice == "none" else "required"
    return switches
