"""What is measured on the user's machine, and when."""

import math
import signal
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from support.fakes import runtime_of
from support.tiny_models import KINDS, write_model

import rabbet
from rabbet._engine.runtime import Capacity, Costs
from rabbet._runtimes.llama_cpp import planner, probe, tuning
from rabbet._runtimes.llama_cpp import runtime as llama
from rabbet._runtimes.llama_cpp.context import Kernel
from rabbet._runtimes.llama_cpp.weights import Weights


@pytest.fixture
def measurements(monkeypatch, tmp_path):
    """Turns tuning on, as if the machine were quiet. The list gains the result of each measurement."""
    results, measure = [], tuning.measure
    monkeypatch.delenv("RABBET_TUNE")
    monkeypatch.setenv("RABBET_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "_LOAD_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(tuning, "_had_cores", lambda *_: True)
    monkeypatch.setattr(tuning, "measure", lambda *arguments: results.append(measure(*arguments)) or results[-1])
    return results


def settings(path, **options):
    with rabbet.load(path, **{"threads": 1, "context": 512, **options}) as model:
        assert model.chat().send("Hello", max_tokens=1).usage.completion_tokens == 1
        runtime = runtime_of(model)
        return runtime.kernel, runtime.capacity.costs


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_measured_once_and_runs_as_measured(kind, measurements, tmp_path):
    path = write_model(kind, tmp_path)
    first, second = settings(path), settings(path)
    [measured] = measurements
    assert first == second == (measured.kernel, measured.costs)


@pytest.mark.parametrize("damage", [("}", ""), ('"token": ', '"token": 9')])
def test_a_damaged_record_is_measured_again(damage, measurements, tmp_path):
    settings(path := write_model("plain", tmp_path))
    [record] = (tmp_path / "tuning" / "speeds").iterdir()
    record.write_text(record.read_text().replace(*damage))
    settings(path), settings(path)
    assert len(measurements) == 2


@pytest.mark.parametrize("cache_type", ["f16", "f32"])
def test_a_cache_type_that_is_asked_for_is_kept(cache_type, measurements, tmp_path):
    kernel, *_ = settings(write_model("plain", tmp_path), cache_type=cache_type)
    assert (kernel.cache_type, kernel.bf16_keys, len(measurements)) == (cache_type, False, 1)


@pytest.mark.timeout(60)
def test_neither_measuring_nor_a_reply_leaves_workers_that_would_slow_another_thread_s(measurements, tmp_path):
    before = {thread.id for thread in psutil.Process().threads()}
    with rabbet.load(write_model("plain", tmp_path), threads=2, context=512) as model:
        model.chat().send("Hello", max_tokens=3)
        allowed = before | {model.backend._engine._thread.native_id}
        while not {thread.id for thread in psutil.Process().threads()} <= allowed:  # or the test times out
            time.sleep(0.01)
    assert len(measurements) == 1


@pytest.fixture
def offered(measurements, monkeypatch):
    kernels = []
    monkeypatch.setattr(llama, "tune", lambda *arguments: kernels.extend(arguments[3]))
    return kernels


@pytest.mark.parametrize(("extra", "plain"), [(30 << 20, True), (1 << 20, False)])
def test_plain_attention_is_offered_only_with_room_for_its_scores(extra, plain, offered, monkeypatch, tmp_path):
    monkeypatch.setattr(planner, "_EXTRA_BYTES", extra)
    settings(write_model("plain", tmp_path), context=8192, cache_type="f16")
    assert offered == [Kernel("f16", flash=True), *[Kernel("f16", flash=False)] * plain]


def test_no_faster_kernel_is_offered_that_system_memory_cannot_hold(offered, monkeypatch, tmp_path):
    monkeypatch.setattr(planner.Plan, "left", property(lambda plan: -plan.system_context))
    monkeypatch.setattr(planner, "_EXTRA_BYTES", 0)
    monkeypatch.setattr(planner, "_EXTRA_SHARE", 100)
    settings(write_model("plain", tmp_path))
    assert offered == [Kernel("f16", flash=True)]


def test_the_default_cache_takes_16_bits_whichever_kernel_is_fastest(offered, tmp_path):
    settings(write_model("plain", tmp_path))
    # In these words, saved chats name the kernel that their state is for.
    assert list(map(str, offered)) == ["flash, f16", "plain, f16", "plain, f16 with bf16 keys"]


@pytest.mark.parametrize(("kind", "mixed"), [("plain", True), ("deepseek2", False)])
def test_latent_attention_is_not_offered_two_cache_types(kind, mixed, offered, tmp_path):
    settings(write_model(kind, tmp_path))
    assert Kernel("f16", flash=False) in offered and any(kernel.bf16_keys for kernel in offered) == mixed


def test_a_refused_kernel_leaves_the_others_to_be_measured(tmp_path):
    capacity = Capacity(
        context=512, cells=512, slots=1, batch=128, outputs=4, offload_budget=0, costs=Costs.linear(0.3)
    )
    usual, mixed = Kernel("f16", flash=True), Kernel("f16", flash=False, bf16_keys=True)
    with closing(Weights([write_model("deepseek2", tmp_path)])) as weights:
        assert tuning.measure(weights, capacity, [usual, mixed], 1, threading.Event()).kernel == usual


@pytest.mark.parametrize(
    ("small", "large", "layout"), [(1.1, 1.3, "repacked"), (1, 0.99, "repacked"), (1.2, 0.9, "both"), (1, 0.5, "plain")]
)
def test_the_layout_is_chosen_once_by_small_and_large_passes(small, large, layout, measurements, monkeypatch, tmp_path):
    """The figures are the plain layout's times, as multiples of the repacked one's."""
    loads, load = [], Weights.__init__

    def noting(self, *arguments, repack=True, **options):
        load(self, *arguments, repack=repack, **options)
        loads.append(repack)

    def seconds(timer, size, rows=1):
        return size / 1000 * (1 if loads[-1] else small if size < 32 else large)

    monkeypatch.setattr(Weights, "__init__", noting)
    monkeypatch.setattr(Weights, "repacked", property(lambda weights: weights._params.use_extra_bufts))
    monkeypatch.setattr("rabbet._runtimes.llama_cpp.runtime.has_accelerator", lambda: False)
    monkeypatch.setattr(tuning._PassTimer, "seconds", seconds)
    settings(path := write_model("plain", tmp_path))
    loads.clear()
    with rabbet.load(path, threads=1, context=512) as model:
        assert (loads, bool(runtime_of(model).weights.layouts)) == ([layout != "plain"], layout == "both")


def test_costs_keep_the_steps_of_a_kernel_that_computes_whole_tiles():
    def seconds(tokens, rows=1):
        return 0.01 * (rows - 1) + (0.1 * tokens if tokens < 8 else 0.3 + 0.4 * math.ceil(tokens / 16))

    deep = {size: seconds(size) + 0.001 * size * (tuning._DEEP - tuning._SHALLOW) for size in (1, 16)}
    costs = tuning._costs(SimpleNamespace(seconds=seconds), deep)
    assert [costs.of(size) for size in range(1, 200)] == pytest.approx([10 * seconds(size) for size in range(1, 200)])
    assert (costs.row, costs.cell) == pytest.approx((0.1, 0.01))


def test_a_second_load_asks_llama_cpp_nothing_about_memory(offered, monkeypatch, tmp_path):
    first = settings(path := write_model("hybrid", tmp_path), context=None)
    monkeypatch.setattr(probe.Probe, "_measure", lambda *_: pytest.fail("measured again"))
    assert settings(path, context=None) == first


def test_ctrl_c_ends_a_measurement(measurements, monkeypatch, tmp_path):
    def interrupt(*arguments):
        time.sleep(0.2)  # for the loading thread to begin waiting
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        arguments[-1].wait(30)
        return measure(*arguments)

    measure = tuning.measure
    monkeypatch.setattr(tuning, "measure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        settings(write_model("plain", tmp_path))
    assert not measurements


def test_a_busy_machine_is_not_measured(measurements, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_had_cores", lambda *_: False)
    settings(write_model("plain", tmp_path))
    assert not measurements and not (tmp_path / "tuning" / "speeds").exists()
