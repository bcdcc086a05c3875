"""Draft models on fake runtimes. One that hashes as its target does is always right, unless its cache is faulty."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.fakes import CAPACITY, VOCABULARY, HashingRuntime, generate, hashed_logits, reference, start

from rabbet._constraints.matcher import Matchers
from rabbet._core.options import Sampling
from rabbet._engine import throttle
from rabbet._engine.images import placeholder_tokens
from rabbet._engine.request import Owner, Request
from rabbet._engine.runtime import Costs
from rabbet._engine.scheduler import Engine
from rabbet._engine.speculative.draft_model import DraftModel
from rabbet._engine.speculative.drafting import DraftProposer
from rabbet._engine.speculative.ngram import NgramProposer
from rabbet._engine.speculative.proposer import Proposer, Run

ROOMY, TIGHT = Costs.linear(0.02), Costs((1, 1.65, 2.25, *np.linspace(2.45, 7.3, 13).tolist()), 0.4, 0.04)
LONG = bytes(np.random.default_rng(0).integers(100, 123, 300).tolist())


class Small(HashingRuntime):
    """Sure of itself. `guess` gets its tokens, and gives its logits."""

    def __init__(self, guess=hashed_logits, vocabulary=VOCABULARY, **capacity):
        super().__init__(vocabulary, replace(CAPACITY, **capacity))
        self.guess, self.widths = guess, []

    def decode(self, feeds):
        self.widths.append(len(feeds))
        rows = super().decode(feeds)
        assert max(max(feed.tokens) for feed in feeds) < len(self.vocabulary.pieces)
        return [[50 * self.guess(self._slots[feed.slot]) for _ in each] for feed, each in zip(feeds, rows, strict=True)]


class Silent(Proposer):
    def propose(self, sequence, lookahead):
        return []


def wrong(tokens):
    return np.roll(hashed_logits(tokens), 3)


@pytest.fixture
def pair():
    """Makes an engine with a draft model, whose passes cost `ratio` of the target's."""
    engines = []

    def make(small=None, *, ratio=0.05, rival=None, costs=ROOMY, **capacity):
        target, small = HashingRuntime(VOCABULARY, replace(CAPACITY, costs=costs, **capacity)), small or Small()
        rival, model = rival or Silent(), DraftModel(small, costs.scaled(ratio))
        engines.append(Engine(target, [DraftProposer(model, target, rival), rival]))
        return engines[-1], small

    yield make
    for engine in engines:
        engine.close()


def together(engine, prompts, length, **request):
    replies = engine.between_steps(lambda: [start(engine, each, max_tokens=length, **request) for each in prompts])
    assert [reply.wait().tokens for reply in replies] == [reference(prompt, length) for prompt in prompts]
    return sum(reply.usage.drafted_tokens for reply in replies) / (len(prompts) * length)


def test_sequences_are_drafted_for_in_the_same_passes(pair):
    engine, small = pair()
    assert together(engine, [b"p", b"q", b"r"], 60) > 0.7
    assert small.widths.count(3) > 0.8 * len(small.widths) and sum(small.batches) <= 3 * 61


@pytest.mark.parametrize("memory", [{}, {"recurrent": True}, {"window": 16}], ids=["plain", "recurrent", "sliding"])
def test_rejected_drafts_leave_nothing_in_the_draft_models_cache(pair, memory):
    def guess(tokens):
        return wrong(tokens) if len(tokens) % 5 == 0 else hashed_logits(tokens)

    engine, small = pair(Small(guess, **memory))
    assert together(engine, [b"p"], 200) > 0.7
    assert sum(small.batches) < 3 * 200


def test_the_distribution_of_replies_stays(pair, monkeypatch):
    monkeypatch.setattr(Request, "repeatable", False)
    (engine, _), plain = pair(), Engine(HashingRuntime(VOCABULARY, CAPACITY))
    drafted = 0
    for seed in range(30):
        sampling = Sampling(temperature=1, min_p=0, seed=seed)
        replies = [generate(each, b"p", sampling, max_tokens=12, logprobs=seed % 2 or None) for each in (engine, plain)]
        assert (replies[0].tokens, replies[0].scores) == (replies[1].tokens, replies[1].scores)
        drafted += replies[0].usage.drafted_tokens
    plain.close()
    assert drafted > 100


