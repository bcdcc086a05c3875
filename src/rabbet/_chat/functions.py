"""A Python function as a tool: its schema comes from its signature and docstring."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.messages import Tool, ToolCall
from rabbet._openai.tools import checked_name, checked_parameters
from rabbet._schemas.digits import Numbers, dumps, with_digits
from rabbet._schemas.graph.normalise import normalise
from rabbet._schemas.graph.references import inlined
from rabbet._schemas.python_types.describe import Description, describe_type
from rabbet._schemas.python_types.shown import Sent
from rabbet._schemas.quotes.keyword import QuoteCheck, has_quotes
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.schema import Schema


@dataclass(frozen=True)
class CallContext:
    """What a tool may need to know of the turn that calls it."""

    passages: Passages
    validation_context: Any
    images: bool  # whether the model can see them


class ToolFailure(Exception):
    """A tool's own account of its failure, which the model is given as it is."""


class Function:
    def __init__(self, function: Callable[..., Any], where: str) -> None:
        *wrappers, inner = _layers(function)
        if (name := _own([*wrappers, inner], "__name__") or type(inner).__name__) == "<lambda>":
            raise InvalidRequest(f"{where} is a lambda, which has no name: define it with def", where)
        checked_name(name, f"the name of {where}")
        is_object = not (inspect.isroutine(inner) or inspect.isclass(inner))
        body = inner.__call__ if is_object else inner.__init__ if inspect.isclass(inner) else inner
        documented = [*wrappers, body, inner] if is_object and inspect.ismethod(body) else [*wrappers, inner]
        doc = docstring_parser.parse(_own(documented, "__doc__") or "")
        notes = {key.strip(): note.description for note in doc.params for key in note.arg_name.split(",")}
        try:
            if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
                raise ValueError("it yields, and a tool returns one result")
            fixed = {key for wrapper in wrappers for key in wrapper.keywords}  # a partial's are not the model's to set
            parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in fixed]
            names = getattr(inspect.unwrap(inner if hasattr(inner, "__wrapped__") else body), "__globals__", {})
            described = _describe({p.name: _field(p, notes.get(p.name), names) for p in parameters})
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"{name} cannot be a tool: {error}", where) from error
        self._function, self._adapter = function, described.adapter
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
        forms = _plain(described.shown), described.enforced, _plain(self._adapter.json_schema(schema_generator=Sent))
        shown, enforced, sent = (checked_parameters(each, name, where) for each in forms)
        self.tool = Tool(name, shown, (doc.description or "").strip(), as_validated=enforced, as_sent=sent)

    def bind(self, call: ToolCall, context: CallContext) -> Callable[[], Any]:
        """The call, with its arguments converted. Raises Pydantic's error if they do not fit."""
        text = dumps(with_digits(call.arguments, call.text))
        values = self._adapter.validate_json(self._numbers.for_type(text), context=context.validation_context)
        if has_quotes(self.tool.parameters):
            with QuoteCheck(context.passages) as quotes:
                Schema(self.tool.enforced).parse(text)
            values = quotes.with_quotes(values, text)
        return partial(self._function, *[values.pop(name) for name in self._positional], **values)

    @cached_property
    def _numbers(self) -> Numbers:
        return Numbers(normalise(self.tool.enforced))


def _layers(function: Any) -> Iterator[Any]:
    yield function
    if isinstance(function, partial):
        yield from _layers(function.func)


def _own(layers: list[Any], attribute: str) -> Any:
    """The outermost layer's. A partial has one only if it was given one."""
    values = (
        vars(each).get(attribute) if isinstance(each, partial) else getattr(each, attribute, None) for each in layers
    )
    return next(filter(None, values), None)


def _field(parameter: inspect.Parameter, note: str | None, names: dict[str, Any]) -> Any:
    """The parameter's type, annotated with its description and default."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise ValueError(
            f"it takes {parameter.replace(annotation=parameter.empty)}, and a tool's parameters have names"
        )
    hint = Any if parameter.annotation is parameter.empty else _resolved(parameter, names)
    extras = getattr(hint, "__metadata__", ())
    note = next((extra for extra in extras if isinstance(extra, str)), note)
    if note and not any(isinstance(extra, FieldInfo) and extra.description for extra in extras):
        hint = Annotated[hint, pydantic.Field(description=" ".join(note.split()))]
    return hint if parameter.default is parameter.empty else Annotated[hint, _default(parameter.default)]


def _resolved(parameter: inspect.Parameter, names: dict[str, Any]) -> Any:
    """One at a time, since the hints of the result and of a partial's arguments need not resolve."""
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return get_type_hints(holder, names, {}, include_extras=True)["hint"]
    except Exception as error:
        raise ValueError(f"the type hint of {parameter.name} cannot be resolved: {error}") from error


def _default(value: Any) -> Any:
    if isinstance(value, FieldInfo):
        return value
    with suppress(ValueError):
        json.dumps(pydantic.TypeAdapter(object).dump_python(value, mode="json"), allow_nan=False)
        return pydantic.Field(default=value)
    return pydantic.Field(default_factory=lambda: value)  # which keeps it out of the schema


def _describe(fields: dict[str, Any]) -> Description:
    arguments: Any = TypedDict("Arguments", fields)  # type: ignore[misc]
    try:
        return describe_type(pydantic.with_config(extra="forbid")(arguments))
    except SchemaError as error:
        if len(fields) == 1:
            raise ValueError(f"the type of {min(fields)} is not one that JSON can hold") from error
        for name, field in fields.items():
            _describe({name: field})  # to name the one at fault
        raise ValueError(str(error)) from error


def _plain(schema: dict[str, Any]) -> dict[str, Any]:
    """Without what only costs tokens, and with references written out, since many templates do not follow them."""
    return {"type": "object", **inlined(schema, without=("title", "discriminator"))}
