"""A proposer is an argument of the engine. This one has a model and a KV cache of its own."""

from dataclasses import replace

import pytest
from support.fakes import CAPACITY, VOCABULARY, HashingRuntime, engine_on, generate, reference, start

from rabbet import BackendError
from rabbet._engine.runtime import Costs, Feed
from rabbet._engine.sequence import Status
from rabbet._engine.speculative.proposer import Proposer, Run

DEPTH = 3
CHEAP = Costs.linear(0.05)


class DraftModel(Proposer):
    """The same model as the target, so that every draft is right."""

    def __init__(self):
        self.runtime = HashingRuntime(VOCABULARY, replace(CAPACITY, batch=2000))
        self.slots, self.computed, self.drafts, self.released, self.widths = {}, {}, {}, [], []
        self.is_closed = False

    def prepare(self, sequences):
        self.drafts = {sequence: [] for sequence in sequences}
        for _ in range(DEPTH):
            feeds = [self._feed(sequence, sequence.tokens.ids + self.drafts[sequence]) for sequence in sequences]
            self.widths.append(len(feeds))
            for sequence, (logits,) in zip(sequences, self.runtime.decode(feeds), strict=True):
                self.drafts[sequence].append(int(logits.argmax()))

    def propose(self, sequence, lookahead):
        return [Run([token], 0.95) for token in self.drafts[sequence]]

    def release(self, sequence):
        self.released.append(sequence.status)
        self.slots.pop(sequence, None), self.computed.pop(sequence, None)

    def close(self):
        self.is_closed = True

    def _feed(self, sequence, ids):
        if sequence not in self.slots:
            self.slots[sequence] = min(set(range(CAPACITY.slots)) - set(self.slots.values()))
        pairs = list(zip(self.computed.get(sequence, []), ids[:-1], strict=False))
        kept = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        self.runtime.rewind(self.slots[sequence], kept)
        self.computed[sequence] = ids
        return Feed(self.slots[sequence], kept, ids[kept:], [len(ids) - kept - 1])


def generate_together(engine, prompts, length):
    replies = engine.between_steps(lambda: [start(engine, prompt, max_tokens=length) for prompt in prompts])
    assert [reply.wait().tokens for reply in replies] == [reference(prompt, length) for prompt in prompts]
    engine.close()


def test_a_draft_model_runs_for_all_sequences_at_once_and_saves_passes():
    engine = engine_on(runtime=HashingRuntime, proposers=[model := DraftModel()], costs=CHEAP)
    generate_together(engine, [b"p", b"q", b"r"], 40)
    assert len(engine.runtime.batches) == 40 // (DEPTH + 1)
    assert max(model.widths) == 3
    assert model.released == [Status.FINISHED] * 3 and model.is_closed


def test_a_proposer_hears_of_preemption():
    engine = engine_on(runtime=HashingRuntime, proposers=[model := DraftModel()], costs=CHEAP, context=150, cells=150)
    generate_together(engine, [b"p", b"q"], 100)
    assert Status.PREEMPTED in model.released and model.released.count(Status.FINISHED) == 2
    assert not model.slots


def test_a_proposer_hears_of_cancellation_and_failure():
    engine = engine_on(runtime=HashingRuntime, proposers=[model := DraftModel()])
    (reply := start(engine, b"p")).cancel()
    assert reply.wait().reason == "cancelled"
    engine.runtime.decode = lambda feeds: 1 / 0
    with pytest.raises(BackendError, match="division"):
        generate(engine, b"q")
    engine.close()
    assert model.released == [Status.FINISHED] * 2 and not model.slots


@pytest.mark.parametrize("runs", [[], [Run([0], 0.001)]], ids=["nothing", "too unlikely"])
def test_the_next_proposer_is_asked_where_one_has_nothing_worth_verifying(runs):
    class Unsure(Proposer):
        def propose(self, sequence, lookahead):
            return runs

    engine = engine_on(runtime=HashingRuntime, proposers=[Unsure(), DraftModel()], costs=CHEAP)
    assert generate(engine, b"p", max_tokens=40).usage.drafted_tokens == 30
