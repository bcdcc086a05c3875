"""Each family, on the real llama.cpp: whatever the engine does to save work, it writes from the logits of a cold run.

ALL_ARCHITECTURES=1 adds the other tiny models, the default cache type for each, and the long tests.
"""

import os
import random
import string
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support.cold_logits import PICTURE, PICTURE_TOKENS, TinyRuntime, Witness, at_once, between_passes
from support.fakes import evaluated, runtime_of, start
from support.tiny_models import CHUNK, MODELS, TOKENS, WINDOW, write_model

import rabbet
from rabbet._core.options import Sampling
from rabbet._engine.runtime import Feed

ALL = os.environ.get("ALL_ARCHITECTURES") == "1"
MAIN = [
    *("qwen3", "qwen3-moe", "deepseek2"),
    *("sliding", "gemma4", "gpt-oss", "llama4"),
    *("recurrent", "hybrid", "qwen3.5", "glm5-next", "deepseek4"),
]
SPARSE = ["deepseek3.2", "deepseek4", "dots3", "glm5-next", "minimax-m3"]
SETUPS = [
    *((name, "f32") for name in (MODELS if ALL else MAIN)),
    *((name, "default") for name in (MODELS if ALL else ["gemma4", "qwen3.5"])),
]
ROUNDING = {"f32": 5e-3, "default": 0.02}  # even in f32, GELU is looked up in a table of f16
# Replies are letters, so that their text holds all that was written.
LETTERS_ONLY = {token: -100 for token in range(TOKENS) if chr(token) not in string.ascii_lowercase}
OPTIONS = {"max_tokens": 6, "temperature": 1, "seed": 0, "logit_bias": LETTERS_ONLY}
FRAMING = len("#\n#user\n#\n#assistant\n") + 1  # a reply's last token is written, but never read
END = TOKENS - 1


def words(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=length - 2)).join("ab")


SYSTEM = words("system", 270)  # longer than a window, an offloaded block, and what sparse attention picks


def on(*names):
    return pytest.mark.parametrize("loaded", [(name, "f32") for name in names], indirect=True, ids="-".join)


every_family = pytest.mark.parametrize("loaded", SETUPS, indirect=True, ids="-".join, scope="module")


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    name, cache_type = request.param
    options = {} if cache_type == "default" else {"cache_type": cache_type}
    with rabbet.load(write_model(name, tmp_path_factory.mktemp("tiny")), threads=1, context=256, **options) as model:
        yield SimpleNamespace(name=name, runtime=runtime_of(model), rounding=ROUNDING[cache_type])


@pytest.fixture
def witness(loaded, monkeypatch):
    with closing(Witness(loaded.runtime, monkeypatch)) as witness:
        yield witness


@pytest.fixture
def assert_cold(witness, loaded):
    def check():
        gaps = witness.gaps()
        # Where an indexer's scores nearly tie, rounding can pick another token. A fault spoils more than one row.
        assert sorted(gaps)[-2 if loaded.name in SPARSE else -1] < loaded.rounding

    return check


@every_family
def test_logits_depend_on_near_and_far_tokens(witness, loaded):
    """Or comparing them would prove nothing. Far ones lie beyond the windows of all layers together."""
    text = (SYSTEM + words("question", 60)).encode()
    end = len(text) - WINDOW // 2 if loaded.name == "hybrid-sliding" else 100  # which has only a window
    far, near = words("far", end).encode() + text[end:], text[:-4] + b"XYZ" + text[-1:]
    original, *changed = (witness.cold(tokens, {len(text)})[len(text)] for tokens in (text, far, near))
    assert min(np.abs(original - logits).max() for logits in changed) > 4 * loaded.rounding


@every_family
@pytest.mark.parametrize("offload_budget", [1 << 28, 0], ids=["roomy", "no room for idle chats"])
def test_a_second_a_regenerated_and_an_edited_turn(witness, assert_cold, offload_budget):
    chat = witness.model(offload_budget=offload_budget).chat(system=SYSTEM)
    chat.send("First?", **OPTIONS)
    assert evaluated(chat.send(question := words("question", 2 * WINDOW), **OPTIONS)) <= len(question) + FRAMING
    assert evaluated(chat.regenerate(**OPTIONS)) == 1
    chat.undo()
    assert evaluated(chat.send(question := question[:20] + "?", **OPTIONS)) <= len(question) + FRAMING
    assert_cold()


@every_family
def test_a_fork_and_its_original_take_turns(witness, assert_cold):
    chat = witness.model().chat(system=SYSTEM)
    chat.send("First?", **OPTIONS)
    fork = chat.fork()
    for each, question in [(fork, "Left?"), (chat, "Right?"), (fork, "Up?"), (chat, "Down?")]:
        assert evaluated(each.send(question, **OPTIONS)) <= len(question) + FRAMING
    assert_cold()


