"""A validated value as JSON data again, for output that must show what the type's validators made of it."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import pydantic

from rabbet._core.errors import InvalidOutput
from rabbet._schemas.digits import Written


def dump(adapter: pydantic.TypeAdapter[Any], value: object) -> Any:
    try:
        text = adapter.dump_json(value, by_alias=True, warnings=False)
    except ValueError as error:
        raise InvalidOutput(f"the validated value cannot be written as JSON: {error!s:.300}") from error
    return _as_asked(value, json.loads(text, parse_float=Written))


def _as_asked(value: Any, dumped: Any) -> Any:
    """Fields have the names that the schema gives them, which are a table's columns, and a `Decimal` is a number."""
    match value, dumped:
        case pydantic.RootModel(), _:
            return _as_asked(value.root, dumped)
        case pydantic.BaseModel(), dict():
            fields = {key: (asked, getattr(value, name, None)) for name, key, asked in _names(type(value))}
            members = ((*fields.get(key, (key, None)), member) for key, member in dumped.items())
            return {asked: _as_asked(own, member) for asked, own, member in members}
        case dict(), dict() if len(value) == len(dumped):
            return dict(zip(dumped, map(_as_asked, value.values(), dumped.values()), strict=True))
        case list() | tuple(), list() if len(value) == len(dumped):
            return list(map(_as_asked, value, dumped))
        case Decimal(), str() if value.is_finite() and dumped == str(value):
            return Written(dumped)
    return dumped


def _names(model: type[pydantic.BaseModel]) -> Iterator[tuple[str, str, str]]:
    """Each field's own name, its key in a dump, and its key in the schema."""
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias]
        yield name, field.serialization_alias or name, next((each for each in choices if isinstance(each, str)), name)
