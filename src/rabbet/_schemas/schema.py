"""`Schema`, and all that is compiled from one.

A Python type or a file becomes JSON (`python_types`, `graph.documents`), which is normalised to a graph (`graph`) and
compiled to rules (`compiler`). The grammars (`llguidance`, `gbnf`) print the rules; `guards` enforce the rest.
"""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Generic, overload

import jsonschema_rs
import pydantic
from typing_extensions import TypeForm, TypeVar

from rabbet._constraints.guard import Violation
from rabbet._constraints.matcher import BYTES
from rabbet._core.errors import InvalidOutput, SchemaError
from rabbet._core.salt import salted_cache
from rabbet._json.pointers import pointer, steps_of
from rabbet._schemas import compiler, guards
from rabbet._schemas.compiler import Compiled
from rabbet._schemas.completion import Completers
from rabbet._schemas.digits import Numbers, exact_value
from rabbet._schemas.errors import display_path, invalid
from rabbet._schemas.formats import notation_note
from rabbet._schemas.gbnf.grammar import export
from rabbet._schemas.graph.documents import checked_schema, json_text, read_file, schema_in
from rabbet._schemas.graph.node import QUOTE, JsonSchema, descendants
from rabbet._schemas.graph.normalise import read
from rabbet._schemas.graph.references import LATEST_URI, Document, declares_draft
from rabbet._schemas.guards.tracker import Tracker
from rabbet._schemas.lint import misplaced
from rabbet._schemas.llguidance.grammar import answer_rule
from rabbet._schemas.python_types.describe import describe_type
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.shapes import Shape
from rabbet._schemas.validator import cause_of, render, validate

T = TypeVar("T", default=Any)

_ON_QUOTES = f'Copy each "{QUOTE}" string word for word from the text.\n'
# Without this, a model invents items for a list that has a default. Stronger words make it skip real ones.
_ON_LISTS = "Use [] for a list if the text has no items for it. Never make up items, unless you are asked to.\n"


class Schema(Generic[T]):
    """What a reply must fit: a JSON Schema, as a dict or in a file, or any type that Pydantic can validate."""

    @overload
    def __init__(self, source: type[T] | str, /) -> None: ...
    @overload
    def __init__(self, source: TypeForm[T], /) -> None: ...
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
        return export(self.compiled.rules)

    @cached_property
    def standardized(self) -> "Schema[Any]":
        """For another program's decoder: one that the standard reads as this one was meant."""
        if not self.compiled.deviations:
            return self
        return Schema({"$schema": LATEST_URI} | render(self.compiled.root, plain_unions=False, annotated=True))

    def parse(self, text: str, context: object = None) -> T:
        """The value that `text` holds, of the schema's own type if it has one. Its validators get `context`."""
        try:
            validate(self.compiled.validator, exact_value(text))
            numbers, adapter = self.compiled.numbers, self.adapter
            parsed: T = (
                adapter.validate_json(numbers.for_type(text), context=context) if adapter else numbers.plain(text)
            )
        except jsonschema_rs.ValidationError as error:
            raise _invalid_output(pointer(error.instance_path), cause_of(error), text) from error
        except pydantic.ValidationError as error:
            raise _invalid_output(pointer(error.errors()[0]["loc"]), error.errors()[0]["msg"], text) from error
        except (ValueError, RecursionError) as error:
            raise InvalidOutput(f"the reply is not JSON: {error}", text) from error
        return parsed


def compile_schema(source: object) -> Schema[Any] | None:
    """The schema for a reply. Beyond `Schema`, it refuses mistakes that would leave a reply unconstrained."""
    if source is None:
        return None
    schema = source if isinstance(source, Schema) else Schema(source)
    compiler.check_record(schema.compiled.rules)
    if not (schema.adapter or declares_draft(schema.compiled.json)):
        for path, cause in schema.compiled.misplaced.items():
            raise invalid("mistaken", path, cause)
    return schema


def _invalid_output(path: str, cause: str, text: str) -> InvalidOutput:
    brief = cause if len(cause) <= 300 else f"{cause[:150]}…{cause[-150:]}"  # the reason follows the value
    return InvalidOutput(f"the reply does not fit the schema at {display_path(path)}: {brief}", text)


