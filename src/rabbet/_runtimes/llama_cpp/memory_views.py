"""Memory that Python and llama.cpp both use in place: a pass's logits, and a GGUF's tensors."""

import ctypes
from ctypes import c_size_t, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rabbet._engine.runtime import Logits
from rabbet._runtimes.llama_cpp.library import ggml, llama


def logits_of(context: Any, row: int, vocabulary_size: int) -> Logits:
    """They last until the context's next pass."""
    return _floats_at(ctypes.addressof(llama.llama_get_logits_ith(context, row).contents), vocabulary_size)


@lru_cache(maxsize=256)
def _floats_at(address: int, count: int) -> Logits:
    """Cached, since a view is slow to make and each pass puts its logits in the same places."""
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


class MappedFile:
    """A file as a ggml buffer, which begins at the address `start`."""

    def __init__(self, path: Path) -> None:
        self._data = data = np.memmap(path, np.uint8, "r")
        self.start: int = data.ctypes.data
        self.buffer: int = ggml("ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)(self.start, len(data))

    def close(self) -> None:
        ggml("ggml_backend_buffer_free", None, c_void_p)(self.buffer)
        del self._data
