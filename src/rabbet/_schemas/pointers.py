"""JSON Pointers."""

from collections.abc import Iterable


def step(name: str | int) -> str:
    return "/" + str(name).replace("~", "~0").replace("/", "~1")


def pointer(steps: Iterable[str | int]) -> str:
    return "".join(map(step, steps))


def steps_of(json_pointer: str) -> list[str]:
    return [name.replace("~1", "/").replace("~0", "~") for name in json_pointer.split("/")[1:]]
