import random
import threading

import pytest
from support.fakes import VOCABULARY, HashingRuntime, engine_on, generate, reference, start

from rabbet import BackendError, ContextOverflow
from rabbet._core.options import Sampling
from rabbet._engine.runtime import Costs
from rabbet._engine.speculative.proposer import Proposer
from rabbet.testing._logits import scripted_logits

END = min(VOCABULARY.ends)


class GatedRuntime(HashingRuntime):
    """Decodes one batch for each release of its gate."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gate, self.arrived, self.feeds = threading.Semaphore(0), threading.Semaphore(0), []

    def decode(self, feeds):
        self.arrived.release()
        assert self.gate.acquire(timeout=30)
        self.feeds.append(feeds)
        return super().decode(feeds)


def test_a_long_prompt_is_prefilled_in_chunks_and_only_once():
    engine = engine_on(runtime=HashingRuntime, costs=Costs.linear(1))
    assert generate(engine, b"x" * 100, max_tokens=2).tokens == reference(b"x" * 100, 2)
    assert engine.runtime.batches == [32, 32, 32, 4, 1]
    assert generate(engine, b"x" * 100 + b"yz", max_tokens=1).usage.cached_tokens == 100
    assert engine.runtime.batches[5:] == [2]


def test_sequences_share_batches_and_a_common_prompt():
    engine = engine_on(runtime=GatedRuntime)
    prompts = [b"x" * 200 + bytes([65 + index]) for index in range(4)]
    replies = [start(engine, prompt, max_tokens=20) for prompt in prompts]
    engine.runtime.gate.release(1000)
    assert [reply.wait().tokens for reply in replies] == [reference(prompt, 20) for prompt in prompts]
    assert max(map(len, engine.runtime.feeds)) == 4
    assert all(reply.usage.cached_tokens >= 200 - 32 for reply in replies[1:])


def test_a_long_prompt_does_not_stall_a_reply_under_way():
    engine = engine_on(runtime=GatedRuntime)
    short, long = start(engine, b"q", max_tokens=5), start(engine, b"x" * 1000, max_tokens=1)
    engine.runtime.gate.release(5)
    assert short.wait().reason == "length"
    assert long.reason is None
    engine.runtime.gate.release(1000)


@pytest.mark.parametrize("batches_before", [0, 2, 8], ids=["queued", "prefill", "mid-reply"])
def test_cancel_stops_work_within_one_batch(batches_before):
    engine = engine_on(runtime=GatedRuntime, slots=1)
    runtime = engine.runtime
    if not batches_before:
        start(engine, b"ahead", max_tokens=2)
    reply = start(engine, b"x" * 150)
    runtime.arrived.acquire()
    for _ in range(batches_before):
        runtime.gate.release()
        runtime.arrived.acquire()
    reply.cancel()
    runtime.gate.release()
    assert reply.wait().reason == "cancelled"
    assert len(runtime.batches) == batches_before + 1
    runtime.gate.release(1000)
    assert generate(engine, b"x" * 150, max_tokens=9).tokens == reference(b"x" * 150, 9)


@pytest.mark.parametrize("kind", [{}, {"window": 16}, {"recurrent": True}], ids=["full", "window", "recurrent"])
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_requests_gives_what_each_would_alone(kind, seed):
    """Little room, so that sequences wait, are preempted, and lose their offloaded state."""
    chance = random.Random(seed)
    engine = engine_on(
        runtime=HashingRuntime, context=600, cells=700, offload_budget=chance.choice([0, 9000, 1 << 20]), **kind
    )
    histories = [[]]
    for _ in range(5):
        prompts = []
        for _ in range(chance.randint(1, 6)):
            base = chance.choice(histories)
            kept = base[: chance.choice([len(base), chance.randint(0, len(base))])][:300]
            prompts.append([*kept, END, *chance.choices(b"abc", k=chance.randint(1, 90)), END, 10])
        lengths = [chance.choice([1, 5, 30, 200]) for _ in prompts]
        replies = [start(engine, prompt, max_tokens=length) for prompt, length in zip(prompts, lengths, strict=True)]
        for prompt, length, reply in zip(prompts, lengths, replies, strict=True):
            assert (reply.wait().error, reply.tokens) == (None, reference(prompt, length))
            histories.append(prompt + reply.tokens)


def test_sequences_that_outgrow_the_cache_take_turns():
    engine = engine_on(runtime=GatedRuntime, context=400, cells=400)
    prompts = [b"p", b"q", b"r"]
    replies = [start(engine, prompt, max_tokens=300) for prompt in prompts]
    engine.runtime.gate.release(10_000)
    assert [reply.wait().tokens for reply in replies] == [reference(prompt, 300) for prompt in prompts]
    assert max(map(len, engine.runtime.feeds)) == 3


def test_drafts_save_passes_and_leave_a_seed_s_output_alone():
    sampling = Sampling(temperature=1, seed=3)
    engines = [engine_on(runtime=HashingRuntime, costs=Costs.linear(cost)) for cost in (0.05, 1)]
    drafted, plain = (generate(engine, b"abcabc", sampling, max_tokens=300) for engine in engines)
    assert drafted.tokens == plain.tokens
    assert drafted.usage.drafted_tokens > 30 and plain.usage.drafted_tokens == 0
    assert len(engines[0].runtime.batches) == 300 - drafted.usage.drafted_tokens


def test_drafts_back_off_when_they_miss():
    engine = engine_on(runtime=HashingRuntime, costs=Costs.linear(0.5))
    generate(engine, b"abcabc", Sampling(temperature=5, seed=0), max_tokens=300)
    assert sum(engine.runtime.batches[-100:]) < 110


def test_copying_from_the_prompt_takes_few_passes():
    text = "The quick brown fox jumps over a lazy dog, and then it naps until dusk."
    engine = engine_on(scripted_logits([text]), batch=128)
    assert bytes(generate(engine, f"Copy: {text}\n".encode()).tokens).decode() == text
    assert len(engine.runtime.batches) < len(text) / 3


def test_the_context_bounds_the_prompt_and_the_reply():
    engine = engine_on(runtime=HashingRuntime, context=50)
    with pytest.raises(ContextOverflow, match=r"50 tokens.*of 50"):
        generate(engine, b"x" * 50)
    reply = generate(engine, b"x" * 45)
    assert (reply.reason, len(reply.tokens)) == ("length", 5)


def test_a_failure_reaches_the_caller_and_the_next_request_works():
    engine = engine_on(runtime=HashingRuntime)
    engine.runtime.decode = lambda feeds: 1 / 0
    with pytest.raises(BackendError, match="division"):
        generate(engine, b"abc")
    del engine.runtime.decode
    assert generate(engine, b"abc", max_tokens=3).tokens == reference(b"abc", 3)


def test_a_fault_in_one_reply_s_draft_spares_the_others():
    class Faulty(Proposer):
        def propose(self, sequence, lookahead):
            return 1 / 0 if len(sequence.appended) == 4 else []

    engine = engine_on(runtime=GatedRuntime, proposers=[Faulty()])
    broken, sound = start(engine, b"p", max_tokens=9), start(engine, b"q" * 20, max_tokens=4)
    engine.runtime.gate.release(1000)
    assert "division" in str(broken.wait().error)
    assert sound.wait().tokens == reference(b"q" * 20, 4)


@pytest.mark.parametrize("slots", [1, 2], ids=["waiting", "running"])
def test_a_fault_as_one_reply_finishes_spares_the_others(slots):
    engine = engine_on(runtime=GatedRuntime, slots=slots)
    sound, broken = engine.between_steps(lambda: (start(engine, b"q", max_tokens=9), start(engine, b"p")))
    broken.finish = lambda finish: 1 / 0
    engine.runtime.arrived.acquire()
    broken.cancel()
    engine.runtime.gate.release(1000)
    assert "division" in str(broken.wait().error)
    assert (sound.wait().error, sound.tokens) == (None, reference(b"q", 9))


def test_closing_answers_what_is_under_way_and_refuses_the_rest():
    engine = engine_on(runtime=HashingRuntime, context=100_000, cells=100_000, slots=1)
    replies = [start(engine, b"a"), start(engine, b"b")]
    engine.close()
    assert [str(reply.wait().error) for reply in replies] == ["the model is closed"] * 2
    with pytest.raises(BackendError, match="closed"):
        generate(engine, b"c")


def test_beside_a_reply_under_way_a_prompt_is_prefilled_in_small_passes_of_whole_tiles():
    engine = engine_on(runtime=GatedRuntime, batch=64, costs=Costs.linear(1))
    reply = start(engine, b"q", max_tokens=5)
    engine.runtime.arrived.acquire()
    long = start(engine, b"x" * 200, max_tokens=1)
    engine.runtime.gate.release(1000)
    reply.wait(), long.wait()
    assert engine.runtime.batches[:6] == [1, 32, 32, 32, 32, 64]


def test_a_reply_that_has_much_to_compute_again_takes_small_passes_too():
    engine = engine_on(runtime=HashingRuntime, proposers=[], batch=64, context=200, cells=400)
    reply, sliding = engine.between_steps(
        lambda: [start(engine, b"q", max_tokens=60), start(engine, range(190), max_tokens=15, window_head=1)]
    )
    reply.wait(), sliding.wait()
    assert sum(engine.runtime.batches) > 190 + 60 + 64  # the window has slid
    assert max(engine.runtime.batches[1:]) == 32


@pytest.mark.parametrize(
    ("token_cost", "background", "at_once"), [(0.5, True, 4), (0.03, True, 12), (0.5, False, 12)], ids=str
)
def test_background_requests_run_only_as_many_as_make_a_pass_worthwhile(token_cost, background, at_once):
    engine = engine_on(runtime=GatedRuntime, proposers=[], slots=16, costs=Costs.linear(token_cost))
    replies = [start(engine, [number], max_tokens=20, background=background) for number in range(65, 77)]
    engine.runtime.gate.release(1000)
    assert [reply.wait().tokens for reply in replies] == [reference([number], 20) for number in range(65, 77)]
    assert max(engine.runtime.batches) == at_once


def test_waiting_background_requests_hold_up_no_other():
    engine = engine_on(runtime=GatedRuntime, costs=Costs.linear(1))
    rows = [start(engine, [number], max_tokens=20, background=True) for number in b"abc"]
    urgent = start(engine, b"q", max_tokens=2)
    engine.runtime.gate.release(4)
    assert urgent.wait().tokens == reference(b"q", 2) and not rows[0].reason
    engine.runtime.gate.release(1000)
    assert [row.wait().reason for row in rows] == ["length"] * 3


def test_single_requests_do_not_pile_up_or_push_a_conversation_out():
    engine = engine_on(runtime=HashingRuntime)
    first = [*b"chat", END, 10]
    second = [*first, *generate(engine, first, max_tokens=3).tokens, END, *b"more", END, 10]
    generate(engine, second, max_tokens=3)
    for number in range(300):
        generate(engine, [*b"job %d" % number, END, 10], max_tokens=1)
    assert len(engine.cache.idle) < 40
    assert generate(engine, second, max_tokens=1).usage.cached_tokens == len(second) - 1
