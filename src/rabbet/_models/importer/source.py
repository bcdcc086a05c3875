"""The files that a model is imported from, in a folder or on the hub, and the validation of its JSON files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from rabbet._models.files import CONFIG, read_start

_USE_GGUF = "name a GGUF repository of this model instead, as owner/name-GGUF[:QUANT]"
Settings = TypeVar("Settings", bound=BaseModel)
Count = Annotated[int, Field(gt=0, lt=2**31)]
LayerCount = Annotated[int, Field(gt=0, le=512)]  # llama.cpp aborts beyond this.
Positive = Annotated[float, Field(gt=0, lt=1e38)]


class CannotImport(Exception):
    """Says why. `import_model` adds the model's name."""


class BrokenFile(Exception):
    """The same, with two arguments: a file's name, and what is wrong with it."""


def unsupported(reason: str, remedy: str = "") -> CannotImport:
    """`remedy` is for one's own fine-tune, of which there is no GGUF repository."""
    return CannotImport(f"{reason}; {remedy + ', or ' if remedy else ''}{_USE_GGUF}")


@dataclass(frozen=True)
class Source:
    filenames: tuple[str, ...]
    fetch: Callable[[str], Path]  # Downloads on first use, so a model that is refused early costs little.

    def path(self, filename: str) -> Path:
        if filename not in self.filenames:
            raise CannotImport(f"it has no {filename}")
        path = self.fetch(filename)
        read_start(path)
        return path

    def json(self, filename: str) -> dict[str, Any]:
        try:
            value = json.loads(self.path(filename).read_bytes())
        except (ValueError, RecursionError) as error:
            raise BrokenFile(filename, f"it is not valid JSON ({error})") from error
        if not isinstance(value, dict):
            raise BrokenFile(filename, "it is not a JSON object")
        return value

    def settings(self, shape: type[Settings], filename: str) -> Settings:
        return parse_settings(shape, self.optional_json(filename), filename)

    def optional_json(self, filename: str) -> dict[str, Any]:
        return self.json(filename) if filename in self.filenames else {}


def parse_settings(shape: type[Settings], raw: dict[str, Any], filename: str = CONFIG) -> Settings:
    """A null counts as absent, as it does to transformers."""
    try:
        return shape.model_validate({key: value for key, value in raw.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise BrokenFile(filename, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
