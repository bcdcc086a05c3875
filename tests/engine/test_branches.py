"""Prompts that begin alike prefill that once, also on models that can go back only to a checkpoint."""

from itertools import count

import pytest
from support.fakes import VOCABULARY, HashingRuntime, engine_on, generate, reference, start

from rabbet._engine.request import Owner

SHARED = [*b"an instruction and a schema. " * 8]
pytestmark = pytest.mark.parametrize("kind", [{"window": 16}, {"recurrent": True}], ids=["window", "recurrent"])


def prompt(row):
    return [*SHARED, row, *b" has some text of its own", min(VOCABULARY.ends), *b"reply:"]


@pytest.mark.parametrize("budget", [0, 1 << 20])
def test_rows_that_come_together_share_from_the_first(kind, budget):
    engine = engine_on(runtime=HashingRuntime, offload_budget=budget, **kind)
    rows = engine.between_steps(lambda: [start(engine, prompt(row), max_tokens=1 + row % 7) for row in range(40)])
    assert [row.wait().usage.cached_tokens for row in rows] == [0] + [len(SHARED)] * 39
    assert all(each.tokens == reference(prompt(row), 1 + row % 7) for row, each in enumerate(rows))


def test_a_row_that_comes_while_the_first_is_prefilled_shares_with_it(kind):
    engine, later = engine_on(runtime=HashingRuntime, **kind), []
    run = engine.run
    engine.run = lambda batch: (later or later.append(start(engine, prompt(1), max_tokens=1)), run(batch))[1]
    generate(engine, prompt(0), max_tokens=1)
    assert later[0].wait().usage.cached_tokens == len(SHARED)


@pytest.mark.parametrize("budget", [0, 1 << 20])
def test_of_rows_that_come_one_by_one_the_second_finds_the_branch(kind, budget):
    engine = engine_on(runtime=HashingRuntime, offload_budget=budget, **kind)
    cached = [generate(engine, prompt(row), max_tokens=1).usage.cached_tokens for row in range(5)]
    assert cached == [0, 0, *[len(SHARED)] * 3]


def test_a_preempted_prompt_gives_no_branch_to_another_salt(kind):
    engine, passes, stranger, later = engine_on(runtime=HashingRuntime, **kind), count(), Owner("stranger"), []
    run = engine.run

    def arriving(batch):
        if next(passes) == 30:
            later.append(start(engine, prompt(1), max_tokens=1, owner=stranger))
        return run(batch)

    engine.run, owner, slots = arriving, Owner("ada", "salt"), range(engine.runtime.capacity.slots)
    rows = engine.between_steps(lambda: [start(engine, prompt(0), max_tokens=100, owner=owner) for _ in slots])
    assert all(row.wait().tokens == reference(prompt(0), 100) for row in rows)
    assert later[0].wait().usage.cached_tokens == 0
    assert generate(engine, prompt(2), max_tokens=1, owner=stranger).usage.cached_tokens == 0
