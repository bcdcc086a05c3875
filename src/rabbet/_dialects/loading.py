"""Finds a model's dialect: the caller's, a written one, or one inferred from its template."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pydantic

from rabbet._constraints.matcher import Matchers
from rabbet._core.errors import TemplateError
from rabbet._core.vocabulary import Vocabulary
from rabbet._dialects.builtin import GENERIC_CALLS, WRITTEN
from rabbet._dialects.detection import THINK, infer
from rabbet._dialects.dialect import Dialect
from rabbet._dialects.explanation import Explanation, explanation
from rabbet._dialects.markup import NAME
from rabbet._dialects.verify import fault_in_calls
from rabbet._templates.jinja import JinjaTemplate
from rabbet._templates.template import Template

DialectSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Finding:
    dialect: Dialect
    origin: Literal["given", "written", "inferred", "explained", "generic"]
    fault: str = ""  # why tools cannot be used
    explanation: Explanation | None = None


def describe(template: Template | None, vocabulary: Vocabulary, matchers: Matchers) -> Finding:
    """Inferred calls are not yet verified, which takes the time to set up masks."""
    if not isinstance(template, JinjaTemplate):
        thinks = template and "<think>" in vocabulary.specials
        return Finding(Dialect(reasoning=THINK if thinks else None, calls=(GENERIC_CALLS,)), "generic")
    if not template.stands_alone:
        thought = THINK if "</think>" in template.source else None
        return Finding(Dialect(reasoning=thought), "generic", "it cannot be probed without variables")
    if not template.capabilities.writes_calls:
        told = explanation(template) if template.capabilities.shows_tools else None
        dialect = replace(infer(template, vocabulary)[0], calls=(told.calls if told else GENERIC_CALLS,))
        return Finding(dialect, "explained" if told else "generic", explanation=told)
    for mark, written in WRITTEN:
        if mark in template.source and not fault_in_calls(written, template, matchers):
            return Finding(written, "written")
    dialect, fault = infer(template, vocabulary)
    return Finding(dialect, "inferred", fault)


def given(dialect: Dialect, template: Template | None) -> Finding:
    """The template's explanation stands only if it is of the same calls."""
    told = explanation(template) if isinstance(template, JinjaTemplate) else None
    return Finding(dialect, "given", explanation=told if told and told.calls in dialect.calls else None)


def verified(finding: Finding, template: Template | None, matchers: Matchers) -> Finding:
    if finding.origin == "inferred" and not finding.fault and isinstance(template, JinjaTemplate):
        return replace(finding, fault=fault_in_calls(finding.dialect, template, matchers))
    return finding


def read_dialect(source: DialectSource) -> Dialect:
    """A caller's description, as `rabbet inspect --dialect-only` prints it."""
    try:
        data = dict(source) if isinstance(source, Mapping) else json.loads(Path(source).expanduser().read_bytes())
        dialect = pydantic.TypeAdapter(Dialect).validate_python(data, extra="forbid")
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise TemplateError(
            f"the dialect is malformed at /{'/'.join(map(str, fault['loc']))}: {fault['msg']}"
        ) from error
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise TemplateError(f"cannot read the dialect {source!s:.200}: {getattr(error, 'strerror', error)}") from error
    if fault_found := _incoherence(dialect):
        raise TemplateError(f"the dialect is malformed: {fault_found}")
    return dialect


def _incoherence(dialect: Dialect) -> str:
    if dialect.reasoning and not dialect.reasoning.closer.strip():
        return "reasoning needs a closer"
    if not all(text.opener for text in dialect.texts) or not all(dialect.ends):
        return "a text's opener and an end cannot be empty"
    for calls in dialect.calls:
        arguments = calls.arguments
        if NAME not in calls.header:
            return f"a header must hold {NAME}"
        if not calls.opener.strip() and not dialect.texts:
            return "calls need an opener"
        if (
            not (arguments.assign and arguments.separator and arguments.closer and arguments.empty)
            or calls.separator == ""
        ):
            return "assign, separator, closer and empty need some markup"
        if arguments.bare_strings and not arguments.string_end.strip():
            return "with bare strings, separator and closer must begin alike"
        if arguments.notation in ("fenced", "elements") and not arguments.fence:
            return f"the {arguments.notation} notation needs a fence"
        if arguments.notation == "elements" and not arguments.closer.startswith(f"{arguments.fence}</"):
            return "the closer of elements must be a closing tag, after the fence"
    return ""
