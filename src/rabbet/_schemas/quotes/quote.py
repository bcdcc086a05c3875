"""The type of a string that must be a passage, and how a typed value comes to hold its offsets."""

from collections import defaultdict, deque
from collections.abc import Container, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import cycle
from typing import Any

import pydantic

from rabbet._core.messages import Source
from rabbet._json.pointers import step
from rabbet._schemas.graph.node import QUOTE


class Quote(str):
    """A passage of the user's text. In a reply, it equals `chat.messages[message].text[start:end]`."""

    message: int
    start: int
    end: int

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: pydantic.GetCoreSchemaHandler) -> Any:
        """A plain string's. After a validator that made quotes, Pydantic would lose both them and a `pattern`."""
        return {**handler(str), "metadata": {"pydantic_js_updates": {QUOTE: True}}}


class Quoter:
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
