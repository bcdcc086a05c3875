"""JSON Pointers."""

from collections.abc import Iterable
from typing import Any


def step(name: str | int) -> str:
    return "/" + str(name).replace("~", "~0").replace("/", "~1")


def pointer(steps: Iterable[str | int]) -> str:
    return "".join(map(step, steps))


def steps_of(json_pointer: str) -> list[str]:
    return [name.replace("~1", "/").replace("~0", "~") for name in json_pointer.split("/")[1:]]


def part_at(document: Any, steps: Iterable[str]) -> Any:
    for name in steps:
        document = document[int(name) if isinstance(document, list) else name]
    return document
