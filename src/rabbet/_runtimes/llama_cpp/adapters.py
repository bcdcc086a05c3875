"""LoRA adapters in llama.cpp, which applies them to all sequences of a context."""

import ctypes
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rabbet._runtimes.llama_cpp.library import create, llama, setup_error, take_errors
from rabbet._runtimes.llama_cpp.weights import Weights


class LlamaAdapters:
    """Implements the engine's `Adapters`. The weights own them, and free them as they close.

    They are loaded before the context, which makes room in its graph for those that the weights have by then.
    """

    def __init__(self, weights: Weights, paths: Mapping[str, Path]) -> None:
        self.digests = {name: _digest(path) for name, path in paths.items()}
        self._pointers = {name: _load(weights, name, path) for name, path in paths.items()}
        self._context: Any = None

    def attach(self, context: Any) -> None:
        self._context = context

    def activate(self, name: str | None) -> None:
        chosen = [] if name is None else [self._pointers[name]]
        pointers, scale = (llama.llama_adapter_lora_p_ctypes * 1)(*chosen), (ctypes.c_float * 1)(1)
        llama.llama_set_adapters_lora(self._context, pointers, len(chosen), scale)


def _digest(path: Path) -> str:
    """Of all of it, since its matrices are small enough to lie between samples."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(weights: Weights, name: str, path: Path) -> Any:
    arguments = weights.pointer, os.fsencode(path)
    if pointer := create(llama.llama_adapter_lora_init, *arguments, free=llama.llama_adapter_lora_free):
        return pointer
    raise setup_error(f"cannot load the adapter {name}", take_errors())
