"""A schema, compiled."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, Generic, overload

import jsonschema_rs
import pydantic
from typing_extensions import TypeVar

from rabbet._constraints.matcher import BYTES
from rabbet._core.errors import InvalidOutput, SchemaError
from rabbet._core.salt import salted_cache
from rabbet._json.pointers import pointer
from rabbet._schemas import compiler, guards
from rabbet._schemas.decoder import Decoder
from rabbet._schemas.digits import Numbers, exact_value
from rabbet._schemas.documents import schema_in
from rabbet._schemas.errors import InvalidSchema, shown
from rabbet._schemas.files import read_file
from rabbet._schemas.gbnf.export import export
from rabbet._schemas.instruction import instruction
from rabbet._schemas.mistakes import misplaced
from rabbet._schemas.normalise import reachable, read, subschemas
from rabbet._schemas.references import LATEST_URI, declares_draft
from rabbet._schemas.rendering import render
from rabbet._schemas.sources import describe_type
from rabbet._schemas.validator import cause_of, checked_schema, graph_validator, json_text, validate

T = TypeVar("T", default=Any)


class CompiledSchema:
    """All that follows from a schema's JSON. What only some replies need is made when it is first used."""

    def __init__(self, shown: bytes, enforced: bytes | None) -> None:
        self.json = schema_in(checked_schema(shown)) if enforced is None else checked_schema(shown)
        self._enforced = self.json if enforced is None else checked_schema(enforced)
        self.root, self.liberties = read(self._enforced)
        self.numbers = Numbers(self.root)
        self.rules = compiler.compile(self.root)
        decoder = partial(Decoder, self.root, self.rules, lambda: self.validator)
        self.lenient, self.exact = decoder(), decoder(lenient=False)
        BYTES.start(f"start: {self.lenient.rule}")

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return graph_validator(self.root)

    @cached_property
    def standard(self) -> Decoder:
        """For the schema as its draft reads it, unless only what was meant makes sense."""
        root, compiled = self.root, self.rules
        if self.liberties:
            with suppress(SchemaError):
                literal = read(self._enforced, literal=True).root
                root, compiled = literal, compiler.compile(literal)
        return Decoder(root, compiled, partial(graph_validator, root), lenient=False, generating=False)

    @cached_property
    def misplaced(self) -> dict[str, str]:
        return misplaced(reachable(self.root, lambda node: (part for _, part in subschemas(node))))

    @cached_property
    def instruction(self) -> str:
        return instruction(self.json)

    @property
    def guarded(self) -> tuple[str, ...]:
        """JSON Pointers to the keywords that the grammar does not enforce exactly."""
        return tuple(sorted({f"{node.path}/{keyword}" for node, keyword in self.rules.inexact}))

    def decoder(self, *, lenient: bool = True) -> Decoder:
        """A `lenient` one takes near misses."""
        return self.lenient if lenient else self.exact


_compile = salted_cache(64)(CompiledSchema)
_described_class = lru_cache(maxsize=64)(describe_type)  # only classes: unions in another order compare equal


class Schema(Generic[T]):
    """What a reply must fit: a JSON Schema, as a dict or in a file, or any type that Pydantic can validate."""

    @overload
    def __init__(self, source: type[T], /) -> None: ...
    @overload
    def __init__(self: "Schema[Any]", source: object, /) -> None: ...
    def __init__(self, source: object, /) -> None:
        began = time.perf_counter()
        self.adapter: pydantic.TypeAdapter[Any] | None = None
        enforced = None
        if isinstance(source, str | os.PathLike):
            schema = read_file(source)
        elif isinstance(source, Mapping | bool):
            schema = source if isinstance(source, bool) else dict(source)
        else:
            described = _described_class(source) if isinstance(source, type) else describe_type(source)
            schema, enforced, self.adapter = described.shown, json_text(described.enforced), described.adapter
        self.compiled = _compile(json_text(schema), enforced)
        self.compile_seconds = time.perf_counter() - began

    @property
    def unenforced(self) -> list[str]:
        """JSON Pointers to the keywords that are checked only once a reply is whole."""
        return guards.unguarded(self.compiled.root, self.compiled.rules.inexact)

    def accepts(self, text: str) -> bool:
        """Whether the grammar and the guards take this text as it stands, for a value that the standard calls valid."""
        return self.compiled.standard.accepts(text.strip(" \t\r\n").encode(errors="replace"))

    def gbnf(self) -> str:
        """A grammar for llama.cpp. Comments at its top name the keywords that it does not enforce."""
        return export(self.compiled.root)

    @cached_property
    def standardized(self) -> "Schema[Any]":
        """For another program's decoder: one that the standard reads as this one was meant."""
        if not self.compiled.liberties:
            return self
        return Schema({"$schema": LATEST_URI} | render(self.compiled.root, plain_unions=False))

    def parse(self, text: str) -> T:
        """The value that `text` holds, of the schema's own type if it has one."""
        try:
            validate(self.compiled.validator, exact_value(text))
            numbers = self.compiled.numbers
            parsed: T = self.adapter.validate_json(numbers.for_type(text)) if self.adapter else numbers.plain(text)
        except jsonschema_rs.ValidationError as error:
            raise _misfit(pointer(error.instance_path), cause_of(error), text) from error
        except pydantic.ValidationError as error:
            raise _misfit(pointer(error.errors()[0]["loc"]), error.errors()[0]["msg"], text) from error
        except (ValueError, RecursionError) as error:
            raise InvalidOutput(f"the reply is not JSON: {error}", text) from error
        return parsed


def compile_schema(source: object) -> Schema[Any] | None:
    """For a reply to fit."""
    if source is None:
        return None
    schema = source if isinstance(source, Schema) else Schema(source)
    compiler.check_record(schema.compiled.root, schema.compiled.rules)
    if not (schema.adapter or declares_draft(schema.compiled.json)):
        for path, cause in schema.compiled.misplaced.items():
            raise InvalidSchema(f"the schema is mistaken at {shown(path)}: {cause}", path)
    return schema


def _misfit(path: str, cause: str, text: str) -> InvalidOutput:
    brief = cause if len(cause) <= 300 else f"{cause[:150]}…{cause[-150:]}"  # the reason follows the value
    return InvalidOutput(f"the reply does not fit the schema at {path or '/'}: {brief}", text)
