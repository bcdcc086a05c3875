"""A finished job as a table: the input's columns, and beside them one for each field of the answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet._batch.answers import Answer
from rabbet._batch.fields import Shape
from rabbet._schemas.schema import Schema

_MAX_DEPTH = 3  # of objects that are spread over columns, since a schema may be recursive
_REMARKS = {"error": "error", "text": "reply", "closed": "closed", "overruled": "overruled"}  # by field of a line

Key = tuple[str, ...]  # ("id",), ("input", name), ("value", *path) or a remark's
Pairs = Callable[[], Iterable[tuple[dict[str, Any], Answer]]]


@dataclass(frozen=True, slots=True)
class Column:
    key: Key
    name: str
    types: frozenset[str]  # of JSON, that the schema allows there


class Sheet:
    """`pairs` gives each row's fields with its answer, again and again. Other columns have the names in `taken`."""

    def __init__(self, pairs: Pairs, schema: Schema | None, *, with_ids: bool, taken: Sequence[str] = ()) -> None:
        self._pairs, self._with_ids = pairs, with_ids
        self._shape = None if schema is None else Shape.of(schema)
        declared = dict(_declared(self._shape, ("value",)))
        keys = dict.fromkeys([*declared, ("error",)])
        for fields, answer in pairs():
            keys.update(dict.fromkeys(self._cells(fields, answer)))
        order = ["id", "input", "value", *_REMARKS.values()]
        ordered = sorted(keys, key=lambda key: order.index(key[0]))
        names = _names(ordered, taken)
        self.columns = [Column(key, names[key], declared.get(key, frozenset())) for key in ordered]

    def rows(self) -> Iterator[list[Any]]:
        for fields, answer in self._pairs():
            cells = self._cells(fields, answer)
            yield [cells.get(column.key) for column in self.columns]

    def _cells(self, fields: dict[str, Any], answer: Answer) -> dict[Key, Any]:
        said = answer.fields
        cells: dict[Key, Any] = {("id",): answer.id} if self._with_ids else {}
        cells |= {("input", name): value for name, value in fields.items()}
        cells |= _spread(said.get("value", said.get("partial")), self._shape, ("value",))
        return cells | {(name,): said[field] for field, name in _REMARKS.items() if field in said}


def _members(shape: Shape | None, key: Key) -> dict[str, Shape]:
    return {name: shape.child(name) for name in shape.properties} if shape and len(key) <= _MAX_DEPTH else {}


def _declared(shape: Shape | None, key: Key) -> Iterator[tuple[Key, frozenset[str]]]:
    if not (members := _members(shape, key)):
        yield key, frozenset(shape.types if shape else ())
    for name, member in members.items():
        yield from _declared(member, (*key, name))


def _spread(value: Any, shape: Shape | None, key: Key) -> dict[Key, Any]:
    """Keys that the schema does not name share the column of their object."""
    if not (isinstance(value, dict) and (members := _members(shape, key))):
        return {} if value is None else {key: value}
    others = {name: member for name, member in value.items() if name not in members}
    cells: dict[Key, Any] = {key: others} if others else {}
    for name, member in members.items():
        cells |= _spread(value.get(name), member, (*key, name))
    return cells


def _names(keys: list[Key], taken: Sequence[str]) -> dict[Key, str]:
    """The input's columns keep their names. Databases do not tell `Name` from `name`."""
    names = {key: key[1] for key in keys if key[0] == "input"}
    used = {name.casefold() for name in (*taken, *names.values())}
    for key in sorted((key for key in keys if key not in names), key=len):
        name = ".".join(key[1:]) or key[0]
        while name.casefold() in used:
            name = f"answer.{name}"
        used.add(name.casefold())
        names[key] = name
    return names