def test_a_grammar_that_is_slow_for_drafts_sits_out_passes(pair, monkeypatch):
    matcher, tried = Matchers(VOCABULARY).start("start: /[abc]{100}/"), []
    monkeypatch.setattr(matcher, "allows", lambda tokens, allows=matcher.allows: tried.append(tokens) or allows(tokens))
    monkeypatch.setattr(throttle, "time", SimpleNamespace(thread_time=lambda: len(tried), perf_counter=lambda: 0))
    (engine, small), matchers = pair(), {b"p": matcher, b"q": None}
    replies = engine.between_steps(lambda: [start(engine, p, max_tokens=60, matcher=m) for p, m in matchers.items()])
    assert [reply.wait().tokens for reply in replies] == [reference(prompt, 60) for prompt in matchers]
    assert 0 < small.widths.count(2) < CAPACITY.outputs  # they share only their first draft


def test_drafts_keep_to_the_grammar_and_run_through_forced_tokens(pair):
    def guess(tokens):
        logits = hashed_logits(tokens)
        logits[ord("z")] = 100  # its first choice is never allowed
        return logits

    grammar, (engine, _) = "start: /(<key=[abc][abc]>){8}/", pair(Small(guess))
    plain = Engine(HashingRuntime(VOCABULARY, CAPACITY))
    drafting, alone = (generate(each, b"p", matcher=Matchers(VOCABULARY).start(grammar)) for each in (engine, plain))
    plain.close()
    assert drafting.tokens == alone.tokens and drafting.usage.forced_tokens == alone.usage.forced_tokens
    assert len(engine.runtime.batches) <= 5 and len(plain.runtime.batches) == 16


@pytest.mark.parametrize(
    ("later", "is_shared"),
    [
        ({}, True),
        ({"owner": Owner(salt="x")}, False),
        ({"owner": Owner(adapter="x")}, False),
        ({"reuse": False}, False),
    ],
    ids=["same owner", "salt", "adapter", "no reuse"],
)
def test_a_later_turn_reuses_the_draft_models_cache_only_within_its_scope(pair, later, is_shared):
    engine, small = pair()
    first = generate(engine, LONG, max_tokens=40)
    generate(engine, b"another chat", max_tokens=10)
    engine.scheduler._adapters.active = later.get("owner", Owner()).adapter
    small.batches.clear()
    assert together(engine, [LONG + bytes(first.tokens) + b"more"], 40, **later) > 0.5
    assert (sum(small.batches) < 70) if is_shared else (sum(small.batches) > len(LONG))


def test_a_prefix_that_running_sequences_share_is_prefilled_once(pair):
    engine, small = pair()
    assert together(engine, [LONG + bytes([end]) for end in b"xyz"], 80) > 0.5
    assert sum(small.batches) < len(LONG) + 3 * 90


@pytest.mark.parametrize(
    ("target", "own"),
    [({"context": 150, "cells": 150}, {}), ({}, {"cells": 150}), ({}, {"context": 90}), ({}, {"slots": 1})],
    ids=["preemption", "few cells", "short context", "few slots"],
)
def test_replies_go_on_where_either_model_runs_out_of_room(pair, target, own):
    engine, _ = pair(Small(**own), **target)
    assert together(engine, [b"p", b"q"], 120) > 0.3
    assert not engine.between_steps(lambda: engine.scheduler._proposers[0]._drafter._cache.running)


def test_drafts_go_on_after_the_window_slides(pair):
    (engine, _), plain = pair(context=100), Engine(HashingRuntime(VOCABULARY, replace(CAPACITY, context=100)))
    drafting, alone = (generate(each, b"head", max_tokens=300, window_head=4) for each in (engine, plain))
    plain.close()
    assert drafting.tokens == alone.tokens and drafting.usage.drafted_tokens > 220


