"""`x-quote` for the validator. That is compiled once for a schema, so each reply's text reaches it by the context."""

import json
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast

from rabbet._schemas.graph.node import QUOTE
from rabbet._schemas.quotes.passages import Passages, strings_of
from rabbet._schemas.quotes.quote import Quoter

T = TypeVar("T")

_current: ContextVar["QuoteCheck | None"] = ContextVar("quote_check", default=None)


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
        """With how to mend a quote that was refused, of which the validator says nothing inside a union."""
        if self._refused is None:
            return problem
        nearest = self._passages.nearest(self._refused)
        mended = f", which has {nearest!r:.300}" if nearest else ""
        return f"{problem}; in place of {self._refused!r:.80}, copy word for word from the text{mended}"

    def with_quotes(self, value: T, text: str) -> T:
        """The typed value that was validated from this JSON text, with its quotes' offsets."""
        if not self._quoted:
            return value
        strings = strings_of(text)
        return cast(T, Quoter(self._quoted, strings, self._passages.locate(strings))(value))


def has_quotes(schema: object) -> bool:
    return f'"{QUOTE}": true' in json.dumps(schema)
