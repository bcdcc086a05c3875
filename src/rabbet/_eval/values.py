"""JSON values with their numbers exact."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

from rabbet._batch.fields import Field, Shape
from rabbet._json.pointers import step
from rabbet._schemas.digits import dumps

_MAX_DEPTH = 100


def loads(text: str) -> Any:
    """Refuses what cannot be compared, such as a key that comes twice."""
    try:
        value = json.loads(text, parse_float=Decimal, parse_constant=_constant, object_pairs_hook=_object)
    except (InvalidOperation, RecursionError):
        raise ValueError("its JSON is nested too deeply, or has a number that is too large") from None
    level = [value]
    for _ in range(_MAX_DEPTH):
        if not (level := [member for part in level for _, member in members(part)]):
            return value
    raise ValueError(f"its JSON is nested deeper than {_MAX_DEPTH} levels")


def brief(value: Any) -> str:
    text = dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:59]}…"


def members(value: Any) -> Iterable[tuple[str | int, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def is_empty(value: Any) -> bool:
    """Null, a blank string, and an array or object with nothing else in it all say that there is no value."""
    if isinstance(value, dict | list):
        return all(is_empty(member) for _, member in members(value))
    return value is None or (isinstance(value, str) and not value.strip())


def places(value: Any, shape: Shape, field: Field = (), pointer: str = "") -> Iterator[tuple[Field, str, Any]]:
    """The value and all its parts, each with its field and its JSON Pointer."""
    yield field, pointer, value
    for key, member in members(value):
        below = shape.step(key)
        yield from places(member, shape.child(below), (*field, below), pointer + step(key))


def _constant(name: str) -> Decimal | None:
    """NaN is what pandas has for no value."""
    return None if name == "NaN" else Decimal(name)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(built := dict(pairs)) < len(pairs):
        raise ValueError(f"it has the key {brief(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice")
    return built
