"""Memory plans against what llama.cpp allocates, on the CPU and on fake GPUs."""

import ctypes
import logging
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from ctypes import c_char_p, c_size_t, c_void_p
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support.fake_gpu import INTEGRATED, FakeGpu
from support.large_models import write_large_model
from support.tiny_models import MODELS, write_model
from support.vision_checkpoints import write_projector

import rabbet
from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp import devices, library, planner
from rabbet._runtimes.llama_cpp import probe as probes
from rabbet._runtimes.llama_cpp.context import Kernel, capacity_of, new_context
from rabbet._runtimes.llama_cpp.library import AllocationError, ggml, llama
from rabbet._runtimes.llama_cpp.plan import HOST, MARGIN, FreeMemory, Placement, plan_memory
from rabbet._runtimes.llama_cpp.planner import MemoryBudget, ModelParts
from rabbet._runtimes.llama_cpp.probe import Probe
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime
from rabbet._runtimes.llama_cpp.weights import Weights

MIB, GIB = 1 << 20, 1 << 30
FLASH = Kernel("f16", flash=True)
reads_a_cpp_map = pytest.mark.skipif(sys.platform != "linux", reason="needs libstdc++'s layout")


def allocated(context):
    """llama.cpp's own account, by device."""

    class Map(ctypes.Structure):
        _fields_ = (("words", c_size_t * 6),)

    breakdown = ctypes.CFUNCTYPE(Map, c_void_p)(("_Z26llama_get_memory_breakdownPK13llama_context", llama._lib))
    sizes, nodes = Counter(), [breakdown(context).words[2]]
    while nodes:
        _, _, left, right, memory, *parts = (c_size_t * 8).from_address(nodes.pop())
        nodes += filter(None, [left, right])
        name = ggml("ggml_backend_buft_name", c_char_p, c_void_p)(memory).decode()
        sizes[name.removesuffix("_Memory") if name.endswith("_Memory") else HOST] += sum(parts)
    return sizes


def logits(runtime):
    runtime.decode([Feed(0, 0, range(40))])
    return runtime.decode([Feed(0, 40, [7], [0])])[0][0].copy()


@reads_a_cpp_map
@pytest.mark.parametrize("kind", MODELS)
def test_a_plan_is_what_llama_cpp_allocates_and_a_gpu_changes_no_logit(kind, install, tmp_path):
    path, results = write_model(kind, tmp_path), []
    (card,) = install(FakeGpu("GPU0", 2 * GIB))
    for layers in (0, 2):
        with closing(LlamaRuntime(ModelParts([path]), LoadOptions(threads=1, gpu_layers=layers))) as runtime:
            assert runtime.capacity.context == 8192
            assert runtime._unified == (kind not in ("deepseek4", "minimax-m3"))  # which is read from the log
            assert runtime.plan.taken == pytest.approx(allocated(runtime._context), rel=0.05)
            assert runtime.plan.taken["GPU0"] == pytest.approx(card.used, rel=0.05) and bool(card.used) == bool(layers)
            results.append(logits(runtime))
    assert np.allclose(*results, atol=0.05) and not card.used


@reads_a_cpp_map
@pytest.mark.parametrize(
    ("name", "free", "cards", "summary"),
    [
        ("gemma4-31b", 256, [], "on the CPU, with a context of 40,960 tokens"),
        ("gemma4-31b", 64, [12, 8], "on GPU1 and GPU0 (43 of 61 layers) and the CPU, with a context of 40,960 tokens"),
        ("qwen3.5-9b", 10, [], "on the CPU, with a context of 40,960 tokens"),
        ("qwen3.5-9b", 16, [7.3], "on GPU0, with a context of 49,152 tokens"),
        ("qwen3-14b", 16, [], "on the CPU, with a context of 40,960 tokens"),
        ("qwen3-14b", 32, [7.3], "on GPU0 (18 of 41 layers) and the CPU, with a context of 40,960 tokens"),
        ("qwen3-14b", 32, [12], "on GPU0, with a context of 20,480 tokens"),
        (
            "qwen3-30b-a3b",
            32,
            [12],
            "on GPU0 and the CPU (the experts of 28 of 49 layers), with a context of 40,960 tokens",
        ),
    ],
)
def test_models_of_real_sizes_fit_each_device(name, free, cards, summary, install, tmp_path):
    install(*(FakeGpu(f"GPU{index}", int(size * GIB)) for index, size in enumerate(cards)))
    path = write_large_model(name, tmp_path)
    with closing(Probe([path], name)) as probe:
        machine = FreeMemory(free * GIB, tuple(devices.gpus()))
        plan = plan_memory(partial(probe.footprint, FLASH, 0), machine, LoadOptions())
    with closing(Weights([path], plan.placement, allocate=False)) as weights:
        capacity = capacity_of(weights, context=plan.context, cells=plan.cells)
        sizes = allocated(context := new_context(weights, capacity, FLASH, 1))
        llama.llama_free(context)
    assert plan.summary() == summary
    assert plan.taken == pytest.approx(sizes, rel=0.05)
    assert all(sizes[gpu.name] <= gpu.free - MARGIN for gpu in machine.gpus) and sizes[HOST] < machine.system