def test_the_draft_model_sees_no_image_and_no_token_that_it_lacks(pair):
    class Picture:
        digest, cells, positions = b"picture", 6, 2

        def encode(self):
            pass

    cells, seen = placeholder_tokens(picture := Picture()), []
    vocabulary = replace(VOCABULARY, pieces=VOCABULARY.pieces[:256])
    engine, _ = pair(Small(lambda tokens: seen.append(tokens[:]) or hashed_logits(tokens), vocabulary))
    reply = generate(engine, [112, 256, *cells, 113], images={cells[0]: picture}, max_tokens=20)
    assert len(reply.tokens) == 20 and seen[0] == [112, 113, reply.tokens[0]]


def test_a_draft_model_that_fails_costs_only_speed(pair, caplog):
    engine, small = pair(Small(lambda tokens: hashed_logits(tokens) if len(tokens) < 5 else 1 / 0))
    reply = generate(engine, b"p", matcher=Matchers(VOCABULARY).start("start: /[abc]{30}/"))
    assert reply.tokens == reference(b"p", 30) and len(caplog.records) == 1
    small.guess = hashed_logits
    assert together(engine, [b"p"], 40) > 0.7


def test_a_failure_in_the_middle_of_a_lookahead_leaves_the_grammar_where_it_was(pair, caplog):
    class FailsOnce(Proposer):
        def propose(self, sequence, lookahead):
            if sequence.is_decoding and not caplog.records:
                raise RuntimeError(lookahead.take(ord("a")))
            return []

    engine, _ = pair(rival=FailsOnce())
    reply = generate(engine, b"p", matcher=Matchers(VOCABULARY).start("start: /[abc]{30}/"))
    assert reply.tokens == reference(b"p", 30) and len(caplog.records) == 1


# Whether to draft


def time_of(engine, small, ratio):
    costs = engine.runtime.capacity.costs
    return sum(map(costs.of, engine.runtime.batches)) + ratio * sum(map(costs.of, small.batches))


@pytest.mark.parametrize("costs", [ROOMY, TIGHT], ids=["roomy", "tight"])
def test_a_draft_model_that_is_wrong_backs_off_and_comes_back_once_it_is_right(pair, costs):
    engine, small = pair(Small(wrong), costs=costs)
    for prompt in range(10):
        together(engine, [[prompt]], 100)
    assert time_of(engine, small, 0.05) < 1.03 * 1000
    small.guess = hashed_logits
    assert [together(engine, [[prompt]], 100) for prompt in range(15)][-1] > 0.5


def test_one_salts_drafts_tell_nothing_of_anothers(pair):
    (used, small), (fresh, _) = pair(Small(wrong)), pair()
    together(used, [b"p"], 200, owner=Owner(salt="a"))
    small.guess = hashed_logits
    assert together(used, [b"p"], 50, owner=Owner(salt="b")) == together(fresh, [b"p"], 50)


def test_a_draft_model_that_costs_more_than_it_can_save_never_runs(pair):
    engine, small = pair(ratio=0.4, costs=TIGHT)
    assert together(engine, [b"p"], 100) == 0 and not small.batches


def test_a_prompt_is_prefilled_only_for_a_reply_that_can_pay_for_it(pair):
    engine, small = pair(costs=TIGHT)
    together(engine, [LONG], 12)
    assert not small.batches
    assert together(engine, [LONG[::-1]], 300) > 0.4


def test_many_short_replies_pay_for_the_prefix_that_they_share(pair):
    engine, _ = pair(costs=TIGHT)
    shares = [together(engine, [LONG + bytes([end])], 12) for end in range(20)]
    assert shares[0] == 0 and shares[-1] > 0.4


def test_a_free_draft_that_is_as_good_goes_first(pair):
    class Oracle(Proposer):
        def propose(self, sequence, lookahead):
            return [Run([token], 0.95) for token in reference(sequence.tokens.ids, 3)]

    engine, small = pair(rival=Oracle())
    assert together(engine, [b"p"], 40) > 0.7 and not small.batches
    engine, small = pair(rival=NgramProposer(VOCABULARY))
    assert together(engine, [b"p"], 60) > 0.7 and small.batches
