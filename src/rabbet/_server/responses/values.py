"""Typed access to a request's nested objects, with errors that name the place as the client spelled it."""

from collections.abc import Iterator
from typing import Any

from rabbet._core.errors import InvalidRequest
from rabbet._server.errors import Json

_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}


def refusal(where: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {cause}", where)


def place(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name


def optional(owner: Json, name: str, kind: type, where: str = "") -> Any:
    """What is absent or null is the kind's empty value."""
    return kind() if owner.get(name) is None else required(owner, name, kind, where)


def required(owner: Json, name: str, kind: type, where: str = "") -> Any:
    if not isinstance(value := owner.get(name), kind):
        raise refusal(place(where, name), f"must be {_KINDS[kind]}")
    return value


def objects(owner: Json, name: str, where: str = "") -> Iterator[tuple[Json, str]]:
    """The members of an optional list, each with its place."""
    for index, member in enumerate(optional(owner, name, list, where)):
        at = f"{place(where, name)}[{index}]"
        if not isinstance(member, dict):
            raise refusal(at, "must be an object")
        yield member, at
