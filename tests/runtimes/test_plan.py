"""The memory planner, on a model like an 8B Llama: 4 GiB of weights, and 128 KiB for each token."""

import random
from dataclasses import replace

import pytest

import rabbet
from rabbet._core.options import LoadOptions
from rabbet._runtimes.llama_cpp.machine import Gpu
from rabbet._runtimes.llama_cpp.plan import HOST, MARGIN, Footprint, FreeMemory, plan_memory

MIB, GIB = 1 << 20, 1 << 30


def measure(placement, cells):
    split = 0 < placement.layers < 33  # which takes more for computing
    return Footprint(
        weights=[128 * MIB] * 32 + [0],
        experts=[0] * 33,
        cache=[4096 * cells] * 32 + [0],
        embeddings=0,
        tied=0,
        compute={HOST: 0} | {gpu.name: 256 * MIB * split for gpu, _ in placement.runs},
        trained_context=131072,
        slots=16,
    )


def plan(free, *cards, unified=False, **options):
    gpus = tuple(Gpu(name=f"GPU{index}", free=int(size * GIB), unified=unified) for index, size in enumerate(cards))
    return plan_memory(measure, FreeMemory(int(free * GIB), gpus), LoadOptions(**options))


@pytest.mark.parametrize(
    ("options", "free", "context", "cells"),
    [
        ({}, 64, 40960, 40960),
        ({}, 10, 40960, 40960),
        ({}, 9, 32768, 32768),
        ({}, 8, 16384, 16384),
        ({}, 0, 2048, 2048),
        ({"context": 512}, 64, 512, 4096),
        ({"context": 512}, 3, 512, 512),
        ({"context": 100_000}, 64, 100_000, 100_000),
        ({"cache_memory": GIB}, 64, 4096, 4096),
        ({"cache_memory": 64 * MIB}, 64, 512, 512),
        ({"context": 1024, "cache_memory": 32 * GIB}, 64, 1024, 16384),
    ],
)
def test_the_context_is_what_fits(options, free, context, cells):
    chosen = plan(free, **options)
    assert (chosen.context, chosen.cells) == (context, cells)


@pytest.mark.parametrize(
    "options", [{"context": 100_000}, {"context": 16384, "cache_memory": GIB}, {"cache_memory": 1}]
)
def test_a_context_that_cannot_fit_is_refused(options):
    with pytest.raises(rabbet.InvalidRequest, match=r"needs \d+ MiB"):
        plan(8, **options)


def test_a_long_context_leaves_room_for_idle_chats():
    assert plan(32, context=131072).offload(None) == 6 * GIB
    assert plan(256, context=131072).offload(None) == 32 * GIB


def test_idle_chats_get_system_memory_whatever_the_gpu_has():
    assert [plan(4, size, context=8192).offload(None) for size in (8, 80)] == [2 * GIB] * 2


def test_unified_memory_is_counted_once():
    shared, apart = plan(8, 12, unified=True), plan(8, 12)
    assert shared.all_on_gpus and (shared.context, apart.context) == (16384, 40960)
    assert shared.taken.total() + 2 * shared.offload(None) == 8 * GIB


def test_a_context_that_is_asked_for_moves_layers_off_the_gpu():
    assert [plan(32, 7, context=size).placement.layers for size in (8192, 32768)] == [33, 24]


def test_layers_that_are_asked_for_are_placed_even_if_they_do_not_fit():
    assert [count for _, count in plan(32, 2, 2, gpu_layers=-1, context=8192).placement.runs] == [16, 17]
    assert plan(32, 80, gpu_layers=5).placement.layers == 5


def test_no_gpu_is_ever_asked_for_more_than_it_has():
    chance = random.Random(0)
    for _ in range(200):
        cards = [chance.uniform(0, 10) for _ in range(chance.randint(1, 3))]
        chosen = plan(chance.uniform(16, 64), *cards, context=chance.choice([None, None, 512, 50_000]))
        assert chosen.footprint == measure(chosen.placement, chosen.cells)
        assert all(chosen.taken[gpu.name] <= max(0, gpu.free - MARGIN) for gpu in chosen.free.gpus)


def test_even_the_latest_chat_gets_no_more_than_is_left():
    assert [plan(free).offload_limit(None) for free in (10, 16)] == [GIB / 2, 6.5 * GIB]


def test_a_default_context_leaves_room_for_checkpoints():
    def with_windows(placement, cells):
        return replace(measure(placement, cells), cache=[160 * MIB + 1024 * cells] * 32 + [0], slots=4)

    chosen = [plan_memory(with_windows, FreeMemory(free * GIB), LoadOptions()) for free in (14, 16)]
    assert chosen[0].context < 32768 and chosen[1].context == 40960


@pytest.mark.parametrize(("maps_files", "spare"), [(True, 11), (False, 10)])
def test_a_tied_embedding_that_a_gpu_reads_in_place_is_counted_once(maps_files, spare):
    def tied(placement, cells):
        return replace(measure(placement, cells), weights=[128 * MIB] * 32 + [GIB], embeddings=GIB, tied=GIB)

    gpu = Gpu(name="GPU0", free=16 * GIB, unified=True, maps_files=maps_files)
    assert plan_memory(tied, FreeMemory(16 * GIB, (gpu,)), LoadOptions()).spare == spare * GIB


@pytest.mark.parametrize(
    ("sizes", "options", "ending"),
    [
        ((32, 7), {}, "16,384 tokens. A longer one would move layers to the CPU."),
        ((8,), {}, "16,384 tokens. Memory is short for a longer one."),
        ((8,), {"context": 512}, "512 tokens."),
        ((64,), {}, "40,960 tokens."),
    ],
)
def test_the_notice_says_why_a_default_context_is_short(sizes, options, ending):
    assert plan(*sizes, **options).notice(LoadOptions(**options)).endswith(ending)
