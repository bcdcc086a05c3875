"""Jinja chat templates, in the environment that transformers gives them."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rabbet._errors import TemplateError
from rabbet._messages import Message
from rabbet._prompt import Prompt
from rabbet._templates.shield import shield, unshield
from rabbet._vocabulary import Vocabulary


class JinjaTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is malformed at line {error.lineno}: {error.message}") from error

    def render(self, messages: Sequence[Message]) -> Prompt:
        vocabulary = self._vocabulary
        turns = [{"role": m.role, "content": shield(m._preamble + m.text, vocabulary)} for m in messages]
        try:
            rendered = self._template.render(
                messages=turns,
                add_generation_prompt=True,
                bos_token=vocabulary.bos.text if vocabulary.bos else "",
                eos_token=vocabulary.eos.text if vocabulary.eos else "",
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template refuses this conversation: {error}") from error
        return unshield(rendered, vocabulary)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
