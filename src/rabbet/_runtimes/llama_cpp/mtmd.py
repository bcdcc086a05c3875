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
from rabbet._runtimes.llama_cpp.library import (
    Handle,
    create,
    interruptibly,
    llama,
    log_callback,
    setup_error,
    take_errors,
)
from rabbet._runtimes.llama_cpp.weights import Weights

# isort: split
from llama_cpp import mtmd_cpp  # after `library`, which prepares for it

Embeddings = NDArray[np.float32]

_mtmd: Any = mtmd_cpp
_mtmd.mtmd_helper_log_set(log_callback, None)  # This sets mtmd's own log too.


class Chunk:
    """The engine's `ImageChunk`. It holds pixels until it is encoded, and embeddings from then on."""

    def __init__(self, encoder: "Encoder", pointer: Any) -> None:
        self.cells: int = _mtmd.mtmd_input_chunk_get_n_tokens(pointer)
        self.positions: int = _mtmd.mtmd_input_chunk_get_n_pos(pointer)
        self.digest, self.size = b"", 0  # which `Projector` sets, knowing the whole image
        self.embeddings: Embeddings | None = None
        self._encoder, self._encoding = encoder, threading.Lock()
        self._hold(pointer)

    def encode(self) -> None:
        if self.embeddings is None:
            interruptibly(self._encode)

    def _encode(self) -> None:
        with self._encoding:
            if self.embeddings is None:
                embeddings = self._encoder.encode(self)
                if without_pixels := _mtmd.mtmd_input_chunk_get_placeholder(self.pointer):
                    self._free()
                    self._hold(without_pixels)
                self.size, self.embeddings = embeddings.nbytes, embeddings

    def _hold(self, pointer: Any) -> None:
        self.pointer, self._free = pointer, weakref.finalize(self, _mtmd.mtmd_input_chunk_free, pointer)
        self._free.atexit = False


class Encoder:
    """An mtmd context, which any thread may use while another closes it."""

    def __init__(self, path: Path, weights: Weights | None, *, threads: int, on_gpu: bool, max_tokens: int) -> None:
        """Without weights it serves to measure: it reserves its compute buffer now, and not at the first image."""
        self._model = weights.pointer if weights else None
        params = _mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.image_max_tokens = on_gpu, threads, max_tokens
        params.print_timings, params.warmup = False, weights is None
        pointer = create(_mtmd.mtmd_init_from_file, os.fsencode(path), self._model, params, free=_mtmd.mtmd_free)
        if not pointer:
            cause = take_errors()
            problem = "belongs to another model" if "mismatch between text model" in cause else "does not load"
            raise setup_error(f"the projector {path} {problem}", cause)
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
                return [item for index in indexes for item in self._unpack(_mtmd.mtmd_input_chunks_get(chunks, index))]
            finally:
                _mtmd.mtmd_input_chunks_free(chunks)
                _mtmd.mtmd_bitmap_free(bitmap)

    def encode(self, chunk: Chunk) -> Embeddings:
        with self._output, self.handle.in_use() as pointer:
            if _mtmd.mtmd_encode_chunk(pointer, chunk.pointer):
                raise BackendError(f"llama.cpp could not encode an image: {take_errors()}")
            shape = chunk.cells, llama.llama_model_n_embd_inp(self._model)
            return np.ctypeslib.as_array(_mtmd.mtmd_get_output_embd(pointer), shape).copy()

    def decode(self, context: Any, slot: int, position: int, chunk: Chunk, batch: int) -> None:
        chunk.encode()
        assert chunk.embeddings is not None
        rows = chunk.embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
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

    def _unpack(self, chunk: Any) -> list[int | Chunk]:
        if _mtmd.mtmd_input_chunk_get_type(chunk) != _mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            return [Chunk(self, _mtmd.mtmd_input_chunk_copy(chunk))]
        count = ctypes.c_size_t()
        tokens = _mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
        return list(tokens[: count.value]) if count.value else []
