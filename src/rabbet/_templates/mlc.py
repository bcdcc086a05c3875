"""MLC's conversation templates, as WebLLM reads them from `mlc-chat-config.json`."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from rabbet._core.errors import InvalidRequest, TemplateError, Unsupported
from rabbet._core.messages import Message, NamedTool
from rabbet._core.vocabulary import Piece, Prompt, Vocabulary
from rabbet._templates.escaping import END_PLACEHOLDER, IMAGE_PLACEHOLDER, Escaper, PromptEscaper
from rabbet._templates.roles import is_prefill, normalize_roles
from rabbet._templates.template import Conversation, TemplateCapabilities

_EMPTY_REASONING = "<think>\n\n</think>\n\n"
_FIELD = re.compile(r"\{(\w+)\}")


class _Roles(BaseModel):
    user: str
    assistant: str
    tool: str | None = None


class _Config(BaseModel):
    model_config = ConfigDict(strict=True)

    system_template: str = "{system_message}"
    system_message: str = ""
    system_prefix_token_ids: list[NonNegativeInt] = []
    add_role_after_system_message: bool = True
    roles: _Roles
    role_templates: dict[str, str] = {}
    role_content_sep: str = ": "
    role_empty_sep: str = ": "
    seps: Annotated[list[str], Field(min_length=1)]
    stop_str: list[str] = []
    stop_token_ids: list[NonNegativeInt] = []


class MlcTemplate:
    def __init__(self, file: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self._config = config = _read_config(file)
        self._escaper = Escaper(vocabulary)
        self._prefix = [_prefix_piece(token, vocabulary) for token in config.system_prefix_token_ids]
        bos = vocabulary.bos
        self._system_form = config.system_template.removeprefix(bos.text if bos and bos in self._prefix else "")
        self._after_image = "\n" if file.get("model_type") == "phi3_v" else ""
        self.stops = tuple(filter(None, config.stop_str))
        # A token that this model lacks can never come, so it does no harm.
        self.ends = frozenset(token for token in config.stop_token_ids if token < len(vocabulary.pieces))
        forms = [config.system_template, *config.role_templates.values()]
        self.capabilities = TemplateCapabilities(
            has_system="{system_message}" in config.system_template,
            several_systems=False,
            late_system=False,
            shows_tools=any("{function_string}" in form for form in forms),
            writes_calls=False,
            several_calls=False,
            shows_results=config.roles.tool is not None,
        )

    def render(self, conversation: Conversation) -> Prompt:
        conversation = replace(conversation, messages=tuple(map(_images_first, conversation.messages)))
        escaper = PromptEscaper(self._escaper, conversation)
        config, messages = self._config, escaper.messages
        opening = _EMPTY_REASONING if _thinking(conversation) is False else ""
        prefill = messages.pop().text if is_prefill(messages) else ""
        turns = normalize_roles(messages, self.capabilities, conversation.tool_prompt)
        functions = self._functions(conversation)
        system = turns.pop(0).text if turns and turns[0].role == "system" else config.system_message
        parts = [_fill(self._system_form, system_message=system, function_string=functions)]
        if prefill or opening:
            text = prefill if prefill.startswith("<think>") else opening + prefill
            turns.append(Message("assistant", text + END_PLACEHOLDER))
        for index, turn in enumerate(turns):
            if index or config.add_role_after_system_message or not parts[0]:
                parts += [turn.name if turn.name and turn.role != "tool" else getattr(config.roles, turn.role)]
                parts += [config.role_content_sep]
            parts += [self._body(turn, functions), config.seps[index % len(config.seps)]]
        parts += [config.roles.assistant, config.role_empty_sep]
        return escaper.to_prompt("".join(parts).partition(END_PLACEHOLDER)[0], self._prefix)

    def _body(self, turn: Message, functions: str) -> str:
        images = "".join(image[0] + self._after_image for image in IMAGE_PLACEHOLDER.finditer(turn.text))
        name = f"{turn.role}_message"
        form = self._config.role_templates.get(turn.role, f"{{{name}}}")
        return images + _fill(form, **{name: IMAGE_PLACEHOLDER.sub("", turn.text)}, function_string=functions)

    def _functions(self, conversation: Conversation) -> str:
        choice, functions = conversation.tool_choice, [tool["function"] for tool in conversation.tools]
        if choice == "none" or not functions:
            return ""
        if isinstance(choice, NamedTool):
            functions = [function for function in functions if function["name"] == choice.name]
            if not functions:
                cause = f"tool_choice names {choice.name!r:.100}, which is not among the tools"
                raise InvalidRequest(cause, "tool_choice")
        return json.dumps(self._escaper.escape_json(functions), ensure_ascii=False, separators=(",", ":"))


def _read_config(file: Mapping[str, Any]) -> _Config:
    template, overlay = file["conv_template"], file.get("conv_config") or {}
    for name, value in (("conv_template", template), ("conv_config", overlay)):
        if not isinstance(value, dict):
            raise TemplateError(f"the MLC config's {name} must be an object, not {json.dumps(value):.60}")
    try:
        config = _Config.model_validate({k: value for k, value in (template | overlay).items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(map(str, ["conv_config" if first["loc"][0] in overlay else "conv_template", *first["loc"]]))
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise TemplateError(f"the MLC config is malformed at {path!r}: {cause}") from error
    for role in _Roles.model_fields:
        if (placeholder := f"{{{role}_message}}") not in config.role_templates.get(role, placeholder):
            raise TemplateError(f"the MLC config's role_templates.{role} lacks {placeholder}")
    return config


def _prefix_piece(token: int, vocabulary: Vocabulary) -> Piece:
    if token >= len(vocabulary.pieces):
        raise TemplateError(f"the MLC config's system_prefix_token_ids holds {token}, which this model does not have")
    return vocabulary.bos if vocabulary.bos and token == vocabulary.bos.id else vocabulary.pieces[token]


def _thinking(conversation: Conversation) -> Any:
    if others := conversation.variables.keys() - {"enable_thinking"}:
        raise Unsupported(f"an MLC template has no variables, so it cannot take {min(others)!r:.100}")
    return conversation.variables.get("enable_thinking", conversation.thinking)


def _images_first(message: Message) -> Message:
    return replace(message, content=(*message.images, message.text))


def _fill(form: str, **values: str) -> str:
    """In one pass, so that a value is never read as a placeholder."""
    return _FIELD.sub(lambda found: values.get(found[1], found[0]), form)
