"""Detects a template's capabilities by rendering small conversations and searching the output for their text."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, get_args

from rabbet._core.arguments import Effort
from rabbet._core.errors import TemplateError
from rabbet._core.messages import REASONING, Message, Role, Tool, ToolCall
from rabbet._templates.template import (
    PROBE_TIME,
    Json,
    ReasoningForm,
    RunTemplate,
    TemplateCapabilities,
    date_variables,
)

# Names and values by which templates switch thinking on and off, the commonest first.
_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("disable_reasoning", False, True),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "minimal"),
)
_TOOLS_FORMS = ("optional", "list", "json")


def _word(number: int) -> str:
    """Digits, which no change of case hides."""
    return f"73914{number:02}5"


def _message(role: Role, number: int) -> Message:
    return Message(role, _word(number))


_SYSTEM, _SYSTEM_2 = _message("system", 1), _message("system", 2)
_USER, _USER_2 = _message("user", 3), _message("user", 4)
_ANSWER, _ANSWER_2 = _message("assistant", 5), _message("assistant", 6)
_REASONING, _DESCRIPTION = _word(7), _word(8)
_CHANNELS = {REASONING: _REASONING}
_CALLS = tuple(ToolCall(f"callid00{n}", "look_up", {"key": _word(10 + n)}) for n in range(2))
_RESULTS = tuple(Message("tool", _word(20 + n), name=c.name, tool_call_id=c.id) for n, c in enumerate(_CALLS))
_CALL = Message("assistant", tool_calls=_CALLS[:1])
_KEY = {"key": {"type": "string", "description": "A key."}}
_TOOL = Tool("look_up", {"type": "object", "properties": _KEY, "required": ["key"]}, _DESCRIPTION).as_openai()
_TOOL_USE = (_USER, _CALL, _RESULTS[0])


def detect_capabilities(run: RunTemplate, source: str, variables: Json) -> TemplateCapabilities | None:
    """None if the template shows no user message in any form."""
    probe = _Probe(run, source, variables)
    forms = [{"tools_form": form, "typed_roles": frozenset(r)} for r in ((), ["user"]) for form in _TOOLS_FORMS]
    if not probe.adopt([_USER], forms):
        return None
    # Each step renders with what those before it detected.
    _detect_thinking_switch(probe)
    _detect_efforts(probe)
    _detect_replies(probe)
    _detect_calls(probe)
    _detect_results(probe)
    _detect_reasoning(probe)
    _detect_call_turns(probe)
    _detect_systems(probe)
    _detect_order(probe)
    _detect_images(probe)
    return probe.capabilities


class _Probe:
    """Renders conversations under the capabilities detected so far."""

    def __init__(self, run: RunTemplate, source: str, variables: Json) -> None:
        self.capabilities = TemplateCapabilities()
        self.source = source
        self._run = run
        self._variables = date_variables(PROBE_TIME) | variables

    def update(self, **capabilities: Any) -> None:
        self.capabilities = replace(self.capabilities, **capabilities)

    def render(
        self, messages: Sequence[Message], extra: Json | None = None, /, *, with_tool: bool = False, **capabilities: Any
    ) -> str:
        """Empty if the template refuses. `extra` are variables, and `capabilities` hold for this rendering only."""
        tools = [deepcopy(_TOOL)] if with_tool or any(message.tool_calls for message in messages) else []
        variables = {**self._variables, "add_generation_prompt": messages[-1].role != "assistant", **(extra or {})}
        try:
            return self._run(messages, tools, replace(self.capabilities, **capabilities), variables)
        except TemplateError:
            return ""

    def shows(self, messages: Sequence[Message], /, **capabilities: Any) -> bool:
        """Whether every text and argument comes out, in order."""
        texts = [text for m in messages for text in (m.text, *(call.arguments["key"] for call in m.tool_calls))]
        rendered = self.render(messages, **capabilities)
        return bool(rendered and re.search(".*".join(filter(None, texts)), rendered, re.DOTALL))

    def adopt(self, messages: Sequence[Message], choices: Sequence[Json]) -> bool:
        """Keeps the first choice of capabilities under which the messages show."""
        for choice in choices:
            if self.shows(messages, **choice):
                self.update(**choice)
                return True
        return False

    def content_forms(self, role: Role) -> list[Json]:
        return [{}, {"typed_roles": self.capabilities.typed_roles | {role}}]


def _detect_thinking_switch(probe: _Probe) -> None:
    usual = probe.render([_USER])
    for name, on, off in _SWITCHES:
        # A word must be one that the template knows, not one that it merely prints.
        if isinstance(off, str) and json.dumps(off) not in probe.source.replace("'", '"'):
            continue
        with_on, with_off = (probe.render([_USER], {name: value}) for value in (on, off))
        if with_on and with_off and with_on != with_off:
            # Where thinking is on anyway, the template's own effort stands.
            stays = name == "reasoning_effort" and usual != with_off
            probe.update(thinking_on={} if stays else {name: on}, thinking_off={name: off})
            return


def _detect_efforts(probe: _Probe) -> None:
    def render(effort: str) -> str:
        return probe.render([_USER], {**probe.capabilities.thinking_on, "reasoning_effort": effort})

    if "reasoning_effort" not in probe.source:
        return
    unknown = render(nonsense := _word(99))
    if nonsense in unknown:  # it prints any word, and its model was taught the usual three
        probe.update(efforts=("low", "medium", "high"))
    else:
        probe.update(efforts=tuple(effort for effort in get_args(Effort)[1:] if render(effort) not in ("", unknown)))


def _detect_replies(probe: _Probe) -> None:
    required = [{"reasoning": name, "needs_reasoning": True} for name in ("reasoning_content", "thinking", "reasoning")]
    probe.adopt([_USER, _ANSWER, _USER_2], [*probe.content_forms("assistant"), *required])
    probe.adopt([_USER, Message("assistant"), _USER_2], [{}, {"blank": " "}])


def _detect_calls(probe: _Probe) -> None:
    probe.update(shows_tools=_DESCRIPTION in probe.render([_USER], with_tool=True))
    arguments = _CALLS[0].arguments
    for string in (False, True):
        # A template that wants a string may print a mapping as Python does.
        if not string and repr(arguments) in probe.render(_TOOL_USE) and probe.shows(_TOOL_USE, string_arguments=True):
            continue
        forms = [{"string_arguments": string, "null_content": null} for null in (False, True)]
        # The wrong kind of empty content adds "None", or an empty message.
        forms.sort(key=lambda form: len(probe.render(_TOOL_USE[:2], **form)))
        if probe.adopt(_TOOL_USE[:2], forms) or probe.adopt(_TOOL_USE, forms):
            return
    probe.update(writes_calls=False, several_calls=False)


def _detect_results(probe: _Probe) -> None:
    turn = _CALL if probe.capabilities.writes_calls else _ANSWER_2
    messages = [_USER, turn, _RESULTS[0], _ANSWER, _USER_2]
    probe.update(shows_results=probe.adopt(messages, probe.content_forms("tool")))


def _detect_reasoning(probe: _Probe) -> None:
    answer = replace(_ANSWER, channels=_CHANNELS)
    chats = [[_USER, answer], [_USER, replace(_CALL, channels=_CHANNELS), _RESULTS[0]]]
    switch = dict(probe.capabilities.thinking_on)
    for form in [probe.capabilities.reasoning] if probe.capabilities.needs_reasoning else get_args(ReasoningForm):
        rendered = [probe.render(chat, switch, reasoning=form) for chat in chats]
        # Typed content that is merely printed does not count, nor does any that costs the answer.
        printed = any(f"{_REASONING}{quote}}}" in text for text in rendered for quote in "'\"")
        if any(_REASONING in text for text in rendered) and not printed and _ANSWER.text in rendered[0]:
            probe.update(reasoning=form)
            return


def _detect_call_turns(probe: _Probe) -> None:
    if not probe.capabilities.writes_calls:
        return
    results = _RESULTS if probe.capabilities.shows_results else ()
    long_call = replace(_CALL, tool_calls=(replace(_CALLS[0], id="call_of_another_length"),))
    with_text = replace(_CALL, content=_ANSWER_2.text, channels=_CHANNELS)
    texts = [with_text.text, _CALLS[0].arguments["key"]]
    chats = [[_USER, with_text, *results[:1], *later] for later in ([], [_ANSWER, _USER_2])]
    probe.update(
        short_ids=probe.shows([_USER, _CALL]) and not probe.shows([_USER, long_call]),
        several_calls=probe.shows([_USER, replace(_CALL, tool_calls=_CALLS), *results]),
        text_beside_calls=all(text in rendered for rendered in map(probe.render, chats) for text in texts),
    )


def _detect_systems(probe: _Probe) -> None:
    if not probe.adopt([_SYSTEM, _USER], probe.content_forms("system")):
        probe.update(has_system=False, several_systems=False, late_system=False)
        return
    late = [
        [_SYSTEM, _USER, _ANSWER, _SYSTEM_2, _USER_2],
        [_USER, _SYSTEM_2],
        [_USER, _SYSTEM_2, _ANSWER, _SYSTEM, _USER_2],
    ]
    probe.update(
        system_in_last_turn=probe.shows([_USER, _ANSWER]) and not probe.shows([_SYSTEM, _USER, _ANSWER]),
        several_systems=probe.shows([_SYSTEM, _SYSTEM_2, _USER]),
        late_system=all(map(probe.shows, late)),
    )


def _detect_order(probe: _Probe) -> None:
    uneven = [[_USER, _USER_2], [_USER, _ANSWER, _ANSWER_2, _USER_2], [_ANSWER, _USER]]
    userless = [[_SYSTEM]] if probe.capabilities.has_system else []
    if probe.capabilities.writes_calls and probe.capabilities.shows_results:
        userless.append([_CALL, _RESULTS[0], _USER])
    probe.update(alternates=not all(map(probe.shows, uneven)), needs_user=not all(map(probe.shows, userless)))


def _detect_images(probe: _Probe) -> None:
    """Images are passed inside the text, unless a typed image changes the spacing of the header."""

    def header(images: int) -> str:
        content = [*[{"type": "image"}] * images, {"type": "text", "text": _USER.text}]
        return probe.render([_USER], {"messages": [{"role": "user", "content": content}]}).partition(_USER.text)[0]

    usual, one, two = probe.render([_USER]).partition(_USER.text)[0], header(1), header(2)
    placeholder = two.removeprefix(one)
    bare = one.removesuffix(placeholder)
    if one != bare != usual and bare.split() == usual.split():
        probe.update(image_placeholder=placeholder)