@every_family
def test_a_saved_chat_goes_on_in_another_context(witness, assert_cold, tmp_path):
    chat = witness.model().chat(system=SYSTEM)
    chat.send("First?", **OPTIONS)
    chat.save(tmp_path / "chat")
    restored = witness.model(offload_budget=0).load_chat(tmp_path / "chat")
    assert evaluated(restored.send("Second?", **OPTIONS)) <= len("Second?") + FRAMING
    assert_cold()


@every_family
def test_a_preempted_reply_goes_on_from_its_offloaded_state(witness, assert_cold):
    model = witness.model(context=300, cells=300)
    questions = [words(seed, 60) for seed in range(2)]
    replies = at_once(model, [partial(model.chat().send, text, **OPTIONS | {"max_tokens": 90}) for text in questions])
    passes = runtime_of(model).passes
    assert [len(reply.text) for reply in replies] == [90, 90]
    last_shared = max(index for index, feeds in enumerate(passes) if len(feeds) == 2)
    positions = [feed.position for (feed,) in passes[last_shared + 1 :]]
    assert positions != sorted(positions) and min(positions) > 100  # one waited for the other, and read nothing again
    assert_cold()


@every_family
def test_forced_tokens_ride_along(witness, assert_cold):
    model = witness.model()
    reply = model.chat(system=SYSTEM).send("Go", regex="[a-z] is followed by [a-z] and then by [a-z]", seed=0)
    assert reply.usage.forced_tokens > 20 and len(runtime_of(model).passes) < 15
    assert_cold()


@every_family
def test_a_rejected_draft_leaves_nothing_behind(witness, assert_cold, loaded):
    options = OPTIONS | {"max_tokens": 40}
    text = witness.model().chat(system=SYSTEM).send("Go", **options).text
    model = witness.model()
    reply = model.chat(system=SYSTEM).send("Go", prediction=f"{text[:20]}WRONG{text[25:]}", **options)
    runtime = runtime_of(model)
    if loaded.name == "recurrent":  # llama.cpp cannot roll Mamba back
        assert not reply.usage.drafted_tokens and not runtime.steps_back()
    else:
        assert reply.usage.drafted_tokens and any(ord("W") in last.tokens for last, _ in runtime.steps_back())
        assert all(feed.position > last.position for last, feed in runtime.steps_back())
    assert_cold()


@every_family
def test_a_guard_takes_tokens_back(witness, assert_cold):
    """The model would begin each string with "a". Only at its end does one turn out to be taken."""
    items = {"type": "string", "pattern": "^[ab][xy]$"}
    schema = {"type": "array", "items": items, "uniqueItems": True, "minItems": 3, "maxItems": 3}
    model = witness.model()
    reply = model.chat(system=SYSTEM).send("Go", schema=schema, temperature=0, logit_bias={ord("a"): 50})
    assert len(set(reply.value)) == 3
    final = witness.seen[-1][0]
    assert any(tokens != final[: len(tokens)] for tokens, _ in witness.seen)
    assert min(feed.position for _, feed in runtime_of(model).steps_back()) >= reply.usage.prompt_tokens - 1
    assert_cold()


@every_family
def test_later_rollbacks_do_not_compute_the_whole_reply_again(witness, assert_cold):
    items = {"type": "string", "pattern": "^[a-z]x{7}$"}
    schema = {"type": "array", "items": items, "uniqueItems": True, "minItems": 5, "maxItems": 5}
    model, bias = witness.model(), {ord("a"): 50} | dict.fromkeys(b" \t\r\n\\", -100)
    reply = model.chat().send("Go", schema=schema, temperature=0, logit_bias=bias, include_schema_in_prompt=False)
    distances = [last.position - feed.position for last, feed in runtime_of(model).steps_back()]
    assert len(set(reply.value)) == 5 and len(distances) >= 4
    assert max(distances) < 3 * len('"axxxxxxx",')
    assert_cold()


@every_family
def test_four_chats_at_once_share_a_system_message(witness, assert_cold):
    model = witness.model()
    chats = [model.chat(system=SYSTEM) for _ in range(4)]
    for turn in range(2):
        questions = [f"{seed}{words(seed + turn, 5 + 9 * seed)}" for seed in range(4)]
        options = OPTIONS | {"max_tokens": 12}
        replies = at_once(model, [partial(c.send, q, **options) for c, q in zip(chats, questions, strict=True)])
        assert sum(reply.usage.cached_tokens > 0.9 * len(SYSTEM) for reply in replies) == 3 + turn
    assert max(map(len, runtime_of(model).passes)) == 4
    assert_cold()


@every_family
def test_a_chat_joins_one_that_is_well_into_its_reply(witness, assert_cold):
    engine, system = witness.model().backend._engine, [*SYSTEM.encode(), END]
    late = _during_a_reply(engine, [*system, *b"early"], partial(_start, engine, [*system, *b"late"], 5))
    assert late.wait().usage.cached_tokens == len(system) and max(map(len, engine.runtime.passes)) == 2
    assert_cold()


