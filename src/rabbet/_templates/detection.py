"""Learns a template's capabilities by rendering small conversations and looking for what they said."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, get_args

from rabbet._core.arguments import Effort
from rabbet._core.errors import TemplateError
from rabbet._core.messages import REASONING, Message, Role, ToolCall
from rabbet._templates.sandbox import Sandbox
from rabbet._templates.template import ReasoningForm, TemplateCapabilities
from rabbet._templates.variables import Json, inputs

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
_NOW = datetime(2025, 1, 1)


def _word(number: int) -> str:
    """Digits, which no change of case hides."""
    return f"73914{number:02}5"


def _say(role: Role, number: int) -> Message:
    return Message(role, _word(number))


_SYSTEM, _RULE = _say("system", 1), _say("system", 2)
_ASK, _ASK_AGAIN = _say("user", 3), _say("user", 4)
_ANSWER, _ANSWER_AGAIN = _say("assistant", 5), _say("assistant", 6)
_THOUGHT, _DESCRIPTION = _word(7), _word(8)
_THINKS = {REASONING: _THOUGHT}
_CALLS = tuple(ToolCall(f"callid00{n}", "look_up", {"key": _word(10 + n)}) for n in range(2))
_RESULTS = tuple(Message("tool", _word(20 + n), name=c.name, tool_call_id=c.id) for n, c in enumerate(_CALLS))
_CALL = Message("assistant", tool_calls=_CALLS[:1])
_USE = (_ASK, _CALL, _RESULTS[0])


def _tool() -> Json:
    properties = {"key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {"type": "function", "function": {"name": "look_up", "description": _DESCRIPTION, "parameters": parameters}}


def learn(sandbox: Sandbox, variables: Mapping[str, Any]) -> TemplateCapabilities | None:
    """None if the template shows no user message in any form."""
    probe = _Probe(sandbox, variables)
    forms = [{"tools_form": form, "typed_roles": frozenset(r)} for r in ((), ["user"]) for form in _TOOLS_FORMS]
    if not probe.adopt([_ASK], forms):
        return None
    # Each step renders with what those before it learned.
    _learn_switch(probe)
    _learn_efforts(probe)
    _learn_replies(probe)
    _learn_calls(probe)
    _learn_results(probe)
    _learn_reasoning(probe)
    _learn_call_turns(probe)
    _learn_systems(probe)
    _learn_order(probe)
    _learn_images(probe)
    return probe.capabilities


class _Probe:
    def __init__(self, sandbox: Sandbox, variables: Mapping[str, Any]) -> None:
        self.capabilities = TemplateCapabilities()
        self.source = sandbox.source
        self._sandbox = sandbox
        self._variables = variables

    def note(self, **capabilities: Any) -> None:
        self.capabilities = replace(self.capabilities, **capabilities)

    def render(self, messages: Sequence[Message], extra: Json | None = None, /, **capabilities: Any) -> str:
        """Empty if the template refuses."""
        tools = [_tool()] if any(message.tool_calls for message in messages) else []
        variables = inputs(messages, tools, replace(self.capabilities, **capabilities))
        variables["add_generation_prompt"] = messages[-1].role != "assistant"
        try:
            return self._sandbox.run({**self._variables, **variables, **(extra or {})}, _NOW)
        except TemplateError:
            return ""

    def shows(self, messages: Sequence[Message], /, **capabilities: Any) -> bool:
        """Whether every text and argument comes out, in order."""
        said = [text for m in messages for text in (m.text, *(call.arguments["key"] for call in m.tool_calls))]
        return _in_order(said, self.render(messages, **capabilities))

    def adopt(self, messages: Sequence[Message], choices: Sequence[Json]) -> bool:
        """Keeps the first choice of capabilities under which the messages show."""
        for choice in choices:
            if self.shows(messages, **choice):
                self.note(**choice)
                return True
        return False

    def content_forms(self, role: Role) -> list[Json]:
        return [{}, {"typed_roles": self.capabilities.typed_roles | {role}}]


def _in_order(said: Sequence[str], rendered: str) -> bool:
    return bool(rendered and re.search(".*".join(filter(None, said)), rendered, re.DOTALL))


def _learn_replies(probe: _Probe) -> None:
    required = [{"reasoning": name, "needs_reasoning": True} for name in ("reasoning_content", "thinking", "reasoning")]
    probe.adopt([_ASK, _ANSWER, _ASK_AGAIN], [*probe.content_forms("assistant"), *required])
    probe.adopt([_ASK, Message("assistant"), _ASK_AGAIN], [{}, {"blank": " "}])


def _learn_calls(probe: _Probe) -> None:
    probe.note(shows_tools=_DESCRIPTION in probe.render([_ASK], inputs([_ASK], [_tool()], probe.capabilities)))
    arguments = _CALLS[0].arguments
    for string in (False, True):
        # A template that wants a string may print a mapping as Python does.
        if not string and repr(arguments) in probe.render(_USE) and probe.shows(_USE, string_arguments=True):
            continue
        forms = [{"string_arguments": string, "null_content": null} for null in (False, True)]
        # The wrong kind of empty content adds "None", or an empty message.
        forms.sort(key=lambda form: len(probe.render(_USE[:2], **form)))
        if probe.adopt(_USE[:2], forms) or probe.adopt(_USE, forms):
            return
    probe.note(writes_calls=False, several_calls=False)


def _learn_results(probe: _Probe) -> None:
    turn = _CALL if probe.capabilities.writes_calls else _ANSWER_AGAIN
    messages = [_ASK, turn, _RESULTS[0], _ANSWER, _ASK_AGAIN]
    probe.note(shows_results=probe.adopt(messages, probe.content_forms("tool")))


def _learn_reasoning(probe: _Probe) -> None:
    answer = replace(_ANSWER, channels=_THINKS)
    chats = [[_ASK, answer], [_ASK, replace(_CALL, channels=_THINKS), _RESULTS[0]]]
    switch = dict(probe.capabilities.thinking_on)
    for form in [probe.capabilities.reasoning] if probe.capabilities.needs_reasoning else get_args(ReasoningForm):
        rendered = [probe.render(chat, switch, reasoning=form) for chat in chats]
        # Typed content that is merely printed does not count, nor does any that costs the answer.
        printed = any(f"{_THOUGHT}{quote}}}" in text for text in rendered for quote in "'\"")
        if any(_THOUGHT in text for text in rendered) and not printed and _ANSWER.text in rendered[0]:
            probe.note(reasoning=form)
            probe.note(keeps_old_reasoning=_THOUGHT in probe.render([_ASK, answer, _ASK_AGAIN], switch))
            return


def _learn_call_turns(probe: _Probe) -> None:
    if not probe.capabilities.writes_calls:
        return
    results = _RESULTS if probe.capabilities.shows_results else ()
    long_call = replace(_CALL, tool_calls=(replace(_CALLS[0], id="call_of_another_length"),))
    spoken = replace(_CALL, content=_ANSWER_AGAIN.text, channels=_THINKS)
    said = [spoken.text, _CALLS[0].arguments["key"]]
    chats = [[_ASK, spoken, *results[:1], *later] for later in ([], [_ANSWER, _ASK_AGAIN])]
    probe.note(
        short_ids=probe.shows([_ASK, _CALL]) and not probe.shows([_ASK, long_call]),
        several_calls=probe.shows([_ASK, replace(_CALL, tool_calls=_CALLS), *results]),
        text_beside_calls=all(text in rendered for rendered in map(probe.render, chats) for text in said),
    )


def _learn_systems(probe: _Probe) -> None:
    if not probe.adopt([_SYSTEM, _ASK], probe.content_forms("system")):
        probe.note(has_system=False, several_systems=False, late_system=False)
        return
    late = [[_SYSTEM, _ASK, _ANSWER, _RULE, _ASK_AGAIN], [_ASK, _RULE], [_ASK, _RULE, _ANSWER, _SYSTEM, _ASK_AGAIN]]
    probe.note(
        system_in_last_turn=probe.shows([_ASK, _ANSWER]) and not probe.shows([_SYSTEM, _ASK, _ANSWER]),
        several_systems=probe.shows([_SYSTEM, _RULE, _ASK]),
        late_system=all(map(probe.shows, late)),
    )


def _learn_order(probe: _Probe) -> None:
    uneven = [[_ASK, _ASK_AGAIN], [_ASK, _ANSWER, _ANSWER_AGAIN, _ASK_AGAIN], [_ANSWER, _ASK]]
    userless = [[_SYSTEM]] if probe.capabilities.has_system else []
    if probe.capabilities.writes_calls and probe.capabilities.shows_results:
        userless.append([_CALL, _RESULTS[0], _ASK])
    probe.note(alternates=not all(map(probe.shows, uneven)), needs_user=not all(map(probe.shows, userless)))


def _learn_images(probe: _Probe) -> None:
    """Images travel in the text, unless a typed image changes the spacing of the header."""

    def header(images: int) -> str:
        content = [*[{"type": "image"}] * images, {"type": "text", "text": _ASK.text}]
        return probe.render([_ASK], {"messages": [{"role": "user", "content": content}]}).partition(_ASK.text)[0]

    usual, one, two = probe.render([_ASK]).partition(_ASK.text)[0], header(1), header(2)
    placeholder = two.removeprefix(one)
    bare = one.removesuffix(placeholder)
    if one != bare != usual and bare.split() == usual.split():
        probe.note(image_placeholder=placeholder)


def _learn_switch(probe: _Probe) -> None:
    usual = probe.render([_ASK])
    for name, on, off in _SWITCHES:
        # A word must be one that the template knows, not one that it merely prints.
        if isinstance(off, str) and json.dumps(off) not in probe.source.replace("'", '"'):
            continue
        with_on, with_off = (probe.render([_ASK], {name: value}) for value in (on, off))
        if with_on and with_off and with_on != with_off:
            # Where thinking is on anyway, the template's own effort stands.
            stays = name == "reasoning_effort" and usual != with_off
            probe.note(thinking_on={} if stays else {name: on}, thinking_off={name: off})
            return


def _learn_efforts(probe: _Probe) -> None:
    def render(effort: str) -> str:
        return probe.render([_ASK], {**probe.capabilities.thinking_on, "reasoning_effort": effort})

    if "reasoning_effort" not in probe.source:
        return
    unknown = render(nonsense := _word(99))
    if nonsense in unknown:  # it prints any word, and its model was taught the usual three
        probe.note(efforts=("low", "medium", "high"))
    else:
        probe.note(efforts=tuple(effort for effort in get_args(Effort)[1:] if render(effort) not in ("", unknown)))
