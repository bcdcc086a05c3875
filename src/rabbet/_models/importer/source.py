"""The files that a model is imported from, be they in a folder or on the hub."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rabbet._core.errors import ModelError
from rabbet._models.files import read_start

CONFIG = "config.json"
DEFAULT_QUANT = "Q8_0"
# Those of llama.cpp's that need no importance matrix.
QUANTS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", DEFAULT_QUANT, "F16", "BF16"),
)
NAMED_TEMPLATES = "additional_chat_templates"
USE_GGUF = "name a GGUF repository of this model instead, as owner/name-GGUF[:QUANT]"


@dataclass(frozen=True)
class Source:
    name: str
    filenames: tuple[str, ...]
    fetch: Callable[[str], Path]  # Downloads on first use, so a model that is refused early costs little.

    def path(self, filename: str) -> Path:
        if filename not in self.filenames:
            raise ModelError(f"cannot import {self.name}: it has no {filename}")
        path = self.fetch(filename)
        read_start(path)
        return path

    def json(self, filename: str) -> dict[str, Any]:
        try:
            value = json.loads(self.path(filename).read_bytes())
        except (ValueError, RecursionError) as error:
            raise self.broken(filename, f"it is not valid JSON ({error})") from error
        if not isinstance(value, dict):
            raise self.broken(filename, "it is not a JSON object")
        return value

    def optional_json(self, filename: str) -> dict[str, Any]:
        return self.json(filename) if filename in self.filenames else {}

    def broken(self, filename: str, problem: str) -> ModelError:
        return ModelError(f"cannot read {filename} of {self.name}: {problem}")

    def unsupported(self, reason: str, remedy: str = "") -> ModelError:
        """`remedy` is for one's own fine-tune, of which there is no GGUF repository."""
        return ModelError(f"cannot import {self.name}: {reason}; {remedy + ', or ' if remedy else ''}{USE_GGUF}")


def read_quant(model_name: str, tag: str | None) -> str:
    quant = (tag or DEFAULT_QUANT).upper()
    if quant not in QUANTS:
        raise ModelError(
            f"{model_name} holds no GGUF, and rabbet cannot import to {tag}: "
            f"write {model_name}:TAG with one of {', '.join(QUANTS)}"
        )
    return quant


def refuse_adapter(model_name: str, filenames: tuple[str, ...]) -> None:
    """What a LoRA run saves is not yet a model."""
    if "adapter_config.json" in filenames and not any(name.startswith("model.safetensors") for name in filenames):
        raise ModelError(
            f"{model_name} holds an adapter, not a whole model: "
            "merge it into its base with PEFT's merge_and_unload(), and save that with its tokenizer"
        )


def gguf_name(model_name: str, quant: str = DEFAULT_QUANT) -> str:
    return f"{model_name}-{quant}.gguf"


def list_folder(folder: Path) -> tuple[str, ...]:
    paths = [*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES}/*")]
    return tuple(sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file()))


def fingerprint(folder: Path, filenames: tuple[str, ...]) -> str:
    """Changes when a file that the importer may read does, at no cost that grows with the weights."""
    stats = {name: (folder / name).stat() for name in filenames if name.endswith((".json", ".jinja", ".safetensors"))}
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
