"""Renders a conversation into a prompt with a Jinja chat template.

A plain turn goes through `render`, `_render`, `_run` and `_message_dict`, in that order.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from rabbet._core.errors import InvalidRequest, TemplateError
from rabbet._core.messages import Message, ToolCall
from rabbet._core.salt import salted_cache
from rabbet._core.vocabulary import Prompt, Vocabulary
from rabbet._templates.detection import detect_capabilities
from rabbet._templates.escaping import END_PLACEHOLDER, IMAGE_PLACEHOLDER, Escaper, PromptEscaper, unescape
from rabbet._templates.roles import is_prefill, normalize_roles
from rabbet._templates.template import Conversation, Json, Messages, TemplateCapabilities, date_variables
from rabbet._templates.tool_schemas import ToolSchemas, with_optional_keys

_RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})


class JinjaTemplate:
    stops: tuple[str, ...] = ()
    ends: frozenset[int] = frozenset()

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        self._template = _compile(source)
        self._escaper = Escaper(vocabulary)
        self._tool_schemas = ToolSchemas(self._run_with_fallback, self._escaper)
        self._detect_with = salted_cache(32)(lambda given: detect_capabilities(self._run, source, json.loads(given)))

    def render(self, conversation: Conversation) -> Prompt:
        """Escapes special tokens in the messages, runs the template, and splits its output at the special tokens."""
        escaper = PromptEscaper(self._escaper, conversation)
        if is_prefill(escaper.messages):
            return escaper.to_prompt(self._render_prefill(conversation, escaper.messages))
        return escaper.to_prompt(self._render(conversation, escaper.messages, generation_prompt=True))

    def _render(self, conversation: Conversation, messages: list[Message], *, generation_prompt: bool) -> str:
        """Adapts the escaped messages and the tools to what the template supports, and runs it."""
        if reserved := _RESERVED.intersection(conversation.variables):
            cause = f"the template variable {min(reserved)!r} is not the caller's to set"
            raise InvalidRequest(cause, "template_variables")
        given = self._escaper.escape_json(conversation.variables)
        # Small probe conversations show what it supports: once, unless it needs the caller's variables to render.
        detected = self._detected or self._detect_with(json.dumps(given))
        capabilities = detected or TemplateCapabilities()

        messages = normalize_roles(messages, capabilities, conversation.tool_prompt)
        tools = [self._tool_schemas.adapt(tool, capabilities, given) for tool in conversation.tools]
        variables = date_variables(conversation.now) | _option_variables(conversation, capabilities) | given
        variables["add_generation_prompt"] = generation_prompt
        rendered = (self._run_with_fallback if tools else self._run)(messages, tools, capabilities, variables)

        if not detected:  # checked only now, since an error from the template itself would say more
            raise TemplateError("the chat template does not show the user's messages")
        if placeholder := capabilities.image_placeholder:  # the image's own tokens take its place
            return re.sub(f"{re.escape(placeholder)}(?={IMAGE_PLACEHOLDER.pattern})", "", rendered)
        return rendered

    def _run(self, messages: Messages, tools: list[Json], capabilities: TemplateCapabilities, variables: Json) -> str:
        bos, eos = self._escaper.vocabulary.bos, self._escaper.vocabulary.eos
        context = {
            "messages": [_message_dict(message, capabilities) for message in messages],
            "tools": list(tools) if tools or capabilities.tools_form == "list" else None,
            "bos_token": bos.text if bos else "",
            "eos_token": eos.text if eos else "",
        }
        if capabilities.tools_form == "json":
            context["functions"] = json.dumps([tool["function"] for tool in tools], indent=4, ensure_ascii=False)
        try:
            return self._template.render(context | variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template refuses this conversation: {_one_line(error)}") from error

    def _run_with_fallback(
        self, messages: Messages, tools: list[Json], capabilities: TemplateCapabilities, variables: Json
    ) -> str:
        """Some templates fail on a tool's schema that lacks optional keys. All others get the schema as given."""
        try:
            return self._run(messages, tools, capabilities, variables)
        except TemplateError:
            return self._run(messages, [*map(with_optional_keys, tools)], capabilities, variables)

    def _render_prefill(self, conversation: Conversation, messages: list[Message]) -> str:
        """Ends inside the last message, which is the assistant's, for the model to continue."""
        *history, last = messages
        if last.text or last.reasoning or not history:
            text = last.text.rstrip()  # many templates would trim the rest
            marked = [*history, replace(last, content=text + END_PLACEHOLDER)]
            start, found, _ = self._render(conversation, marked, generation_prompt=False).rpartition(END_PLACEHOLDER)
            if found:
                return start + last.text[len(text) :]
        return self._render(conversation, history, generation_prompt=True) + last.text

    def render_text(self, conversation: Conversation, *, generation_prompt: bool) -> str:
        """The template's output, with every message closed. Never tokenize it: it is no longer escaped."""
        escaper = PromptEscaper(self._escaper, conversation)
        return escaper.to_text(self._render(conversation, escaper.messages, generation_prompt=generation_prompt))

    @property
    def capabilities(self) -> TemplateCapabilities:
        return self._detected or TemplateCapabilities()

    @property
    def needs_variables(self) -> bool:
        """Whether it shows no conversation without variables from the caller."""
        return self._detected is None

    @cached_property
    def _detected(self) -> TemplateCapabilities | None:
        return detect_capabilities(self._run, self.source, {})


