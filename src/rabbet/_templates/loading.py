"""Finds the chat template that a caller means."""

import json
import os
import re
from pathlib import Path
from typing import Any

from rabbet._core.errors import TemplateError
from rabbet._core.vocabulary import Vocabulary
from rabbet._templates.jinja import JinjaTemplate
from rabbet._templates.mlc import MlcTemplate
from rabbet._templates.template import Template

_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_JINJA_TAG = re.compile(r"\{[{%]")


def read_templates(path_or_text: str | os.PathLike[str]) -> tuple[str, str | None]:
    """A Jinja template's source or an MLC config's JSON, and the template for turns with tools if that is separate."""
    text = path_or_text.removeprefix("\ufeff") if isinstance(path_or_text, str) else ""
    if not (_JSON_OBJECT.match(text) or _JINJA_TAG.search(text)):
        text = _read_file(path_or_text)
    source = _unwrap(text)
    if not isinstance(source, str):
        return text, None
    return source, _named(json.loads(text)["chat_template"], "tool_use") if _JSON_OBJECT.match(text) else None


def load_template(source: str, vocabulary: Vocabulary) -> Template:
    found = _unwrap(source)
    return JinjaTemplate(found, vocabulary) if isinstance(found, str) else MlcTemplate(found, vocabulary)


def _read_file(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        raise TemplateError(f"cannot read the chat template {os.fspath(path)!r:.200}: {cause}") from error


def _unwrap(text: str) -> str | dict[str, Any]:
    """Jinja source, bare or from a JSON file's `chat_template`, or else an MLC config."""
    if not _JSON_OBJECT.match(text):
        return _checked(text)
    try:
        config: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TemplateError(f"the chat template is malformed JSON: {error}") from error
    if "conv_template" in config:
        return config
    match config.get("chat_template"):
        case str(source):
            return _checked(source)
        case list(named):
            if (default := _named(named, "default")) is not None:
                return _checked(default)
            raise TemplateError("chat_template lists no template named 'default'")
    raise TemplateError("the chat template's JSON has no conv_template, and no text under chat_template")


def _named(templates: object, name: str) -> str | None:
    for entry in templates if isinstance(templates, list) else ():
        match entry:
            case {"name": found, "template": str(source)} if found == name:
                return source
    return None


def _checked(source: str) -> str:
    if not _JINJA_TAG.search(source):
        raise TemplateError("the chat template is neither Jinja nor a JSON object")
    return source