class Decoder:
    """The grammar, guards and completers that constrain one reply. `Shape` says what the flags mean."""

    def __init__(self, compiled: Compiled, *, lenient: bool = True, generating: bool = True) -> None:
        self.compiled = compiled
        self.shape = Shape((compiled.rule,), lenient=lenient, generating=generating)

    @cached_property
    def rule(self) -> str:
        return answer_rule(self.shape)

    @cached_property
    def rule_with_whole_keys(self) -> str:
        """Slower for a large object, but it may stand beside other rules for keys. See `llguidance.keys`."""
        return answer_rule(self.shape, whole_keys=True)

    @cached_property
    def guard(self) -> Tracker:
        return guards.start(self.compiled.root, self.compiled.guarded, self.shape)

    @cached_property
    def tagged_guard(self) -> Tracker:
        """For arguments that stand between tags, where the grammar cannot count a string's length."""
        return guards.start(self.compiled.root, self.compiled.guarded | self.compiled.counted, self.shape)

    @cached_property
    def completers(self) -> Completers:
        return Completers(self.compiled.root, self.rule, self.shape, self.guard, self.compiled.validator())

    def accepts(self, text: bytes) -> bool:
        matcher = BYTES.start(f"start: {self.rule}")
        if not (matcher.consume(text) and matcher.accepting):
            return False
        guard = self.guard.feed(text)
        return not isinstance(guard, Violation) and guard.end() is None


class CompiledSchema:
    """All that follows from a schema's JSON. What only some replies need is made when it is first used."""

    def __init__(self, shown: bytes, enforced: bytes | None) -> None:
        self.json = schema_in(checked_schema(shown)) if enforced is None else checked_schema(shown)
        self._enforced = self.json if enforced is None else checked_schema(enforced)
        self.root, self.deviations = read(self._enforced)
        self.numbers = Numbers(self.root)
        self.rules = compiler.compile(self.root)
        self.lenient, self.exact = Decoder(self.rules), Decoder(self.rules, lenient=False)
        BYTES.start(f"start: {self.lenient.rule}")

    @property
    def validator(self) -> jsonschema_rs.Validator:
        return self.rules.validator()

    @cached_property
    def standard(self) -> Decoder:
        """For the schema read strictly by its draft, or as it was meant if that reading is an error."""
        rules = self.rules
        if self.deviations:
            with suppress(SchemaError):
                rules = compiler.compile(read(self._enforced, literal=True).root)
        return Decoder(rules, lenient=False, generating=False)

    @cached_property
    def misplaced(self) -> dict[str, str]:
        return misplaced(descendants(self.root))

    @cached_property
    def instruction(self) -> str:
        shown = json.dumps(_without_distractions(self.json), ensure_ascii=False)
        notes = _ON_QUOTES * has_quotes(self.json) + _ON_LISTS * ('"default": []' in shown)
        notes += f"{notation}\n" if (notation := notation_note(self.json)) else ""
        return f"Answer with JSON that follows this schema:\n{shown}\n{notes}\n"

    @property
    def guarded(self) -> tuple[str, ...]:
        """JSON Pointers to the keywords that the grammar does not enforce exactly."""
        return tuple(sorted({f"{node.path}/{keyword}" for node, keyword in self.rules.inexact}))

    def decoder(self, *, lenient: bool = True) -> Decoder:
        """A `lenient` one takes near misses, such as "36" for 36, which its guards repair."""
        return self.lenient if lenient else self.exact


_compile = salted_cache(64)(CompiledSchema)
_described_class = lru_cache(maxsize=64)(describe_type)  # only classes: unions in another order compare equal


def _without_distractions(schema: JsonSchema) -> JsonSchema:
    """Small models copy these: the title "Full Name" that Pydantic gives `full_name`, and Zod's `$schema`."""
    copy: JsonSchema = json.loads(json.dumps(schema))
    for path, place in Document(copy).places.items():
        if path and place.schema.get("title") == steps_of(path)[-1].title().replace("_", " "):
            del place.schema["title"]
    if isinstance(copy, dict):
        copy.pop("$schema", None)
    return copy
