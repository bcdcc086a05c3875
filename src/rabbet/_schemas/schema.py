"""A schema, compiled."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Generic, overload

import jsonschema_rs
import pydantic
from typing_extensions import TypeVar

from rabbet._constraints.guard import Closer
from rabbet._constraints.matcher import BYTES
from rabbet._errors import InvalidOutput
from rabbet._schemas.closing import Closers
from rabbet._schemas.closing.closers import Lenient
from rabbet._schemas.node import Site
from rabbet._schemas.normalise import normalise
from rabbet._schemas.sources import describe_type, read_file
from rabbet._schemas.validator import build_validator, plain_copy, pointer

T = TypeVar("T", default=Any)

# With only one way to spell the punctuation, the grammar dictates it, and whitespace cannot run away.
_SPELLING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Schema(Generic[T]):
    """What a reply must fit: a JSON Schema, as a dict or in a file, or any type that Pydantic can validate."""

    @overload
    def __init__(self, source: type[T], /) -> None: ...
    @overload
    def __init__(self: "Schema[Any]", source: object, /) -> None: ...
    def __init__(self, source: object, /) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(source, str | os.PathLike):
            schema = read_file(source)
        elif isinstance(source, Mapping | bool):
            schema = source if isinstance(source, bool) else dict(source)
        else:
            schema, self._adapter = describe_type(source)
        self._json = plain_copy(schema)
        self._root = normalise(self._json)
        self._inexact: frozenset[Site] = frozenset()
        self._validator = build_validator(self._json)
        # A schema's own `x-guidance` is overwritten: it could switch enforcement off.
        enforced = {**self._json, "x-guidance": _SPELLING} if isinstance(self._json, dict) else self._json
        self._rule = f"%json {json.dumps({'x-guidance': _SPELLING} if enforced is True else enforced)}"
        BYTES.start(f"start: {self._rule}")

    def accepts(self, text: str) -> bool:
        """Whether the decoder could have written this text."""
        matcher = BYTES.start(f"start: {self._rule}")
        return matcher.consume(text.encode(errors="replace")) and matcher.accepting

    def _closer(self) -> Closer:
        return self._closers.start()

    @cached_property
    def _closers(self) -> Closers:
        return Closers(self._root, self._rule, getattr(self, "_guard", Lenient), self._validator)

    def _instruction(self) -> str:
        return f"Answer with JSON that follows this schema:\n{json.dumps(self._json, ensure_ascii=False)}\n\n"

    def _parse(self, text: str) -> T:
        """The value that `text` holds, of the schema's own type if it has one."""
        try:
            value = json.loads(text)
            self._validator.validate(value)
            parsed: T = self._adapter.validate_json(text) if self._adapter else value
        except jsonschema_rs.ValidationError as error:
            raise _misfit(pointer(error.instance_path), error.message, text) from error
        except pydantic.ValidationError as error:
            raise _misfit(pointer(error.errors()[0]["loc"]), error.errors()[0]["msg"], text) from error
        except (ValueError, RecursionError) as error:
            raise InvalidOutput(f"the reply is not JSON: {error}", text) from error
        return parsed


def as_schema(source: object) -> Schema[Any] | None:
    return source if source is None or isinstance(source, Schema) else Schema(source)


def _misfit(path: str, cause: str, text: str) -> InvalidOutput:
    return InvalidOutput(f"the reply does not fit the schema at {path or '/'}: {cause:.300}", text)
