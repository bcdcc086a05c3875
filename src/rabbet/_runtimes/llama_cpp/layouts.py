"""Gives repacked weights a second layout for large passes: the file's own, which the tiled kernel needs.

llama.cpp has one layout for a model, and picks a tensor's kernel by the buffer that it is in. So between passes, this
points the tensors at the repacked copy or at the mapped file. Both hold the same numbers.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_char, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from rabbet._core.gguf_header import read_header
from rabbet._engine.runtime import TILE
from rabbet._runtimes.llama_cpp.library import create, ggml, llama, setup_error, take_errors
from rabbet._runtimes.llama_cpp.memory_views import MappedFile

_PLAIN_FROM = 2 * TILE + 1  # tokens. The tiled kernel unpacks every weight in each pass, which fewer do not repay


class _Tensor(ctypes.Structure):
    """`ggml_tensor`, of ggml.h."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params_and_flags", c_int32 * 17),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),  # set for a repacked one
    )


class _Location(NamedTuple):
    buffer: int
    data: int
    extra: int | None


class TwoLayouts:
    """For a model on the CPU. Only the thread that runs its passes may use this."""

    def __init__(self, model: object, paths: Sequence[Path], threads: int) -> None:
        tensors = create(_repacked_tensors, model, threads, free=lambda _: None)
        self.mapped_bytes = 0
        self._files = [MappedFile(path) for path in paths]
        self._locations: list[tuple[_Tensor, _Location, _Location]] = []  # repacked, and plain
        self._is_plain = False
        for path, file in zip(paths, self._files, strict=True):
            header = read_header(path)
            for tensor in tensors:
                place = header.places.get(tensor.name.decode(errors="replace")) if header else None
                size = tensor.nb[3] * tensor.ne[3]
                if place and (place.kind, place.rows * place.row_bytes) == (tensor.type, size):
                    repacked = _Location(tensor.buffer, tensor.data, tensor.extra)
                    self._locations.append((tensor, repacked, _Location(file.buffer, file.start + place.offset, None)))
                    self.mapped_bytes += size

    def choose_for(self, tokens: int) -> None:
        if (is_plain := tokens >= _PLAIN_FROM) != self._is_plain:
            for tensor, repacked, plain in self._locations:
                tensor.buffer, tensor.data, tensor.extra = plain if is_plain else repacked
            self._is_plain = is_plain

    def close(self) -> None:
        """Before the model is freed."""
        self.choose_for(1)
        self._locations.clear()
        while self._files:
            self._files.pop().close()


def _repacked_tensors(model: object, threads: int) -> list[_Tensor]:
    """llama.cpp does not list a model's tensors, but it shows a pass's operations, whose first operands they are."""
    found: dict[int, _Tensor] = {}

    def visit(address: int, *_: object) -> bool:
        is_known = ggml("ggml_get_name", c_void_p, c_void_p)(address) == address + _Tensor.name.offset
        if is_known and (operand := _Tensor.from_address(address).src[0]):
            tensor = _Tensor.from_address(operand)
            if tensor.extra and not tensor.view_src:
                found[operand] = tensor
        return False  # no result is wanted

    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = TILE
    params.n_threads, params.cb_eval = threads, llama.ggml_backend_sched_eval_callback(visit)
    if not (context := llama.llama_init_from_model(model, params)):
        raise setup_error("cannot set up the cache", take_errors())
    tokens = (llama.llama_token * 1)()  # which the batch points to, but does not keep alive
    failed = llama.llama_decode(context, llama.llama_batch_get_one(tokens, 1))
    llama.llama_free(context)
    if failed:
        raise setup_error("cannot run the model", take_errors())
    return list(found.values())
