"""Where every token attends over all running sequences, requests take turns. These count passes, never time."""

from dataclasses import replace

import pytest
from support.timetable import Timetable, run

from rabbet._engine import deferral
from rabbet._engine.request import Owner
from rabbet._engine.runtime import Costs

GREEDY, MODEST = Owner("greedy"), Owner("modest")
ATTENDING = replace(Costs.linear(0.3), cell=0.002)
ROOMY = {"slots": 16, "context": 8000, "cells": 8000, "costs": ATTENDING, "proposers": []}
SLIGHTLY_ATTENDING = {"costs": replace(ATTENDING, cell=0.0004)}
OWNERS = {
    "one owner": lambda index: GREEDY,
    "a client each": lambda index: Owner(str(index)),
    "a salt each": lambda index: Owner(salt=str(index)),
    "three floods": lambda index: Owner(str(index // 4)),
}


class Clocked(Timetable):
    spent = 0

    def decode(self, feeds):
        logits = super().decode(feeds)
        cells, tokens = sum(map(len, self._slots.values())), self.batches[-1]
        self.spent += ATTENDING.of(tokens) + ATTENDING.cell * tokens * cells
        return logits


def documents(count, **fields):
    return [(0, [index] * 100, {"max_tokens": 40, "owner": GREEDY, **fields}) for index in range(count)]


def spent(requests, **capacity):
    return run(*requests, runtime=Clocked, **ROOMY | capacity)[0].runtime.spent


def test_sixteen_requests_at_once_take_about_as_long_as_one_at_a_time_where_sharing_passes_saves_nothing():
    deferring = spent(requests := documents(16))
    assert deferring < 1.02 * spent(requests, slots=1)
    assert spent(requests, costs=replace(ATTENDING, cell=0)) > 2 * deferring


@pytest.mark.parametrize("owners", OWNERS)
def test_twelve_documents_at_once_take_no_longer_than_one_at_a_time(owners):
    prompts = [[index] * (500 - 80 * (index % 4)) for index in range(12)]
    requests = [(0, prompt, {"max_tokens": 20, "owner": OWNERS[owners](prompt[0])}) for prompt in prompts]
    deferring = spent(requests)
    assert deferring <= spent(requests, slots=1)
    assert spent(requests, costs=replace(ATTENDING, cell=0)) > 2 * deferring


def test_sharing_a_small_pass_saves_no_more_than_that_pass_wastes():
    slow_to_start = replace(ATTENDING, passes=(*ATTENDING.passes[:-1], 8))  # as with another layout for large passes
    assert [slow_to_start.is_worth_joining(cells, tokens=1, sequences=1) for cells in (170, 180)] == [True, False]


def test_a_long_prompt_starts_at_once_beside_a_short_chat():
    chat, document = (0, b"x" * 50, {"max_tokens": 300}), (9, b"q" * 5000, {"max_tokens": 1})
    assert run(chat, document, **ROOMY | {"batch": 512, "costs": replace(ATTENDING, cell=0.0001)})[-1].passes < 45


def test_a_request_waits_for_one_turn_of_another_client_s_flood_and_then_has_the_engine_to_itself():
    first, second, *_, reply = run(*documents(16), (5, b"q" * 100, {"max_tokens": 40, "owner": MODEST}), **ROOMY)
    assert (5 + reply.passes, second.passes) == (2 * first.passes, 3 * first.passes)


def test_a_request_starts_at_once_if_another_client_has_more_than_its_share_running():
    flood = [(0, [index], {"max_tokens": 30 + index, "owner": GREEDY}) for index in range(40)]
    *_, reply = run(*flood, (5, b"q" * 300, {"max_tokens": 1, "owner": MODEST}), **ROOMY | SLIGHTLY_ATTENDING)
    assert reply.passes < 20


def test_a_request_waits_for_one_round_of_many_floods():
    floods = [(0, [index] * 30, {"max_tokens": 20 + index % 7, "owner": Owner(str(index % 4))}) for index in range(60)]
    *flooded, reply = run(*floods, (5, b"q" * 600, {"max_tokens": 1, "owner": MODEST}), **ROOMY | SLIGHTLY_ATTENDING)
    assert sum(each.passes < reply.passes for each in flooded) < 20


def test_other_clients_still_take_turns_beside_one_that_has_more_than_its_share():
    streams = [(0, [index], {"max_tokens": 200, "owner": GREEDY}) for index in range(2)]
    asked = [(5, [index] * 300, {"max_tokens": 20, "owner": Owner(str(index))}) for index in range(2, 5)]
    first, second, third = (reply.passes for reply in run(*streams, *asked, **ROOMY | SLIGHTLY_ATTENDING)[2:])
    assert second >= 2 * first and third >= 3 * first


def test_short_chats_of_different_clients_all_start_at_once():
    chats = [(index, [index] * 10, {"max_tokens": 60, "owner": Owner(str(index))}) for index in range(16)]
    assert max(reply.passes for reply in run(*chats, **ROOMY | {"costs": replace(ATTENDING, cell=0.0001)})) < 70


def test_waiting_requests_run_together_once_the_prefix_that_they_share_is_computed():
    sharing = [(0, [*b"s" * 600, index], {"max_tokens": 50, "owner": Owner(str(index))}) for index in range(3)]
    _, *replies = run(*documents(1), *sharing, **ROOMY | SLIGHTLY_ATTENDING)
    assert replies[-1].passes - replies[0].passes < 5


def test_a_request_does_not_wait_for_another_client_s_slow_grammar(monkeypatch):
    monkeypatch.setattr(deferral, "is_throttled", lambda sequence: sequence.owner == GREEDY)
    assert run(*documents(1), (5, b"q" * 100, {"max_tokens": 1, "owner": MODEST}), **ROOMY)[-1].passes < 15


@pytest.mark.parametrize("owner", [GREEDY, MODEST], ids=["its own", "another's"])
def test_a_request_does_not_wait_for_a_much_longer_prompt(owner):
    long = (0, b"x" * 3000, {"max_tokens": 1, "owner": GREEDY})
    assert run(long, (2, b"q" * 30, {"max_tokens": 2, "owner": owner}), **ROOMY)[-1].passes < 6


def test_a_request_does_not_wait_for_the_end_of_another_client_s_long_reply():
    long = (0, b"x" * 100, {"max_tokens": 1000, "owner": GREEDY})
    assert 200 < run(long, (5, b"q" * 100, {"max_tokens": 1, "owner": MODEST}), **ROOMY)[-1].passes < 320


def test_a_long_prompt_joins_its_owner_s_reply_once_that_has_gone_on_for_a_while():
    story, costs = (0, b"x" * 200, {"max_tokens": 1500, "owner": GREEDY}), replace(ATTENDING, cell=0.0001)
    document = (20, b"q" * 1500, {"max_tokens": 1, "owner": GREEDY})
    assert run(story, document, **ROOMY | {"costs": costs})[-1].passes < 800


@pytest.mark.parametrize("own", [range(40), [], range(0, 40, 2)], ids=["its own", "other clients'", "both"])
def test_a_request_waits_for_none_that_came_after_it(own):
    owners = [GREEDY if index in own else Owner(str(index)) for index in range(40)]
    later = [(2 + 10 * index, [index] * 24, {"max_tokens": 38, "owner": owner}) for index, owner in enumerate(owners)]
    long = (1, b"x" * 900, {"max_tokens": 1, "owner": GREEDY})
    assert 60 < run(*documents(1), long, *later, **ROOMY | SLIGHTLY_ATTENDING)[1].passes < 250


def test_a_reply_whose_window_slides_does_not_pause_for_earlier_ones():
    slow = (0, b"a", {"max_tokens": 550, "owner": GREEDY})
    sliding = (1, b"x" * 570, {"max_tokens": 60, "owner": GREEDY, "window_head": 4})
    assert run(slow, sliding, **ROOMY | SLIGHTLY_ATTENDING | {"context": 600})[-1].passes < 200
