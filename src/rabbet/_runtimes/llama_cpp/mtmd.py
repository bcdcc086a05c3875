"""llama.cpp's multimodal library: pixels become chunks, chunks embeddings, and embeddings cells of a context."""

import ctypes
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._runtimes.llama_cpp.errors import setup_error
from rabbet._runtimes.llama_cpp.library import Handle, capture_log, create, llama, log_callback, take_errors
from rabbet._runtimes.llama_cpp.weights import Weights

# isort: split
from llama_cpp import mtmd_cpp  # after `library`, which prepares for it

Embeddings = NDArray[np.float32]

_mtmd: Any = mtmd_cpp
_mtmd.mtmd_helper_log_set(log_callback, None)  # This sets mtmd's own log too.


class Chunk:
    """An image or a tile, prepared for the encoder. It needs no context, so it may outlive one."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer
        self.cells: int = _mtmd.mtmd_input_chunk_get_n_tokens(pointer)
        self.positions: int = _mtmd.mtmd_input_chunk_get_n_pos(pointer)
        weakref.finalize(self, _mtmd.mtmd_input_chunk_free, pointer).atexit = False

    def without_pixels(self) -> "Chunk":
        pointer = _mtmd.mtmd_input_chunk_get_placeholder(self.pointer)
        return Chunk(pointer) if pointer else self


class Encoder:
    """An mtmd context, which any thread may use while another closes it."""

    def __init__(self, path: Path, weights: Weights, *, threads: int, on_gpu: bool, max_tokens: int) -> None:
        pointer = _open(path, weights.pointer, threads=threads, on_gpu=on_gpu, max_tokens=max_tokens, reserve=False)
        self._width: int = llama.llama_model_n_embd_inp(weights.pointer)
        self.handle = Handle(pointer)
        self._output = threading.Lock()  # The context has one buffer for it.
        self.causal = not _mtmd.mtmd_decode_use_non_causal(pointer, None)

    def split(self, size: tuple[int, int], rgb: bytes | None) -> list[int | Chunk]:
        """The model's marker tokens and chunks for an image. Without `rgb`, the chunks serve only for counting."""
        with self.handle.in_use() as pointer:
            bitmap = _mtmd.mtmd_bitmap_init(*size, ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8)))
            chunks = _mtmd.mtmd_input_chunks_init()
            try:
                part = ctypes.pointer(_mtmd.mtmd_input_part(bitmap=bitmap))
                if _mtmd.mtmd_tokenize_from_parts(pointer, chunks, ctypes.pointer(part), 1, False):
                    raise InvalidRequest(f"the model cannot take this image: {take_errors()}", "images")
                indexes = range(_mtmd.mtmd_input_chunks_size(chunks))
                return [item for index in indexes for item in _unpack(_mtmd.mtmd_input_chunks_get(chunks, index))]
            finally:
                _mtmd.mtmd_input_chunks_free(chunks)
                _mtmd.mtmd_bitmap_free(bitmap)

    def encode(self, chunk: Chunk) -> Embeddings:
        with self._output, self.handle.in_use() as pointer:
            if _mtmd.mtmd_encode_chunk(pointer, chunk.pointer):
                raise BackendError(f"llama.cpp could not encode an image: {take_errors()}")
            return np.ctypeslib.as_array(_mtmd.mtmd_get_output_embd(pointer), (chunk.cells, self._width)).copy()

    def decode(self, context: Any, slot: int, position: int, chunk: Chunk, embeddings: Embeddings, batch: int) -> None:
        rows = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        end, no_callback = ctypes.byref(llama.llama_pos()), _mtmd.mtmd_helper_post_decode_callback()
        with self.handle.in_use() as pointer:
            code = _mtmd.mtmd_helper_decode_image_chunk(
                pointer, context, chunk.pointer, rows, position, slot, batch, end, no_callback, None
            )
        if code:
            raise BackendError(f"llama.cpp could not decode an image (code {code}): {take_errors()}")

    def close(self) -> None:
        if pointer := self.handle.close():
            _mtmd.mtmd_free(pointer)


def encoding_log(path: Path, *, on_gpu: bool, max_tokens: int) -> list[str]:
    """Of loading the projector alone and reserving its compute buffer, which it otherwise takes at the first image."""
    with capture_log() as log:
        _mtmd.mtmd_free(_open(path, None, threads=1, on_gpu=on_gpu, max_tokens=max_tokens, reserve=True))
    return log


def _open(path: Path, model: Any, *, threads: int, on_gpu: bool, max_tokens: int, reserve: bool) -> Any:
    params = _mtmd.mtmd_context_params_default()
    params.use_gpu, params.n_threads, params.image_max_tokens = on_gpu, threads, max_tokens
    params.print_timings, params.warmup = False, reserve
    take_errors()
    if pointer := create(_mtmd.mtmd_init_from_file, os.fsencode(path), model, params, free=_mtmd.mtmd_free):
        return pointer
    cause = take_errors()
    problem = "belongs to another model" if "mismatch between text model" in cause else "does not load"
    raise setup_error(f"the projector {path} {problem}", cause)


def _unpack(chunk: Any) -> list[int | Chunk]:
    if _mtmd.mtmd_input_chunk_get_type(chunk) != _mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
        return [Chunk(_mtmd.mtmd_input_chunk_copy(chunk))]
    count = ctypes.c_size_t()
    tokens = _mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
    return list(tokens[: count.value]) if count.value else []
