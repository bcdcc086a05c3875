"""Runs a Jinja template in the environment that transformers gives it, except that lists can be changed."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from rabbet._core.errors import TemplateError
from rabbet._core.vocabulary import Vocabulary
from rabbet._templates.escaping import plain


class Sandbox:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _refuse,
            "documents": None,
            "bos_token": vocabulary.bos.text if vocabulary.bos else "",
            "eos_token": vocabulary.eos.text if vocabulary.eos else "",
        }
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is malformed at line {error.lineno}: {_line(error)}") from error
        except (SyntaxError, RecursionError, ValueError) as error:  # from Python, which Jinja compiles to
            raise TemplateError(f"the chat template is malformed: {_line(error)}") from error

    def run(self, variables: Mapping[str, Any], now: datetime) -> str:
        clock = {
            "strftime_now": lambda form: now.strftime(form),
            "date_string": f"{now:%d %b %Y}",
            "current_date": f"{now:%Y-%m-%d}",
            "datetime": f"{now:%b %d %Y %H:%M:%S}",
        }
        try:
            return self._template.render({**clock, **variables})
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template refuses this conversation: {_line(error)}") from error


class _Environment(SandboxedEnvironment):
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


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _line(error: Exception) -> str:
    """Templates quote messages in their errors."""
    text = plain(str(getattr(error, "message", None) or error)) or type(error).__name__
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())
