"""Drafts on recurrent and hybrid models, whose state llama.cpp rolls back to a copy that it made during the pass."""

import os
import random
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from support.cold_logits import TinyRuntime, Witness, between_passes, guarded_reply
from support.fakes import runtime_of, start
from support.large_models import write_large_model
from support.tiny_models import TOKENS, write_model

import rabbet
from rabbet._core.options import LoadOptions, Sampling
from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp.planner import MemoryBudget, ModelParts, plan_model

KINDS = ["hybrid", "qwen3.5", "hybrid-sliding"]
KINDS += ["glm5-next", "deepseek4"] * (os.environ.get("ALL_ARCHITECTURES") == "1")
ROUNDING = 5e-3
END = TOKENS - 1
SYSTEM = [*random.Random(0).choices(b"abcdefgh ", k=80), END]  # longer than a window
LETTERS = Sampling(temperature=1, seed=0, logit_bias={token: -100 for token in range(TOKENS) if not 97 <= token < 123})
GIB = 1 << 30


@pytest.fixture(scope="module", params=KINDS)
def loaded(request, tmp_path_factory):
    path = write_model(request.param, tmp_path_factory.mktemp("tiny"))
    with rabbet.load(path, threads=1, context=256, cache_type="f32") as model:
        yield runtime_of(model)


@pytest.fixture
def witness(loaded, monkeypatch):
    with closing(Witness(loaded, monkeypatch)) as witness:
        yield witness


def is_cold(witness, runtime, slot, tokens):
    """Whether the slot, which holds all of the tokens but the last, goes on as a cold run does."""
    logits = runtime.decode([Feed(slot, len(tokens) - 1, tokens[-1:], [0])])[0][0]
    return np.abs(logits - witness.cold(tokens, {len(tokens)})[len(tokens)]).max() < ROUNDING


@pytest.mark.parametrize("accepted", [0, 2, 3])
def test_what_is_left_of_a_draft_goes_on_and_is_shared_and_saved(loaded, witness, accepted):
    kept = [*SYSTEM, *b"xabc"[: 1 + accepted]]
    with closing(TinyRuntime(loaded, rollback=3)) as runtime, closing(TinyRuntime(loaded, rollback=0)) as other:
        runtime.decode([Feed(0, 0, SYSTEM)])
        runtime.decode([Feed(0, len(SYSTEM), b"xabc", range(4))])
        assert runtime.rewind(0, len(kept)) and runtime.share(0, 1, 0, len(kept))
        assert other.restore(2, runtime.save(0))
        checkpoint = runtime.save(0, checkpoint=True)
        for each, slot in [(runtime, 1), (runtime, 0), (other, 2)]:
            assert is_cold(witness, each, slot, [*kept, ord("z")])
        assert runtime.restore(0, checkpoint, checkpoint=True) and runtime.rewind(0, len(kept))
        assert is_cold(witness, runtime, 0, [*kept, ord("y")])


@pytest.mark.parametrize("outputs", [[0, 1, 2], [2]], ids=["a draft", "forced tokens"])
def test_a_feed_between_two_longer_ones_is_rolled_back_exactly_or_not_at_all(loaded, witness, outputs):
    """In one batch, llama.cpp runs the rest of those last, and moves this one's state out from between them."""
    prompts = [[*SYSTEM[:20], letter] for letter in b"abc"]
    with closing(TinyRuntime(loaded, rollback=3)) as runtime:
        runtime.decode([Feed(slot, 0, prompt) for slot, prompt in enumerate(prompts)])
        runtime.decode([Feed(0, 21, b"long enough"), Feed(1, 21, b"xyz", outputs), Feed(2, 21, b"and so is I")])
        if runtime.rewind(1, 22):
            assert is_cold(witness, runtime, 1, [*prompts[1], *b"xq"])
        else:
            assert len(outputs) == 1


