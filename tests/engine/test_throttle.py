"""Slow sequences sit out passes while quick ones run. The clock is the test's own."""

from types import SimpleNamespace

import pytest
from support.fakes import Collector, HashingRuntime, engine_on, reference, start

from rabbet._core.options import Sampling
from rabbet._engine import throttle
from rabbet._engine.request import Request
from rabbet._engine.speculative.proposer import Proposer, Run

PASS, TOKENS = 0.01, 60


@pytest.fixture
def run(monkeypatch):
    """Runs replies together, given the seconds that each takes for a token. Returns when each one ended."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        throttle, "time", SimpleNamespace(thread_time=lambda: clock.now, perf_counter=lambda: clock.now)
    )

    class Runtime(HashingRuntime):
        def decode(self, feeds):
            clock.now += PASS
            return super().decode(feeds)

    class Slow(Collector):
        def __init__(self, seconds):
            super().__init__()
            self.seconds = seconds

        def process_token(self, token, scores):
            clock.now = self.ended = clock.now + self.seconds
            return super().process_token(token, scores)

    def run(*seconds):
        engine, replies, greedy = (
            engine_on(runtime=Runtime, proposers=[]),
            list(map(Slow, seconds)),
            Sampling(temperature=0),
        )
        requests = [
            Request(prompt=[first], output_processor=reply, sampling=greedy, max_tokens=TOKENS)
            for first, reply in enumerate(replies)
        ]
        engine.between_steps(lambda: [engine.submit(request) for request in requests])
        assert [reply.wait().tokens for reply in replies] == [reference(each.prompt, TOKENS) for each in requests]
        engine.close()
        return [reply.ended for reply in replies]

    return run


def test_slow_replies_take_a_bounded_share_from_a_quick_one(run):
    *_, quick = run(0.05, 0.05, 0.05, 0)
    assert quick <= (TOKENS * PASS + 3 * (throttle.BURST + 0.05)) / (1 - throttle.SHARE) + 0.1  # and not 9.6 s


@pytest.mark.parametrize("seconds", [(0.05,), (0.05, 0.05, 0.05), (0.001, 0)])
def test_replies_that_are_alike_share_every_pass(run, seconds):
    assert max(run(*seconds)) == pytest.approx(TOKENS * (PASS + sum(seconds)))


def test_each_run_of_a_draft_is_charged_as_it_is_worked_out(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(throttle, "time", SimpleNamespace(thread_time=lambda: clock.now, perf_counter=lambda: 0))

    class Slow(Proposer):
        def propose(self, sequence, lookahead):
            clock.now += sequence.tokens.ids[0] == ord("s")
            yield Run([0], 1)

    engine = engine_on(runtime=HashingRuntime, proposers=[Slow()])
    slow, quick = engine.between_steps(lambda: [start(engine, prompt, max_tokens=9) for prompt in (b"s", b"q")])
    slow.wait(), quick.wait()
    assert engine.runtime.batches.count(4) == 1  # a token and a draft of each
