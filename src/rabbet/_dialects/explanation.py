"""Reads the syntax of calls off a template that writes none, but tells the model how to."""

import re
from dataclasses import dataclass
from datetime import datetime

from rabbet._core.errors import TemplateError
from rabbet._core.messages import Message, Tool
from rabbet._dialects.dialect import Calls
from rabbet._dialects.markup import NAME, TAG
from rabbet._templates.jinja import JinjaTemplate
from rabbet._templates.template import Conversation

_TOOL = Tool("qztool", {"type": "object", "properties": {}}, "A tool.")
_MEMBER = r'"(\w+)":\s*(?:<[^<>]*>|"[^"]*"|\{[^{}]*\}|[\w $-]+)'  # with a placeholder for its value
_EXAMPLE = re.compile(
    rf"(?:(?P<tag>{TAG.pattern})(?P<space>\s*))?(?P<list>\[\s*)?\{{{_MEMBER},\s*{_MEMBER}\}}"
    rf"(?(list)(?:,\s*\.\.\.)?(?P<end>\s*\]))(?P<closer>\s*(?:{TAG.pattern}))?"
)
_IN_WORDS = re.compile(rf"({TAG.pattern}) followed by a JSON (?:(list|array)|object)", re.IGNORECASE)
_OF_ARGUMENTS = re.compile("arg|param|input")
_RESULT_TAG = re.compile(r"<(\w*(?:response|result|output)\w*)>", re.IGNORECASE)


@dataclass(frozen=True)
class Explanation:
    calls: Calls
    result_tag: str | None
    beside_system: bool  # False if it is part of a default system message, which the caller's replaces


def explanation(template: JinjaTemplate) -> Explanation | None:
    def prompt(*systems: Message) -> str:
        messages = (*systems, Message("user", "Go."))
        conversation = Conversation(messages=messages, now=datetime(2025, 1, 1), tools=(_TOOL.as_openai(),))
        return template.text(conversation, generation_prompt=True)

    try:
        alone, beside_system = prompt(), prompt(Message("system", "Be brief."))
    except TemplateError:
        return None
    if not (calls := _calls(alone)):
        return None
    tag = _RESULT_TAG.search(alone)
    return Explanation(calls, tag[1] if tag else None, _calls(beside_system) == calls)


def _calls(prompt: str) -> Calls | None:
    for example in _EXAMPLE.finditer(prompt):
        name, arguments = sorted(re.findall(_MEMBER, example[0]), key=lambda key: bool(_OF_ARGUMENTS.search(key)))
        if _TOOL.name not in example[0] and _OF_ARGUMENTS.search(arguments):
            before = "".join(filter(None, example.group("tag", "space", "list")))
            closes = example["tag"] and example["closer"] and _are_a_pair(example["tag"], example["closer"])
            after = (example["end"] or "") + (example["closer"] if closes else "")
            return _json_calls(before, name, arguments, after, listed=bool(example["list"]))
    if said := _IN_WORDS.search(prompt):
        listed = bool(said[2])
        return _json_calls(said[1] + "[" * listed, "name", "arguments", "]" * listed, listed=listed)
    return None


def _are_a_pair(opener: str, closer: str) -> bool:
    """An example may also be followed by the end of the message that holds it."""
    words = [set(re.findall("[a-z]+", tag.lower())) - {"start", "begin", "end"} for tag in (opener, closer)]
    return words[0] == words[1]


def _json_calls(before: str, name: str, arguments: str, after: str, *, listed: bool) -> Calls:
    start, header = f'{{"{name}": "', f'{NAME}", "{arguments}": '
    if listed:
        return Calls(opener=before + start, header=header, trailer="}", separator=f", {start}", closer=after)
    return Calls(opener=before + start, header=header, trailer="}" + after)