def test_a_mixture_runs_on_two_gpus_with_experts_in_system_memory(install, monkeypatch, tmp_path):
    path, options = write_model("qwen3-moe", tmp_path), LoadOptions(threads=1, context=256)
    with closing(LlamaRuntime(ModelParts([path]), options)) as runtime:
        expected = logits(runtime)
    cards, used = install(FakeGpu("GPU0", 2 * GIB), FakeGpu("GPU1", 2 * GIB)), []
    for host_experts in (0, 1):
        placement = Placement(tuple((gpu, 2) for gpu in devices.gpus()), host_experts)
        with closing(Weights([path], placement)):
            used.append(np.array([card.used for card in cards]))
    assert list(used[0] - used[1]) == [runtime.plan.footprint.experts[0], 0] and used[1].all()
    monkeypatch.setattr("rabbet._runtimes.llama_cpp.plan._place", lambda *_: placement)
    with closing(LlamaRuntime(ModelParts([path]), options)) as runtime:
        assert np.allclose(logits(runtime), expected, atol=0.05)
        assert [card.used for card in cards] == pytest.approx([runtime.plan.taken[f"GPU{n}"] for n in (0, 1)], rel=0.05)


@pytest.mark.parametrize(("limit", "ending"), [(64 * MIB, "on GPU0"), (0, "on the CPU")])
def test_a_failed_allocation_is_tried_smaller(limit, ending, install, tmp_path, caplog):
    (card,) = install(FakeGpu("GPU0", 8 * GIB, limit=limit))
    with rabbet.load(write_model("plain", tmp_path, context=65536), threads=1) as model:
        assert model.chat().send("Hello", max_tokens=1).usage.completion_tokens == 1
        assert bool(card.used) == bool(limit)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "allocate" in warnings[0] and f"trying again {ending}" in warnings[-1] and not card.used


def test_a_large_cache_in_system_memory_is_tried_smaller_too(install, monkeypatch, tmp_path):
    def load(_, plan, *__):
        contexts.append(plan.context)
        if plan.cache > 4 * GIB:
            raise AllocationError("failed to allocate")

    contexts = []
    monkeypatch.setattr(LlamaRuntime, "_load", load)
    LlamaRuntime(
        ModelParts([write_large_model("qwen3-14b", tmp_path)]), LoadOptions(), budget=MemoryBudget(lambda: 32 * GIB)
    )
    assert contexts[0] == 40960 and 8192 <= contexts[-1] < 32768


@pytest.mark.parametrize(("free", "repacked"), [(GIB, True), (0, False)])
def test_weights_that_do_not_fit_stay_mapped(free, repacked, install, tmp_path):
    path, budget = write_model("plain", tmp_path), MemoryBudget(lambda: free)
    with closing(LlamaRuntime(ModelParts([path]), LoadOptions(threads=1), budget=budget)) as runtime:
        assert runtime.weights._params.use_extra_bufts == repacked


def test_a_plan_is_read_from_the_log_in_any_locale_or_not_at_all(install, monkeypatch, tmp_path):
    def footprint(reword):
        @contextmanager
        def capture_log():
            with library.capture_log() as log:
                yield log
            log[:] = map(reword, log)

        for module in ("probe", "weights"):
            monkeypatch.setattr(f"rabbet._runtimes.llama_cpp.{module}.capture_log", capture_log)
        with closing(Probe([path], "plain")) as probe:
            return probe._measure(FLASH, 0, Placement(), 4096)

    path = write_model("plain", tmp_path)
    llama.llama_log_set(quiet := llama.llama_log_callback(lambda *_: None), None)
    assert footprint(lambda line: re.sub(r"(\d)\.(\d)", r"\1,\2", line)) == footprint(str)
    del quiet
    for word in ("assigned", "dev =", "compute buffer"):
        with pytest.raises(rabbet.ModelError, match="does not say what memory"):
            footprint(lambda line, word=word: line.replace(word, "other"))


