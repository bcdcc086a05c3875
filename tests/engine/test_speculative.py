import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
from support.fakes import VOCABULARY, HashingRuntime, engine_on, generate, hashed_logits, runtime_of

import rabbet
from rabbet._constraints.matcher import Matchers
from rabbet._core.options import Sampling
from rabbet._engine.request import Request
from rabbet._engine.runtime import Costs
from rabbet._engine.speculative.proposer import Run
from rabbet._engine.speculative.selection import Budget, select
from rabbet.testing._logits import scripted_logits

REPLIES = 1000
CHI_SQUARE_LIMIT = 54.1  # passed by chance once in a thousand times, with 26 degrees of freedom
# From 8 tokens on, a kernel computes whole tiles.
STAIRS = Costs(passes=(1, 1.7, 2.4, 3, 3.6, 4.3, 5, *[8] * 9, *[12] * 16), token=0.25, row=0)
PEOPLE = [
    ("Ada Moreau", "Lyon"),
    ("Bruno Keller", "Graz"),
    ("Chen Wei", "Suzhou"),
    ("Dara Okafor", "Enugu"),
    ("Emil Lindqvist", "Uppsala"),
    ("Farah Haddad", "Byblos"),
]
PERSON = {
    "type": "object",
    "properties": {key: {"type": "string"} for key in ("name", "city", "status")},
    "required": ["name", "city", "status"],
    "additionalProperties": False,
}


def exact_chance(prompt, reply):
    """Letters are drawn from the model. All else is forced."""
    chance = 1
    for index, token in enumerate(reply):
        if token in b"abc":
            weights = np.exp(hashed_logits([*prompt, *reply[:index]]))
            chance *= weights[token] / weights.sum()
    return chance


@pytest.mark.parametrize("shape", ["???", "<x=?, y=??>"], ids=["free text", "fields"])
def test_drafts_leave_the_distribution_of_replies_alone(shape, monkeypatch):
    monkeypatch.setattr(Request, "repeatable", False)  # seeded, yet each reply uses the statistics of those before
    engine, prompt = engine_on(runtime=HashingRuntime, costs=Costs.linear(0.01)), b"<x=a, y=bc> aabbccabc"
    grammar = f"start: /{re.escape(shape).replace(re.escape('?'), '[abc]')}/"
    matchers, seen, drafted = Matchers(VOCABULARY), Counter(), 0
    for seed in range(REPLIES):
        matcher = matchers.start(grammar) if shape.strip("?") else None
        sampling = Sampling(temperature=1, min_p=0, seed=seed)
        reply = generate(engine, prompt, sampling, matcher=matcher, max_tokens=len(shape))
        seen[bytes(reply.tokens)] += 1
        drafted += reply.usage.drafted_tokens
    possible = [shape.replace("?", "{}").format(*letters).encode() for letters in itertools.product("abc", repeat=3)]
    expected = {reply: REPLIES * exact_chance(prompt, reply) for reply in possible}
    assert drafted > REPLIES / 10
    assert seen.keys() <= expected.keys()
    assert sum((seen[reply] - count) ** 2 / count for reply, count in expected.items()) < CHI_SQUARE_LIMIT


def passes_for_each_record(**options):
    records = [json.dumps({"name": name, "city": city, "status": "unconfirmed"}) for name, city in PEOPLE]
    model, passes = rabbet.testing.scripted(records), []
    batches = runtime_of(model).batches
    for (name, city), record in zip(PEOPLE, records, strict=True):
        batches.clear()
        reply = model.chat().send(f"A note from {name}, who has moved to {city}.", schema=PERSON, **options)
        assert reply.text == record
        passes.append(len(batches))
    return passes


def test_one_reply_s_statistics_save_passes_in_the_next():
    first, *_, last = passes_for_each_record(temperature=0)
    assert last < first / 2


@pytest.mark.parametrize("options", [{"seed": 1}, {"cache_prompt": False}])
def test_a_reply_that_must_be_repeatable_uses_no_other_s_statistics(options):
    first, *_, last = passes_for_each_record(**options)
    assert last > 0.8 * first


