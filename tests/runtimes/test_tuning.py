"""What is measured on the user's machine, and that no choice made from it changes a logit beyond rounding."""

import random
import signal
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
from support.fakes import runtime_of
from support.tiny_models import KINDS, write_model

import rabbet
from rabbet._engine.runtime import Capacity, Costs, Feed
from rabbet._runtimes.llama_cpp import measure, probe, tuning
from rabbet._runtimes.llama_cpp import runtime as llama
from rabbet._runtimes.llama_cpp.context import Context
from rabbet._runtimes.llama_cpp.detour import DetouringContext
from rabbet._runtimes.llama_cpp.parameters import Kernel
from rabbet._runtimes.llama_cpp.weights import Weights


@pytest.fixture
def measurements(monkeypatch, tmp_path):
    """Turns tuning on, as if the machine were quiet. The list gains the result of each measurement."""
    results, measure = [], llama.measure
    monkeypatch.delenv("RABBET_TUNE")
    monkeypatch.setenv("RABBET_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "_GLANCE", 0)
    monkeypatch.setattr(tuning._Load, "leaves", lambda *_: True)
    monkeypatch.setattr(llama, "measure", lambda *arguments: results.append(measure(*arguments)) or results[-1])
    return results


def settings(path, **options):
    with rabbet.load(path, **{"threads": 1, "context": 512, **options}) as model:
        assert model.chat().send("Hello", max_tokens=1).usage.completion_tokens == 1
        runtime = runtime_of(model)
        return runtime.kernel, runtime.capacity.batch, runtime.capacity.costs


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_measured_once_and_runs_as_measured(kind, measurements, tmp_path):
    path = write_model(kind, tmp_path)
    first, second = settings(path), settings(path)
    [measured] = measurements
    assert first == second == (measured.kernel, measured.batch, measured.costs)


@pytest.mark.parametrize("damage", [("}", ""), ('"batch": ', '"batch": 9')])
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
    kernels = {}
    monkeypatch.setattr(llama, "tuned", lambda setting, offer, *_: kernels.update(offer))
    return kernels


def test_a_plain_kernel_s_batch_is_bounded_by_the_memory_of_its_scores(offered, monkeypatch, tmp_path):
    monkeypatch.setattr(llama, "_SPARE_BYTES", 30 << 20)
    settings(write_model("plain", tmp_path), context=8192, cache_type="f16")
    assert offered == {Kernel("f16", flash=True): 1024, Kernel("f16", flash=False): 256}


def test_no_faster_kernel_is_offered_that_system_memory_cannot_hold(offered, monkeypatch, tmp_path):
    monkeypatch.setattr(llama.Plan, "left", property(lambda plan: -plan.system_context))
    monkeypatch.setattr(llama, "_SPARE_BYTES", 0)
    monkeypatch.setattr(llama, "_SPARE_SHARE", 100)
    settings(write_model("plain", tmp_path))
    assert offered == {Kernel("f16", flash=True): 128}


@pytest.mark.parametrize(("kind", "mixed"), [("plain", True), ("deepseek2", False)])
def test_latent_attention_is_not_offered_two_cache_types(kind, mixed, offered, tmp_path):
    settings(write_model(kind, tmp_path))
    assert Kernel("f16", flash=False) in offered and any(kernel.bf16_keys for kernel in offered) == mixed


def test_a_refused_kernel_leaves_the_others_to_be_measured(tmp_path):
    capacity = Capacity(context=512, cells=512, slots=1, batch=128, outputs=4, parking=0, costs=Costs.linear(0.3))
    usual, mixed = Kernel("f16", flash=True), Kernel("f16", flash=False, bf16_keys=True)
    with closing(Weights([write_model("deepseek2", tmp_path)])) as weights:
        assert measure.measure(weights, capacity, {usual: 128, mixed: 128}, 1, threading.Event()).kernel == usual


def test_a_second_load_asks_llama_cpp_nothing_about_memory(offered, monkeypatch, tmp_path):
    first = settings(path := write_model("hybrid", tmp_path), context=None)
    monkeypatch.delattr(probe.Probe, "_measure")
    assert settings(path, context=None) == first


def test_ctrl_c_ends_a_measurement(measurements, monkeypatch, tmp_path):
    def interrupt(*arguments):
        time.sleep(0.2)  # for the loading thread to begin waiting
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        arguments[-1].wait(30)
        return measure(*arguments)

    measure = llama.measure
    monkeypatch.setattr(llama, "measure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        settings(write_model("plain", tmp_path))
    assert not measurements


def test_a_busy_machine_is_not_measured(measurements, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning._Load, "leaves", lambda *_: False)
    settings(write_model("plain", tmp_path))
    assert not measurements and not (tmp_path / "tuning" / "speeds").exists()


@pytest.mark.parametrize(("kind", "seed"), [("plain", 0), ("plain", 1), ("plain", 2), ("sliding", 0)])
def test_padding_and_a_detour_through_flash_attention_lose_nothing(kind, seed, tmp_path):
    capacity = Capacity(context=512, cells=1024, slots=2, batch=16, outputs=4, parking=0, costs=Costs.linear(0.3))
    until = 200 if kind == "plain" else 0
    padding = replace(capacity, costs=Costs(passes=(1, 3, 3, 2), token=0.3, row=0))
    chance, lengths, detours = random.Random(seed), [0, 0], 0
    with closing(Weights([write_model(kind, tmp_path)])) as weights:
        plain = Context(weights, capacity, kernel := Kernel("f16", flash=False), 1)
        detouring = DetouringContext(weights, padding, kernel, 1, until=until)
        with closing(plain), closing(detouring):
            for _ in range(40):
                slot = chance.randrange(2)
                for size in [chance.choice([1, 3, 9]), *[1] * chance.randrange(16), chance.choice([1, 3])]:
                    feed = Feed(slot, lengths[slot], chance.choices(range(256), k=size), [size - 1])
                    assert np.allclose(plain.decode([feed]), detouring.decode([feed]), atol=0.05)
                    lengths[slot] += size
                detours += detouring._away is not None
                lengths[slot] = max(0, lengths[slot] - chance.choice([0, 0, 0, 2, 12, 12, 500]))
                for context in (plain, detouring):
                    assert context.rewind(slot, lengths[slot])
                    assert lengths[slot] % 5 or context.restore(slot, context.save(slot))
    assert detours > 10 or not until