@pytest.mark.parametrize(("rollback", "cells"), [(3, 2048), (15, 300)], ids=["short drafts", "preempted"])
def test_chats_that_draft_come_and_go(witness, loaded, rollback, cells):
    """They begin alike, go on from one another's replies, and end in the middle of a draft."""
    chance, histories, drafted = random.Random(rollback), [SYSTEM], 0
    plain = witness.model(rollback=0).backend._engine
    engine = witness.model(rollback=rollback, context=min(cells, 1024), cells=cells).backend._engine
    for count in (1, 4, 3):
        starts = []
        for index in range(count):
            base = chance.choice([history for history in histories if len(history) < 200])
            prompt = [*base, END, *chance.choices(b"ijkl", k=2 + 9 * index), END, 10]
            length = chance.randint(25, 60)
            predicted = start(plain, prompt, LETTERS, max_tokens=length).wait().tokens
            for at in range(chance.randint(0, 9), length, 17):
                predicted[at] = ord("W")
            starts.append(partial(start, engine, prompt, LETTERS, max_tokens=length, prediction=predicted))
        for begin, reply in zip(starts, between_passes(engine, *starts), strict=True):
            assert reply.wait().error is None
            histories.append(begin.args[1] + reply.tokens)
            drafted += reply.usage.drafted_tokens
    passes = engine.runtime.passes
    drafts = [(feed, len(feeds)) for feeds in passes for feed in feeds if len(feed.outputs) > 1]
    assert drafted > 10 and any(ord("W") in feed.tokens for feed, _ in drafts)
    assert max(len(feed.tokens) for feed, _ in drafts) <= rollback + 1
    assert any(sequences > 1 for _, sequences in drafts) == (not loaded.capacity.window)
    assert max(witness.gaps()) < ROUNDING


def test_a_guard_takes_back_tokens_of_a_draft(witness):
    assert guarded_reply(witness.model(rollback=15)).usage.drafted_tokens
    assert any(tokens != witness.seen[-1][0][: len(tokens)] for tokens, _ in witness.seen)
    assert max(witness.gaps()) < ROUNDING


@pytest.mark.parametrize("ending", ["stopped", "cancelled"])
def test_a_chat_goes_on_from_a_reply_that_ended_within_a_draft(witness, ending):
    """Its state is an earlier copy, which llama.cpp has yet to move, when it is offloaded for another chat."""
    text = start(witness.model(rollback=0).backend._engine, SYSTEM, LETTERS, max_tokens=40).wait().tokens
    engine = witness.model(rollback=15).backend._engine

    def process_token(reply, token, _):
        reply.tokens.append(token)
        if ending == "cancelled" and len(reply.tokens) == 20:
            engine.scheduler.running[0].cancelled.set()
        return ending == "cancelled" or len(reply.tokens) < 20

    def begin():
        reply = start(engine, SYSTEM, LETTERS, max_tokens=40, prediction=[*text[:20], *b"WRONG"])
        reply.process_token = partial(process_token, reply)
        return reply

    reply = between_passes(engine, begin)[0].wait()
    assert ord("W") in engine.runtime.passes[-1][0].tokens
    start(engine, [*b"another chat"], LETTERS, max_tokens=3).wait()
    later = start(engine, [*SYSTEM, *reply.tokens, END, 10], LETTERS, max_tokens=5).wait()
    assert later.usage.cached_tokens >= len(SYSTEM) + 19 and max(witness.gaps()) < ROUNDING


@pytest.mark.parametrize(
    ("name", "free", "options", "rollback"),
    [
        ("qwen3.5-9b", 32, {}, 3),
        ("qwen3.5-9b", 8, {}, 0),
        ("qwen3.5-9b", 32, {"cache_memory": GIB}, 0),
        ("lfm2-350m", 2, {}, 31),
        ("qwen3-14b", 32, {}, 0),
    ],
)
def test_a_plan_has_as_much_rollback_as_there_is_room_for(name, free, options, rollback, tmp_path):
    path, budget = write_large_model(name, tmp_path), MemoryBudget(lambda: free * GIB)
    plan = plan_model(ModelParts([path]), LoadOptions(gpu_layers=0, context=8192, **options), budget=budget)
    assert plan.footprint.rollback == rollback and plan.fits
