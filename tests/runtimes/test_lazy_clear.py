import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ctypes import c_size_t, c_uint8, c_void_p

import numpy as np
import psutil
import pytest

from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp import lazy_clear
from rabbet._runtimes.llama_cpp.library import ggml
from rabbet._runtimes.llama_cpp.planner import MemoryBudget, ModelParts
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere llama.cpp writes the zeros")


@pytest.mark.parametrize("size", [64, 4096, 100_000, 40 << 20])
@pytest.mark.parametrize(("value", "refused"), [(0, False), (0, True), (7, False)])
def test_every_byte_of_a_used_buffer_is_cleared(size, value, refused, monkeypatch):
    if refused:
        monkeypatch.setattr(lazy_clear.mmap, "MADV_DONTNEED", -1)
    in_memory = ggml("ggml_backend_cpu_buffer_type", c_void_p)()
    with lazy_clear.clearing_lazily():
        buffer = ggml("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)(in_memory, size)
    start = ggml("ggml_backend_buffer_get_base", c_void_p, c_void_p)(buffer)
    ctypes.memset(start, 255, size)
    ggml("ggml_backend_buffer_clear", None, c_void_p, c_uint8)(buffer, value)
    is_cleared = ctypes.string_at(start, size) == bytes([value]) * size
    ggml("ggml_backend_buffer_free", None, c_void_p)(buffer)
    assert is_cleared


def clear_function():
    """The address of a new buffer's."""
    in_memory = ggml("ggml_backend_cpu_buffer_type", c_void_p)()
    buffer = ggml("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)(in_memory, 64)
    address = ctypes.cast(lazy_clear._Buffer.from_address(buffer).clear, c_void_p).value
    ggml("ggml_backend_buffer_free", None, c_void_p)(buffer)
    return address


def test_the_buffers_of_other_threads_and_later_ones_are_left_alone():
    usual = clear_function()
    with lazy_clear.clearing_lazily(), ThreadPoolExecutor(1) as other:
        assert other.submit(clear_function).result() == usual != clear_function()
    assert clear_function() == usual


class ShorterBuffer(ctypes.Structure):
    _fields_ = (("functions", c_void_p * 11), ("buffer_type", c_void_p))


@pytest.mark.parametrize(("name", "other"), [("version", lambda _: "0.3.16"), ("_Buffer", ShorterBuffer)])
def test_another_llama_cpp_is_left_alone(name, other, monkeypatch):
    usual = clear_function()
    assert lazy_clear.can_clear_lazily(), "after an upgrade, compare the structures with ggml-backend-impl.h"
    with monkeypatch.context() as changed:
        changed.setattr(lazy_clear, name, other)
        monkeypatch.setattr(lazy_clear, "IS_LAZY", lazy_clear.can_clear_lazily())
    with lazy_clear.clearing_lazily():
        assert clear_function() == usual


def test_an_unused_cache_takes_no_memory_but_is_reserved(smollm):
    budget, before = MemoryBudget(), psutil.Process().memory_info()
    options = LoadOptions(threads=1, context=32768, gpu_layers=0)
    with closing(LlamaRuntime(ModelParts([smollm]), options, budget=budget)) as runtime:
        after, cache = psutil.Process().memory_info(), runtime.plan.cache
        assert (after.rss - after.shared) - (before.rss - before.shared) < cache / 2
        assert budget.available().reserved >= cache + runtime.capacity.offload_budget
        assert np.isfinite(runtime.decode([Feed(0, 0, range(4), [3])])[0][0]).all()
