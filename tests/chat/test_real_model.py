"""SmolLM2 on llama.cpp, end to end."""

import asyncio
import signal
import sys
import threading
from contextlib import closing
from dataclasses import dataclass

import psutil
import pytest
from support.fakes import runtime_of
from support.llama_source import models_folder

import rabbet
from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp.library import create
from rabbet._runtimes.llama_cpp.machine import usable_cores
from rabbet._runtimes.llama_cpp.planner import ModelParts
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime


@dataclass
class Person:
    name: str
    city: str


def test_a_record_from_a_sentence(model):
    reply = model.chat().send("Ada Moreau lives in Lyon.", schema=Person, temperature=0)
    assert reply.value == Person("Ada Moreau", "Lyon")
    assert reply.usage.forced_tokens and reply.usage.drafted_tokens


def test_replies_in_one_batch_do_not_mix(model):
    names = ["Ada Moreau", "Tomas Berg", "Mei Tanaka", "Omar Haddad"]

    async def extract_all():
        sends = [model.chat().asend(f"{name} lives in Lyon.", schema=Person, temperature=0) for name in names]
        return [reply.value.name for reply in await asyncio.gather(*sends)]

    assert asyncio.run(extract_all()) == names


def test_a_seed_repeats_with_other_requests_between(model):
    def story(seed):
        return model.chat().send("Tell a story.", seed=seed, temperature=1.2, max_tokens=12).text

    story(0)
    first, other, again = story(0), story(1), story(0)
    assert first == again != other


def test_load_s_options_override_the_defaults(model, smollm):
    assert runtime_of(model).threads == usable_cores()
    with rabbet.load(smollm, context=64, threads=1, gpu_layers=0, cache_type="q8_0", cache_memory=8 << 20) as small:
        runtime = runtime_of(small)
        assert (runtime.threads, runtime.kernel.cache_type, runtime.capacity.context) == (1, "q8_0", 64)
        assert "Paris" in small.chat().send("The capital of France?", temperature=0, max_tokens=12).text
    with pytest.raises(rabbet.BackendError, match="closed"):
        small.chat().send("Hello")


@pytest.mark.parametrize("size", [3, 4, 30, 100_000, 2_000_000, 100_000_000])
def test_a_cut_gguf_is_named_as_such(smollm, tmp_path, size):
    with smollm.open("rb") as whole:
        (tmp_path / "cut.gguf").write_bytes(whole.read(size))
    with pytest.raises(rabbet.ModelError, match=r"cut\.gguf.*(cut short|not a GGUF)"):
        rabbet.load(tmp_path / "cut.gguf")


def test_a_gguf_without_weights_is_refused():
    with pytest.raises(rabbet.ModelError, match="does not load"):
        rabbet.load(models_folder() / "ggml-vocab-gpt-2.gguf")


def test_dropped_state_goes_back_to_the_system_at_once(smollm):
    with closing(LlamaRuntime(ModelParts([smollm]), LoadOptions(context=256))) as runtime:
        runtime.decode([Feed(0, 0, [1, 2, 3, 4])])
        states = [runtime.save(0) for _ in range(500)]
        half, before = 250 * states[0].nbytes, psutil.Process().memory_info().rss
        del states[::2]
        assert before - psutil.Process().memory_info().rss > 0.8 * half


def test_ctrl_c_waits_for_what_is_being_created_and_frees_it():
    aborted, freed = threading.Event(), []

    def interrupted():
        while sys._current_frames()[threading.main_thread().ident].f_back.f_code.co_name != "result":
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return aborted.wait(30) and "context"

    with pytest.raises(KeyboardInterrupt):
        create(interrupted, free=freed.append, abort=aborted.set)
    assert freed == ["context"]
