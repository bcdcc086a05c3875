"""Which of a row's fields hold its expected value. None of those is ever shown to the model."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rabbet._batch.fields import Each, Field, Shape, loose, name_of
from rabbet._batch.names import spelling
from rabbet._core.errors import InvalidRequest

_PREFIX = re.compile(r"expected[._ ]", re.IGNORECASE)


def find_columns(names: Iterable[str], shape: Shape, inputs: Collection[str], id_field: str | None) -> dict[str, Field]:
    """`expected` has the whole value. Without it `expected.FIELD`s have its fields, and without those `FIELD`s."""
    names = [name for name in names if name]
    ids = spelling(names, id_field) if id_field else []
    whole: list[tuple[str, Field]] = [(name, ()) for name in names if loose(name) == "expected"]
    prefixed = [(name, name[mark.end() :]) for name in names if (mark := _PREFIX.match(name)) and not shape.find(name)]
    columns = whole or _named(prefixed, shape) or _named([(name, name) for name in names if name not in ids], shape)
    if not columns:
        cause = f"has no `expected`, and nothing named after a field of the schema: it has {names!r:.300}"
        raise InvalidRequest(cause)
    asked = set(map(loose, inputs))
    for name, field in columns:
        advice = f": name the expected one expected.{name_of(field)}, and the others likewise" if field else ""
        if loose(name) in asked:
            raise InvalidRequest(
                f"has {name!r} as an expected value, and the prompt would show it to the model{advice}"
            )
        if id_field is None and name in spelling(names, "id"):
            raise InvalidRequest(
                f"has {name!r}, and so has the schema: add --id {name} if it names the row, or else --id ''"
            )
    _check_apart(columns)
    return dict(columns)


def without_column(columns: Collection[Field], shape: Shape) -> set[Field]:
    parents = {field[:length] for field in columns for length in range(len(field))}
    siblings = {(*parent, name) for parent in parents for name in shape.at(parent).properties}
    return siblings - parents - set(columns)


def assemble(parts: Mapping[Field, Any]) -> Any:
    if () in parts:
        return parts[()]
    value: dict[Any, Any] = {}
    for (*parents, last), part in parts.items():
        parent = value
        for name in parents:
            parent = parent.setdefault(name, {})
        parent[last] = part
    return value


def _named(names: list[tuple[str, str]], shape: Shape) -> list[tuple[str, Field]]:
    columns = []
    for column, name in names:
        field, head = shape.find(name), shape.find(re.split(r"[.\[]", name)[0])
        if field and field[-1] is Each.ITEM:
            field = field[:-1]
        if field and all(isinstance(step, str) for step in field):
            columns.append((column, field))
        elif head and shape.at(head).types & {"array", "object"}:
            cause = f"has {column!r:.80}, which is no field of the schema that a column can hold"
            raise InvalidRequest(f"{cause}: an array or a map goes whole into one column, as JSON")
    return columns


def _check_apart(columns: list[tuple[str, Field]]) -> None:
    for index, (name, field) in enumerate(columns):
        for other, earlier in columns[:index]:
            if field[: len(earlier)] == earlier[: len(field)]:
                shared = name_of(max(field, earlier, key=len))
                raise InvalidRequest(f"has both {other!r:.80} and {name!r:.80} for {shared}: keep one of them")
