"""What stays when there is little or no memory for idle chats."""

import pytest
from support.fakes import VOCABULARY, HashingRuntime, engine_on, generate, start

from rabbet._engine.request import Owner

END = min(VOCABULARY.ends)
BYTES_PER_TOKEN = 8

every_kind = pytest.mark.parametrize(
    "kind", [{}, {"window": 16}, {"recurrent": True}, {"separate": True}], ids=["full", "window", "recurrent", "apart"]
)


def turn(history, text):
    return [*history, *text, END, *b"reply:"]


@every_kind
def test_the_latest_chat_stays_warm_when_its_replies_are_rewritten(kind):
    """As by a template that drops old reasoning. Such a turn can go on only from a checkpoint."""
    engine, history = engine_on(runtime=HashingRuntime, offload_budget=0, **kind), []
    for _ in range(12):
        prompt = turn(history, b"question" * 5)
        cached = generate(engine, prompt, max_tokens=30).usage.cached_tokens
        assert cached >= len(history) - len(b"reply:shorter") - 1
        history = [*prompt, *b"shorter", END]
    (entry,) = engine.cache.idle
    assert len(entry.checkpoints) <= 4


@every_kind
def test_a_chat_that_ends_while_another_runs_stays_warm(kind):
    engine, prompt = (
        engine_on(runtime=HashingRuntime, offload_budget=0, context=10**5, cells=10**5, **kind),
        turn([], b"x" * 99),
    )
    endless = start(engine, b"other")
    first = generate(engine, prompt, max_tokens=3)
    assert generate(engine, turn(prompt + first.tokens, b"more"), max_tokens=3).usage.cached_tokens >= len(prompt)
    assert endless.reason is None
    engine.close()


@every_kind
def test_only_the_latest_chat_is_beyond_the_budget(kind):
    engine = engine_on(runtime=HashingRuntime, offload_budget=0, **kind)
    cached = [generate(engine, turn([], [letter] * 99), max_tokens=1).usage.cached_tokens for letter in b"ppqqp"]
    assert [count > 0 for count in cached] == [False, True, False, True, False]
    assert len(engine.between_steps(lambda: engine.cache.idle)) == 1


def test_a_latest_chat_beyond_the_budget_pushes_out_no_other_client_s():
    engine = engine_on(runtime=HashingRuntime, offload_budget=300 * BYTES_PER_TOKEN, context=10**5, cells=10**5)
    small, large = Owner("small"), Owner("large")
    start(engine, b"endless")
    generate(engine, b"s" * 100, max_tokens=1, owner=small)
    generate(engine, b"l" * 900, max_tokens=1, owner=large)
    assert (engine.cached_length([*b"s" * 100], None), engine.cached_length([*b"l" * 900], None)) == (99, 899)
    engine.close()


@pytest.mark.parametrize("kind", [{"window": 16}, {"recurrent": True}], ids=["window", "recurrent"])
def test_a_prompt_is_prefilled_afresh_if_there_is_no_room_to_share_it(kind):
    """A checkpoint alone would seem to be enough, but lacks the layers that see all the way back."""
    engine, system = engine_on(runtime=HashingRuntime, context=10**5, cells=10**5, **kind), [*b"s" * 99, END]
    engine.runtime.share = lambda *_: False
    start(engine, [*system, *b"endless"])
    assert generate(engine, [*system, *b"other"], max_tokens=1).usage.cached_tokens == 0
    engine.close()


@every_kind
def test_a_chat_that_memory_cannot_hold_twice_is_never_copied(kind):
    engine = engine_on(
        runtime=HashingRuntime, offload_budget=0, offload_limit=500 * BYTES_PER_TOKEN, context=2000, cells=2000, **kind
    )
    save, copied, prompt = engine.runtime.save, [], turn([], b"x" * 900)
    engine.runtime.save = lambda slot, checkpoint=False: (
        copied.append(not checkpoint) or save(slot, checkpoint=checkpoint)
    )
    first = generate(engine, prompt, max_tokens=3)
    assert engine.snapshot(prompt, None) is None
    again = generate(engine, prompt, max_tokens=3)
    assert (again.tokens, again.usage.cached_tokens) == (first.tokens, len(prompt) - 1)
    assert generate(engine, turn(prompt + first.tokens, b"more"), max_tokens=1).usage.cached_tokens >= len(prompt)
    assert generate(engine, b"another chat", max_tokens=1).error is None and not any(copied)


def test_others_give_way_to_the_latest_chat_where_memory_ends():
    limit = 500 * BYTES_PER_TOKEN
    engine = engine_on(runtime=HashingRuntime, offload_budget=limit, offload_limit=limit, context=10**5, cells=10**5)
    start(engine, b"endless")
    for letter, length in zip(b"abc", (200, 400, 600), strict=True):
        generate(engine, [letter] * length, max_tokens=1)
    assert [engine.cached_length([letter] * 200, None) for letter in b"abc"] == [0, 199, 0]
    engine.close()
