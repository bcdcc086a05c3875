"""The `x-quote` keyword: its Python type, its validation, and the offsets that a validated value is given."""

import json
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from contextvars import ContextVar
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import cycle
from typing import Any, Self, TypeVar, cast

import pydantic

from rabbet._core.messages import Source
from rabbet._json.pointers import step
from rabbet._schemas.graph.node import QUOTE
from rabbet._schemas.quotes.passages import Passages, strings_of

T = TypeVar("T")

# A validator is compiled once for a schema, so each reply's passages reach it through the context.
_current: ContextVar["QuoteCheck | None"] = ContextVar("quote_check", default=None)


class Quote(str):
    """A passage of the user's text. In a reply, it equals `chat.messages[message].text[start:end]`."""

    message: int
    start: int
    end: int

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: pydantic.GetCoreSchemaHandler) -> Any:
        """That of a plain string: with a validator that made quotes, Pydantic would lose them and any `pattern`."""
        return {**handler(str), "metadata": {"pydantic_js_updates": {QUOTE: True}}}


def has_quotes(schema: object) -> bool:
    return f'"{QUOTE}": true' in json.dumps(schema)


class QuoteKeyword:
    """Outside a `QuoteCheck` there is no text, and any string passes."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        pass

    def validate(self, instance: object) -> None:
        if isinstance(instance, str) and (check := _current.get()) and not check.admits(instance):
            raise ValueError("it is no passage of the user's text")


class QuoteCheck:
    """Within `with`, validators hold quotes to these passages."""

    def __init__(self, passages: Passages) -> None:
        self._passages = passages
        self._quoted: set[str] = set()
        self._refused: str | None = None

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def admits(self, string: str) -> bool:
        if string in self._passages:
            self._quoted.add(string)
        elif self._refused is None:
            self._refused = string
        return string in self._quoted

    def explain(self, problem: str) -> str:
        """Adds how to correct a refused quote, of which the validator says nothing inside a union."""
        if self._refused is None:
            return problem
        nearest = self._passages.nearest(self._refused)
        nearby = f", which has {nearest!r:.300}" if nearest else ""
        return f"{problem}; in place of {self._refused!r:.80}, copy word for word from the text{nearby}"

    def with_quotes(self, value: T, text: str) -> T:
        """The typed value that was validated from this JSON text, with its quotes' offsets."""
        if not self._quoted:
            return value
        strings = strings_of(text)
        return cast(T, _Quoter(self._quoted, strings, self._passages.locate(strings))(value))


class _Quoter:
    """Copies a typed value, with a `Quote` in place of each string that was validated as one."""

    def __init__(self, quoted: Container[str], strings: Mapping[str, str], sources: Mapping[str, Source]) -> None:
        self._sources: dict[str, dict[str, Source]] = defaultdict(dict)  # by string and path
        for path, string in strings.items():
            if string in quoted:
                self._sources[string][path] = sources.get(path, Source(0, 0, 0))
        # For where the value's paths are not those of its JSON, as under an alias.
        self._in_turn = {string: cycle(places.values()) for string, places in self._sources.items()}

    def __call__(self, value: Any, path: str = "") -> Any:
        kind = type(value)
        if kind is str:
            return self._quote(value, path) if value in self._in_turn else value
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self(item, path + step(index)) for index, item in enumerate(value)]
            changed = any(new is not old for new, old in zip(items, value, strict=True))
            return getattr(kind, "_make", kind)(items) if changed else value
        changes = {
            name: new
            for name, old in _members(value).items()
            if (new := self(old, path if isinstance(value, pydantic.RootModel) else path + step(name))) is not old
        }
        return _changed(value, changes) if changes else value

    def _quote(self, string: str, path: str) -> Quote:
        quote, source = Quote(string), self._sources[string].get(path, next(self._in_turn[string]))
        quote.message, quote.start, quote.end = source.message, source.start, source.end
        return quote


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, pydantic.BaseModel):
        return vars(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return value if isinstance(value, dict) else {}


def _changed(value: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy, since the value may be a default that others share. It may be frozen, too."""
    changed = copy(value)
    for name, new in changes.items():
        if isinstance(changed, dict):
            changed[name] = new
        else:
            object.__setattr__(changed, name, new)
    return changed
