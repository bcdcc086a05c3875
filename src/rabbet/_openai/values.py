"""Reads typed values out of a request's nested objects. `where` is an object's path, which errors give as `param`."""

from collections.abc import Iterator, Mapping
from typing import Any

from rabbet._core.errors import InvalidRequest

Json = dict[str, Any]

_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}


def optional(owner: Mapping[str, Any], name: str, kind: type, where: str = "") -> Any:
    """What is absent or null is the kind's empty value."""
    return kind() if owner.get(name) is None else required(owner, name, kind, where)


def required(owner: Mapping[str, Any], name: str, kind: type, where: str = "") -> Any:
    if not isinstance(value := owner.get(name), Mapping if kind is dict else kind):
        raise invalid(_path(where, name), f"must be {_KINDS[kind]}")
    return value


def objects(owner: Json, name: str, where: str = "") -> Iterator[tuple[Json, str]]:
    """The members of an optional list, each with its path."""
    for index, member in enumerate(optional(owner, name, list, where)):
        at = f"{_path(where, name)}[{index}]"
        if not isinstance(member, dict):
            raise invalid(at, "must be an object")
        yield member, at


def invalid(where: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {cause}", where)


def without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _path(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name
