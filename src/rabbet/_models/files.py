"""The names of a model's files, and checks that they are complete."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import read_header

CONFIG = "config.json"
MODULES = "modules.json"  # of sentence-transformers
NAMED_TEMPLATES = "additional_chat_templates"
_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    weights: tuple[Path, ...]  # One GGUF, or all parts of a split one, in order.
    projector: Path | None = None  # The GGUF that turns images into embeddings.

    @property
    def paths(self) -> tuple[Path, ...]:
        return (*self.weights, self.projector) if self.projector else self.weights

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths if path.exists())


@dataclass(frozen=True)
class LocalModel:
    """A model on this machine, in rabbet's store or in another program's."""

    name: str
    aliases: tuple[str, ...]  # Other full names that mean it, case-folded.
    files: ModelFiles
    program: str | None = None  # The one whose files they are, unless that is rabbet.


def part_names(name: str) -> tuple[str, ...]:
    """The names of all parts of the GGUF that `name` belongs to."""
    part = _PART.fullmatch(name)
    if part is None:
        return (name,)
    numbers = range(1, int(part["count"]) + 1)
    return tuple(f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers)


def gguf_stem(name: str) -> str:
    """A GGUF's name without its part number and extension."""
    part = _PART.fullmatch(name)
    return part["stem"] if part else name[: -len(".gguf")]


def local_gguf(path: Path) -> ModelFiles:
    parts = tuple(path.with_name(name) for name in part_names(path.name))
    for number, part in enumerate(parts, 1):
        if not part.exists():
            raise ModelError(f"{part} is missing: it is part {number} of {len(parts)} of a split model")
        require_gguf(part)
    return ModelFiles(parts)


def require_gguf(path: Path) -> None:
    if read_start(path).startswith(b"GGUF"):
        return
    hint = ": to import safetensors, name the folder that holds them" if path.suffix == ".safetensors" else ""
    raise ModelError(f"{path} is not a GGUF file{hint}")


def require_whole(path: Path) -> None:
    """Reads the whole header, which is too slow for every load."""
    require_gguf(path)
    if (header := read_header(path)) and (size := path.stat().st_size) < header.size:
        raise ModelError(f"{path} is cut short: it has {size:,} of its {header.size:,} bytes")


def find_damage(*paths: Path) -> ModelError | OSError | None:
    try:
        for path in paths:
            require_whole(path)
    except (ModelError, OSError) as error:
        return error
    return None


def refuse_adapter(model_name: str, filenames: tuple[str, ...]) -> None:
    """What a LoRA run saves is not yet a model."""
    if "adapter_config.json" in filenames and not any(name.startswith("model.safetensors") for name in filenames):
        raise ModelError(
            f"{model_name} holds an adapter, not a whole model: "
            "load its base model, and give this with --adapter or in adapters="
        )


def read_start(path: Path) -> bytes:
    """A file's first bytes. Rejects the placeholders that a failed download or clone leaves."""
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file" if path.exists() else f"{path} is missing")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if not start:
        raise ModelError(f"{path} is empty")
    if start == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")
    return start


@contextmanager
def reporting_os_errors(doing: str) -> Iterator[None]:
    """A full disk or a denied permission becomes one line."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise ModelError(f"cannot {doing}: {error.strerror or first_line(error)}{where}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