def _message_dict(message: Message, capabilities: TemplateCapabilities) -> Json:
    """The message as the template sees it. Plain text gives only `role` and `content`."""
    fields: Json = {"role": message.role, "content": _content(message, capabilities)}
    if message.name:
        fields["name"] = message.name
    if message.tool_calls:
        fields["tool_calls"] = [_call_dict(call, capabilities) for call in message.tool_calls]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    shown = message.role == "assistant" and (message.reasoning or capabilities.needs_reasoning)
    if shown and capabilities.reasoning not in ("part", "block"):
        # A template that showed no reasoning when probed may still show it under a caller's variables.
        fields[capabilities.reasoning or "reasoning_content"] = message.reasoning
    return fields


def _content(message: Message, capabilities: TemplateCapabilities) -> str | list[Json] | Json | None:
    text = message.text or ("" if message.tool_calls else capabilities.blank)
    parts = [{"type": "text", "text": text}]
    if message.role == "assistant" and capabilities.reasoning == "block":
        blocks = {"thoughts": message.reasoning, "response": text}
        return {"blocks": [{"type": kind, "text": block} for kind, block in blocks.items() if block]}
    if message.role == "assistant" and capabilities.reasoning == "part" and message.reasoning:
        return [{"type": "thinking", "thinking": message.reasoning}, *parts]
    if message.tool_calls and not text and capabilities.null_content:
        return None
    if message.role == "user" and capabilities.image_placeholder and IMAGE_PLACEHOLDER.match(text):
        return [{"type": "image"}, *parts]
    return parts if message.role in capabilities.typed_roles else text


def _call_dict(call: ToolCall, capabilities: TemplateCapabilities) -> Json:
    arguments = (
        json.dumps(call.arguments, ensure_ascii=False) if capabilities.string_arguments else dict(call.arguments)
    )
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _option_variables(conversation: Conversation, capabilities: TemplateCapabilities) -> Json:
    """The variables that pass `thinking` and `tool_choice` on to the template."""
    switches: Json = {}
    if (thinking := conversation.thinking) is not None:
        own = capabilities.thinking_on if thinking else capabilities.thinking_off
        switches = {"enable_thinking": thinking, **own}
    if conversation.tools and conversation.tool_choice != "auto":
        switches["tool_choice"] = "none" if conversation.tool_choice == "none" else "required"
    return switches


@lru_cache
def _compile(source: str) -> jinja2.Template:
    """In the environment that transformers gives a template, except that lists can be changed."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise_exception, "documents": None}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"the chat template is malformed at line {error.lineno}: {_one_line(error)}") from error
    except (SyntaxError, RecursionError, ValueError) as error:  # from Python, which Jinja compiles to
        raise TemplateError(f"the chat template is malformed: {_one_line(error)}") from error


class _Sandbox(SandboxedEnvironment):
    def getitem(self, obj: Any, argument: Any) -> Any:
        """A key that is missing is undefined. Jinja would make `schema['items']` the dict's method of that name."""
        if isinstance(obj, dict) and isinstance(argument, str) and argument not in obj:
            return self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)


class _Generation(Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _one_line(error: Exception) -> str:
    """Templates quote messages in their errors."""
    text = unescape(str(getattr(error, "message", None) or error)) or type(error).__name__
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())