@on(*MODELS if ALL else ["deepseek4"])
def test_a_chat_is_saved_while_it_runs(witness, assert_cold):
    engine, other = (witness.model().backend._engine for _ in range(2))
    prompt, cache = [*SYSTEM.encode(), END, *b"reply"], engine.cache
    other.adopt(_during_a_reply(engine, prompt, lambda: cache.snapshot(cache.new_buffer(prompt), None)), None)
    assert _start(other, prompt, 5).wait().usage.cached_tokens == len(prompt) - 1
    assert_cold()


@on("llama4", "sliding")
def test_chats_whose_windows_fill_the_cache_wait_their_turn(witness, assert_cold):
    """Each takes a copy of the window's cells, however much they share."""
    engine = witness.model(context=500, cells=500).backend._engine
    prompts = [[*SYSTEM.encode(), *b"x" * 50, END, letter] for letter in b"abcd"]
    for reply in between_passes(engine, *(partial(_start, engine, prompt, 100) for prompt in prompts)):
        assert (reply.wait().error, len(reply.tokens)) == (None, 100)
    assert sum(len(feed.tokens) for feeds in engine.runtime.passes for feed in feeds if not feed.outputs) < 330
    assert_cold()


@on("minimax-m3")
def test_attention_over_picked_blocks_is_not_made_dense(loaded):
    """As llama.cpp makes it, with no more than a warning, where sequences share one pool."""

    def logits(**capacity):
        with closing(TinyRuntime(loaded.runtime, batch=512, **capacity)) as runtime:
            return runtime.decode([Feed(0, 0, words("long", 512).encode(), [511])])[0][0].copy()

    assert np.abs(logits() - logits(separate=False)).max() > 4 * loaded.rounding


@on("llama4")
def test_a_chunk_needs_nothing_from_before_its_start(loaded):
    tokens, first = list(SYSTEM.encode()[:50]), CHUNK - 20
    with closing(TinyRuntime(loaded.runtime)) as runtime:
        expected = runtime.decode([Feed(0, first, tokens, [49])])[0][0].copy()
        assert runtime.restore(1, runtime.save(0)) and runtime.rewind(1, first + 40)
        assert np.abs(runtime.decode([Feed(1, first + 40, tokens[40:], [9])])[0][0] - expected).max() < loaded.rounding
        assert not runtime.rewind(1, CHUNK - 1)


@pytest.mark.skipif(not ALL, reason="reads 8,192 tokens twice; set ALL_ARCHITECTURES=1")
@on("llama4")
def test_a_chat_stays_warm_past_the_end_of_a_chunk(witness, assert_cold):
    model = witness.model(context=CHUNK + 500, cells=CHUNK + 500)
    chat = model.chat(system=words("long", CHUNK - 50))
    for turn in range(4):
        reply = chat.send(f"Turn {turn}?", **OPTIONS)
        assert not turn or evaluated(reply) <= len("Turn 0?") + FRAMING
        model.chat().send("Something else", **OPTIONS)
    assert evaluated(chat.regenerate(**OPTIONS)) == 1
    assert_cold()


@on(*MODELS if ALL else ["qwen3-vl", "qwen3.5", "hybrid-sliding", "minimax-m3"])
@pytest.mark.parametrize("seed", range(2 if ALL else 1))
def test_any_mix_of_requests_in_little_room(witness, assert_cold, loaded, seed):
    """They wait, share, are preempted and lose their offloaded state. Under M-RoPE they hold pictures too."""
    chance, histories = random.Random(seed), [[]]
    engine = witness.model(context=500, cells=500, batch=64, offload_budget=[1 << 28, 1 << 18][seed]).backend._engine
    sees = loaded.name in ("qwen3-vl", "qwen3.5")
    cached = 0
    for _ in range(4):
        starts = []
        for _ in range(chance.randint(2, 5)):
            base = chance.choice([history for history in histories if len(history) < 300])
            kept = base[: chance.choice([len(base), chance.randint(0, len(base))])]
            while kept and kept[-1] < 0:
                kept.pop()
            picture = PICTURE_TOKENS * (sees and chance.random() < 0.5)
            prompt = [*kept, END, *picture, *words(chance.random(), chance.randint(2, 90)).encode(), END, 10]
            starts.append(partial(_start, engine, prompt, chance.choice([1, 5, 60])))
        for reply in between_passes(engine, *starts):
            assert reply.wait().error is None
            histories.append(reply.prompt + reply.tokens)
            cached += reply.usage.cached_tokens
    assert cached > 50
    assert_cold()


def _start(engine, prompt, length):
    sampling = Sampling(temperature=1, seed=0, logit_bias=LETTERS_ONLY)
    reply = start(engine, prompt, sampling, max_tokens=length, images={PICTURE_TOKENS[0]: PICTURE})
    reply.prompt = prompt
    return reply


def _during_a_reply(engine, prompt, call):
    """The result of a call that is made between two passes, a third of the way through a reply."""
    heard, results = [], []

    def process_token(token, _):
        heard.append(token)
        if len(heard) == 10:
            engine._post(lambda: results.append(call()))
        return True

    def begin():
        (reply := _start(engine, prompt, 30)).process_token = process_token
        return reply

    assert between_passes(engine, begin)[0].wait().error is None
    return results[0]