def test_a_log_that_does_not_say_how_the_cache_is_shared_is_an_error(install, monkeypatch, tmp_path):
    monkeypatch.setattr("rabbet._runtimes.llama_cpp.context._KV_STREAMS", re.compile("other (wording)"))
    with pytest.raises(rabbet.ModelError, match="does not say that chats can share"):
        rabbet.load(write_model("plain", tmp_path), threads=1)


def test_a_thread_hears_only_of_its_own_errors():
    def complain(cause):
        library._log(4, b"load: " + cause, None)

    library.take_errors()
    library.interruptibly(complain, b"mine")
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: complain(b"theirs") or library.take_errors()).result() == "theirs"
    assert library.take_errors() == "mine"


def test_what_was_asked_for_is_not_made_smaller(install, tmp_path):
    (card,) = install(FakeGpu("GPU0", 8 * GIB, limit=MIB))
    with pytest.raises(rabbet.ModelError, match="failed to allocate GPU0"):
        rabbet.load(write_model("plain", tmp_path), threads=1, gpu_layers=-1, context=8192)
    assert not card.used


def test_gpu_layers_needs_a_gpu(install, tmp_path):
    with pytest.raises(rabbet.Unsupported, match="sees no GPU"):
        rabbet.load(write_model("plain", tmp_path), gpu_layers=1)


@pytest.mark.parametrize(("size", "on_gpu"), [(4 * GIB, True), (2 * GIB, False)])
def test_a_projector_takes_its_room_first(size, on_gpu, install, monkeypatch, tmp_path):
    install(FakeGpu("GPU0", size))
    monkeypatch.setattr(planner, "projector_size", lambda *_: 1.5 * GIB)
    with (tmp_path / "mmproj.gguf").open("wb") as file:
        file.truncate(GIB)
    free, placed = planner._place_projector(tmp_path / "mmproj.gguf", FreeMemory(8 * GIB, tuple(devices.gpus())))
    assert placed == {"GPU0" if on_gpu else HOST: 1.5 * GIB}
    assert (size - free.gpus[0].free, 8 * GIB - free.system) == (placed["GPU0"], placed[HOST])


def test_a_projector_s_compute_buffer_is_asked_of_llama_cpp(tmp_path):
    path = write_projector(tmp_path / "mmproj.gguf", "gemma3")
    assert 0 < probes.projector_size(path, None) - path.stat().st_size < 16 * MIB


def test_which_devices_count(install, monkeypatch):
    def seen(*cards):
        install(*cards)
        return [(gpu.name, gpu.free, gpu.unified) for gpu in devices.gpus()]

    built_in = FakeGpu("Vulkan0", 16, kind=INTEGRATED, backend="Vulkan")
    card, again = (FakeGpu(f"{backend}1", 8, backend=backend, bus=b"0000:01:00.0") for backend in ("CUDA", "Vulkan"))
    assert seen(built_in, card, again) == [("CUDA1", 8, False)]
    assert seen(built_in, FakeGpu("ROCm0", 16, kind=INTEGRATED, backend="ROCm")) == [("Vulkan0", 16, True)]
    assert seen(FakeGpu("ROCm0", 1 << 50, kind=INTEGRATED)) == [("ROCm0", 1 << 50, False)]  # more than the system has
    monkeypatch.setattr(devices.platform, "machine", lambda: "arm64")
    assert seen(FakeGpu("MTL0", 12, backend="MTL")) == [("MTL0", 12, True)]


def test_a_function_is_found_where_a_library_gives_only_its_own(monkeypatch):
    """As on Windows."""
    loaded = library._ggml.libggml
    monkeypatch.setattr(library._ggml, "libggml", SimpleNamespace())
    monkeypatch.setattr(library._ctypes_extensions, "load_shared_library", lambda name, _: {"ggml-base": loaded}[name])
    assert ggml.__wrapped__("ggml_type_name", c_char_p, ctypes.c_int)(1) == b"f16"


@pytest.mark.parametrize("terminal", [True, False])
def test_loading_says_where_the_model_runs_on_a_terminal_only(terminal, install, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with rabbet.load(write_model("plain", tmp_path), threads=1) as model:
        model.chat().send("Hello", max_tokens=1)
    assert capsys.readouterr() == ("", "Running on the CPU, with a context of 8,192 tokens.\n" * terminal)