def passes_saved_by_naming_an_enum_s_value(*, numbered=False, preempted=False):
    """Over the last four of 16 replies. A numbered one has a field before the enum."""
    foods, before = ["Thai", "Greek", "Indian", "Polish"] * 4, {"n": 1} if numbered else {}
    properties = {name: {"type": "integer"} for name in before} | {"food": {"enum": foods[:4]}}
    schema = {"properties": properties, "required": list(properties)}

    def passes(ending):
        model = rabbet.testing.scripted([json.dumps({**before, "food": food}) for food in foods])
        scheduler, seen = model.backend._engine.scheduler, set()

        def schedule(schedule=scheduler.schedule):
            for sequence in scheduler.running[:]:
                if preempted and sequence.is_decoding and sequence not in seen:
                    seen.add(sequence)
                    scheduler._preempt(sequence)
            return schedule()

        scheduler.schedule = schedule
        for number, food in enumerate(foods):
            if number == len(foods) - 4:
                runtime_of(model).batches.clear()
            reply = model.chat().send(f"{chr(97 + number) * 3} {food.upper()}{ending}", schema=schema, temperature=0)
            assert reply.value == {**before, "food": food}
        assert len(seen) == preempted * len(foods)
        return len(runtime_of(model).batches)

    return passes("S") - passes("!")


def test_the_value_of_an_enum_that_the_text_names_is_drafted():
    assert passes_saved_by_naming_an_enum_s_value() >= 4


@pytest.mark.parametrize("preempted", [False, True])
def test_the_value_of_an_enum_that_the_text_names_is_drafted_after_preemption_too(preempted):
    assert passes_saved_by_naming_an_enum_s_value(numbered=True, preempted=preempted) > 0


def test_the_way_that_replies_usually_begin_is_drafted_with_the_prompt():
    engine = engine_on(scripted_logits([f"Sure: {letter}" for letter in "abcdefgh"]), batch=128)
    passes = []
    for number in range(8):
        engine.runtime.batches.clear()
        generate(engine, b"%d" % number)
        passes.append(len(engine.runtime.batches))
    assert (passes[0], passes[-1]) == (8, 2)


def test_an_indent_is_drafted_in_the_tokens_that_the_model_writes():
    guard = rabbet.Schema(PERSON).compiled.decoder(lenient=True).guard
    likely = [guard.feed(b"{\n" + b" " * spaces).likely for spaces in range(4)]
    assert [text.removesuffix(b'"name": "') for text in likely] == [b"  ", b" ", b"", b" "]


def test_drafts_are_as_long_as_their_cost_allows():
    text = "The quick brown fox jumps over a lazy dog, and then it naps until dusk."
    passes = []
    for token_cost in (0.02, 0.6, 1):
        engine = engine_on(scripted_logits([text]), batch=128, outputs=64, costs=Costs.linear(token_cost))
        generate(engine, f"Copy: {text}\n".encode())
        passes.append(len(engine.runtime.batches))
    assert passes[0] < passes[1] < passes[2] == len(text) + 1


def test_costs_repeat_by_the_tile_beyond_those_measured():
    assert [STAIRS.of(tokens) for tokens in (1, 8, 16, 17, 32, 33, 48, 49)] == [1, 8, 8, 12, 12, 16, 16, 20]


def test_a_copy_fills_the_tiles_that_it_pays_for():
    text = " ".join(f"word{number * number}" for number in range(60))
    engine = engine_on(scripted_logits([text]), batch=128, outputs=64, costs=STAIRS)
    generate(engine, f"Copy: {text}\n".encode())
    *passes, _ = engine.runtime.batches[4:]  # after the prompt, and but for the reply's end
    assert {size % 16 for size in passes if size > 7} == {0}
    assert sum(map(STAIRS.of, passes)) < 0.5 * len(text)


class Decoding:
    is_decoding, num_pending = True, 1


def test_the_room_in_a_pass_goes_to_the_likeliest_runs_of_any_sequence():
    unsure, sure = Decoding(), Decoding()
    drafts = {unsure: [Run([1], 0.6)] * 14, sure: [Run([2], 0.99)] * 13}
    selected = select(drafts, Budget(size=2, displaceable=0, tokens=126, rows=62), STAIRS)
    assert selected == {sure: drafts[sure], unsure: drafts[unsure][:1]}


@pytest.mark.parametrize(("chance", "runs"), [(0.95, 3), (0.1, 0)])
def test_only_a_likely_draft_displaces_prefill(chance, runs):
    drafts = {(reply := Decoding()): [Run([1], chance)] * 3}
    selected = select(drafts, Budget(size=48, displaceable=20, tokens=0, rows=63), STAIRS)
    assert len(selected.get(reply, [])) == runs


def test_a_copy_is_taken_up_again_at_once_after_an_edit():
    text = "Jackdaws love my big sphinx of quartz. {} Pack every box with five dozen liquor jugs, then go."
    passes = []
    for edit in ("1", "23"):
        engine = engine_on(scripted_logits([text.format(edit)]), batch=128, outputs=64, costs=Costs.linear(0.5))
        generate(engine, text.format("1").encode() + b"\n")
        passes.append(len(engine.runtime.batches))
    assert passes[1] <= passes[0] + 6
