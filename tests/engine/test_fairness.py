"""One client's flood leaves another its share. These count passes, never time."""

import random
from types import SimpleNamespace

import pytest
from support.fakes import VOCABULARY, HashingRuntime, engine_on, generate, reference
from support.timetable import run

from rabbet._engine import eviction
from rabbet._engine.images import placeholder_tokens
from rabbet._engine.request import Owner
from rabbet._engine.runtime import Costs
from rabbet.testing import scripted

END = min(VOCABULARY.ends)
GREEDY, MODEST = Owner("greedy"), Owner("modest")
FLOODS = {
    "clients": (lambda index: GREEDY, MODEST),
    "salts": (lambda index: Owner(salt="greedy"), Owner(salt="modest")),
    "a client with many salts": (lambda index: Owner("greedy", str(index)), MODEST),
}


@pytest.mark.parametrize("capacity", [{}, {"slots": 8, "context": 360, "cells": 360}], ids=["slots", "cells"])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_request_starts_at_once_although_a_flood_holds_all(flood, capacity):
    greedy, modest = FLOODS[flood]
    many = [(0, [index] * 4, {"max_tokens": 40, "owner": greedy(index)}) for index in range(10)]
    *flooded, reply = run(*many, (5, b"q" * 8, {"max_tokens": 5, "owner": modest}), **capacity)
    assert reply.passes <= 7
    assert [each.tokens for each in flooded] == [reference([index] * 4, 40) for index in range(10)]


@pytest.mark.parametrize("flood", FLOODS)
def test_where_only_one_can_run_a_request_waits_for_that_one_alone(flood):
    greedy, modest = FLOODS[flood]
    many = [(0, [index], {"max_tokens": 20, "owner": greedy(index)}) for index in range(8)]
    assert run(*many, (5, b"q", {"max_tokens": 5, "owner": modest}), slots=1)[-1].passes <= 20


def test_two_floods_get_equal_shares():
    floods = [
        (at, [index], {"max_tokens": 30, "owner": owner})
        for at, owner in [(0, GREEDY), (3, MODEST)]
        for index in b"abcdef"
    ]
    passes = [reply.passes for reply in run(*floods)]
    assert abs(max(passes[:6]) - max(passes[6:])) <= 30
    assert sorted(passes[6:])[1] <= 31


@pytest.mark.parametrize("owner", [GREEDY, MODEST], ids=["its own", "another's"])
def test_short_prompts_without_end_do_not_starve_a_long_one(owner):
    short = [(0, [index] * 40, {"max_tokens": 1, "owner": GREEDY}) for index in range(100)]
    assert run((0, b"x" * 300, {"max_tokens": 1, "owner": owner}), *short)[0].passes < 45


def test_one_client_s_images_do_not_hold_up_another_s():
    prefilled = []

    def looking(names, owner):
        images = [
            SimpleNamespace(digest=name.encode(), cells=4, positions=4, encode=lambda name=name: prefilled.append(name))
            for name in names
        ]
        prompt = [*(cell for image in images for cell in placeholder_tokens(image)), 10]
        return 0, prompt, {"max_tokens": 1, "owner": owner, "images": {placeholder_tokens(p)[0]: p for p in images}}

    run(looking("abcdef", GREEDY), looking("ghijkl", GREEDY), looking("XY", MODEST))
    assert prefilled.index("Y") == 3


def test_one_client_s_rows_do_not_wait_for_another_s():
    rows = [(0, [index], {"max_tokens": 40, "background": True, "owner": GREEDY}) for index in range(4)]
    assert run(*rows, (5, b"q", {"max_tokens": 5, "background": True, "owner": MODEST}))[-1].passes <= 6


def test_a_prompt_neither_waits_for_nor_shares_another_salt_s_prefill_of_it():
    arrivals = [(0, b"x" * 200, {"max_tokens": 9, "owner": Owner(salt=salt)}) for salt in "aba"]
    assert [reply.usage.cached_tokens > 0 for reply in run(*arrivals)] == [False, False, True]


@pytest.mark.parametrize("kind", [{}, {"window": 16}, {"recurrent": True}], ids=["full", "window", "recurrent"])
@pytest.mark.parametrize("seed", range(4))
def test_preemption_changes_no_reply(kind, seed):
    chance = random.Random(seed)
    arrivals = [
        (
            chance.randint(0, 30) * bool(index),
            [*b"s" * chance.choice([0, 60]), END, *chance.choices(b"abc", k=chance.randint(1, 90)), END, 10],
            {
                "max_tokens": chance.choice([1, 10, 50]) if index else 50,
                "owner": Owner(chance.choice("aaabc"), chance.choice([None, "s"])),
                "reuse": chance.random() < 0.8,
            },
        )
        for index in range(14)
    ]
    room = {"context": 300, "cells": chance.choice([300, 900]), "offload_budget": chance.choice([0, 9000, 1 << 20])}
    replies = run(*arrivals, costs=Costs.linear(0.3), **room, **kind)
    assert [reply.tokens for reply in replies] == [reference(text, asked["max_tokens"]) for _, text, asked in arrivals]


@pytest.mark.parametrize("capacity", [{}, {"offload_budget": 4000}], ids=["entries", "bytes"])
@pytest.mark.parametrize("idle_for", [0, eviction.IN_USE + 1])
def test_a_flood_pushes_out_its_own_state_and_what_nobody_uses(capacity, idle_for, monkeypatch):
    engine, now = engine_on(runtime=HashingRuntime, **capacity), eviction.monotonic
    generate(engine, b"m" * 50, max_tokens=1, owner=MODEST)
    monkeypatch.setattr(eviction, "monotonic", lambda: now() + idle_for)
    for salt in range(40):
        generate(engine, b"g" * 50, max_tokens=1, owner=Owner("greedy", str(salt)))
    assert len(engine.cache.idle) < 20
    assert generate(engine, b"m" * 50, max_tokens=1, owner=MODEST).usage.cached_tokens == (0 if idle_for else 49)


def test_a_stream_tells_the_engine_whose_it_is():
    model = scripted(["ok"])
    stream = model.chat().stream("Hi", cache_salt="salt")
    stream.on_behalf_of("client")
    assert stream.reply.text == "ok"
    engine = model.backend._engine
    assert engine.between_steps(lambda: [entry.owner for entry in engine.cache.idle]) == [Owner("client", "salt")]
