"""Keeps the unused part of a KV cache out of memory, on Linux.

llama.cpp clears a new cache by writing to all of it, which takes seconds for a long context. The kernel can supply
pages of zeros as they are first used instead. ggml has no option for that, so this replaces two of its functions in
the tables of `ggml-backend-impl.h`, which change between versions. With any other layout it does nothing.
"""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint8, c_void_p
from importlib.metadata import version

from rabbet._runtimes.llama_cpp.library import ggml

_CHECKED_VERSION = "0.3.38"  # of llama-cpp-python, whose header these two structures were compared with
_Allocate, _Clear = CFUNCTYPE(c_void_p, c_void_p, c_size_t), CFUNCTYPE(None, c_void_p, c_uint8)


class _BufferType(ctypes.Structure):
    _fields_ = (("get_name", c_void_p), ("alloc_buffer", c_void_p))


class _Buffer(ctypes.Structure):
    _fields_ = (("earlier", c_void_p * 9), ("clear", _Clear), ("later", c_void_p * 4), ("buffer_type", c_void_p))


def can_clear_lazily() -> bool:
    """Elsewhere than on Linux, a dropped page need not read as zeros."""
    if sys.platform != "linux" or version("llama-cpp-python") != _CHECKED_VERSION:
        return False
    # That version can also be built against another llama.cpp, so see whether a buffer's table ends where it should.
    buffer = ggml("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)(_cpu_type, 1)
    is_known = bool(buffer) and _Buffer.from_address(buffer).buffer_type == _cpu_type
    ggml("ggml_backend_buffer_free", None, c_void_p)(buffer)
    return bool(is_known)


_cpu_type = ggml("ggml_backend_cpu_buffer_type", c_void_p)()
_table = _BufferType.from_address(_cpu_type)
_usual_allocate = _table.alloc_buffer
_replacing = threading.Lock()
_is_ours = ContextVar("is_ours", default=False)  # the table is the whole process's, which may use ggml for other things
IS_LAZY = can_clear_lazily()


@contextmanager
def clearing_lazily() -> Iterator[None]:
    """For the buffers that this thread's calls allocate in system memory meanwhile."""
    if not IS_LAZY:
        yield
        return
    with _replacing:
        token = _is_ours.set(True)
        try:
            _table.alloc_buffer = ctypes.cast(_allocate_callback, c_void_p)
            yield
        finally:
            _table.alloc_buffer = _usual_allocate
            _is_ours.reset(token)


def _allocate(buffer_type: int, size: int) -> int | None:
    buffer: int | None = _Allocate(_usual_allocate)(buffer_type, size)
    if buffer and _is_ours.get():
        _Buffer.from_address(buffer).clear = _clear_callback
    return buffer


def _clear(buffer: int, value: int) -> None:
    """The pages at either end may hold other data too, so only those between can be dropped."""
    start = ggml("ggml_backend_buffer_get_base", c_void_p, c_void_p)(buffer)
    end = start + ggml("ggml_backend_buffer_get_size", c_size_t, c_void_p)(buffer)
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    dropped = value == 0 and first < last and _drop_pages(first, last - first)
    for low, high in [(start, first), (last, end)] if dropped else [(start, end)]:
        ctypes.memset(low, value, high - low)


def _drop_pages(address: int, size: int) -> bool:
    """They read as zeros afterwards. False if the kernel refuses, as it does for locked memory."""
    madvise = CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", ctypes.CDLL(None)))
    return not madvise(address, size, mmap.MADV_DONTNEED)


_allocate_callback, _clear_callback = _Allocate(_allocate), _Clear(_clear)
