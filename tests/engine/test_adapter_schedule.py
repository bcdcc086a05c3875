"""Adapters take turns at the passes, and share no state. These count passes, never time."""

import random
from collections import Counter
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import pytest
from support.fakes import CAPACITY, VOCABULARY, HashingRuntime, generate, reference, start

from rabbet._engine.adapters import SLICE, AdapterSchedule
from rabbet._engine.images import placeholder_tokens
from rabbet._engine.request import Owner
from rabbet._engine.runtime import Costs
from rabbet._engine.scheduler import Engine

SHIFTS = {None: 0, "a": 1000, "b": 2000}


class AdaptedRuntime(HashingRuntime):
    """What it keeps of a token depends on the adapter, so state that was made under another changes the output."""

    def __init__(self, **capacity):
        super().__init__(VOCABULARY, replace(CAPACITY, **{"costs": Costs.linear(0), **capacity}))
        self.digests = {"a": "1", "b": "2"}
        self.active, self.switches, self.passes, self.images = None, [], [], []

    def activate(self, name):
        self.active = name
        self.switches.append(name)

    def decode(self, feeds):
        self.passes.append(self.active)
        return super().decode([replace(feed, tokens=shifted(feed.tokens, self.active)) for feed in feeds])

    def prefill_image(self, slot, position, image):
        self.images.append(self.active)
        super().prefill_image(slot, position, image)


def shifted(tokens, adapter):
    return [token + SHIFTS[adapter] for token in tokens]


def expected(prompt, adapter, count):
    reply = []
    for _ in range(count):
        reply += reference(shifted([*prompt, *reply], adapter), 1)
    return reply


@pytest.fixture
def engine_with():
    engines = []

    def make(**capacity):
        engines.append(Engine(runtime := AdaptedRuntime(**capacity), adapters=runtime))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


def together(engine, requests):
    replies = engine.between_steps(lambda: [start(engine, prompt, **fields) for prompt, fields in requests])
    assert [reply.wait().error for reply in replies] == [None] * len(replies)
    return replies


@pytest.mark.parametrize("capacity", [{}, {"context": 160, "cells": 200}, {"recurrent": True}], ids=str)
def test_mixed_requests_get_what_each_would_alone(engine_with, capacity):
    engine, chance = engine_with(**capacity), random.Random(0)
    for _ in range(3):
        owners = [Owner(chance.choice("xy"), adapter=chance.choice(list(SHIFTS))) for _ in range(12)]
        requests = [(b"s" * chance.choice([40, 90]) + b"?", {"owner": owner, "max_tokens": 25}) for owner in owners]
        for (prompt, fields), reply in zip(requests, together(engine, requests), strict=True):
            assert reply.tokens == expected(prompt, fields["owner"].adapter, 25)


def test_a_prefix_is_reused_only_under_its_own_adapter(engine_with):
    engine = engine_with()
    replies = [generate(engine, b"p" * 50, max_tokens=1, owner=Owner(adapter=each)) for each in [*SHIFTS, "b", "a"]]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 0, 49, 49]
    assert engine.runtime.switches == ["a", "b", "a"]


def test_an_image_is_prefilled_under_each_adapter_that_is_asked_about_it(engine_with):
    engine, image = engine_with(), SimpleNamespace(digest=b"picture", cells=8, positions=8, encode=lambda: None)
    tokens = placeholder_tokens(image)
    fields = {"images": {tokens[0]: image}, "max_tokens": 2}
    together(engine, [([*tokens, 97], {"owner": Owner(adapter=each), **fields}) for each in ("a", "b", None)])
    assert Counter(engine.runtime.images) == Counter(SHIFTS.keys())


def test_each_gets_whole_slices_in_which_its_sequences_share_passes(engine_with):
    engine = engine_with()
    together(engine, [([97 + n], {"owner": Owner(adapter="ab"[n % 2]), "max_tokens": 3 * SLICE}) for n in range(4)])
    assert [(each, len([*run])) for each, run in groupby(engine.runtime.passes)] == [("a", SLICE), ("b", SLICE)] * 3
    assert engine.runtime.switches == ["a", "b"] * 3


def test_a_flood_that_holds_every_slot_lets_another_adapter_in(engine_with):
    engine = engine_with()
    flood = [([97], {"owner": Owner(adapter="a"), "max_tokens": 100})] * 12
    together(engine, [*flood, ([97], {"owner": Owner(adapter="b"), "max_tokens": 1})])
    assert engine.runtime.passes.index("b") <= SLICE and engine.runtime.switches == ["a", "b", "a"]


def slices(owners, count):
    schedule = AdapterSchedule(SimpleNamespace(activate=lambda name: None))
    for _ in range(count):
        schedule.charge(SLICE)
        schedule.choose(owners)
        yield schedule.active


def test_many_adapters_gain_a_client_nothing():
    owners = [*(Owner("greedy", adapter=each) for each in "abc"), Owner("modest", adapter="d")]
    assert Counter(slices(owners, 60)) == {"a": 10, "b": 10, "c": 10, "d": 30}


def test_no_mixture_of_clients_starves_an_adapter():
    chance = random.Random(0)
    for _ in range(300):
        owners = [Owner(chance.choice("xyz"), adapter=chance.choice("abcd")) for _ in range(chance.randint(2, 9))]
        assert set([*slices(owners, 48)][-12:]) == {owner.adapter for owner in owners}
