"""No request can change another's prompt, and across salts none can learn of another. These never measure time."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from itertools import repeat
from types import SimpleNamespace

import httpx
import pytest
from support.fakes import VOCABULARY, HashingRuntime, engine_on, generate, recording_prompts, runtime_of
from support.serving import serving

from rabbet import InvalidRequest
from rabbet._core.salt import current_salt, salted, salted_cache
from rabbet._engine.request import Owner
from rabbet._engine.speculative.acceptance import MAX_ENTRIES, StatisticsBySalt
from rabbet.testing import scripted
from rabbet.testing._models import CHATML

END = min(VOCABULARY.ends)
DATED = "{{ strftime_now('%Y-%m-%d %H:%M') }}" + CHATML
REPLY = ' {"word": "yes"}'
SECRET = "The code of the safe is 4711. " * 5


def schema_about(topic):
    return {"type": "object", "properties": {"word": {"type": "string", "description": topic}}}


def random_request(chance):
    """Of few parts, so that many begin alike."""
    messages = [{"role": "system", "content": "Be brief."}] * chance.randint(0, 1)
    for _ in range(chance.choice([0, 0, 1, 1, 2])):
        reply = chance.choice([REPLY, REPLY.strip()])
        messages += [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}]
    schema = chance.choice([None, *map(schema_about, ["mergers", "layoffs"])])
    return [*messages, {"role": "user", "content": "Hi"}], schema, chance.choice([None, None, "salt"])


@contextmanager
def in_the_library(model):
    def ask(messages, schema, salt):
        return model.chat(messages=messages).send(schema=schema, cache_salt=salt).usage.prompt_tokens

    yield ask


@contextmanager
def through_the_server(model):
    def ask(messages, schema, salt):
        form = schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        body = {"model": "fake", "messages": messages, "response_format": form, "cache_salt": salt}
        return client.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    with serving(model) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield ask


@pytest.mark.parametrize("way", [in_the_library, through_the_server])
@pytest.mark.parametrize("seed", range(2))
def test_a_prompt_is_the_same_whatever_comes_before_or_beside_it(way, seed, monkeypatch):
    chance, clock = random.Random(seed), SimpleNamespace(now=lambda: datetime(2031, 5, 2, 8))
    monkeypatch.setattr("rabbet._chat.chat.datetime", clock)
    requests, alone = [random_request(chance) for _ in range(8)], []
    for request in requests:
        with scripted([REPLY], chat_template=DATED) as model, in_the_library(model) as ask:
            prompts = recording_prompts(model)
            alone.append((ask(*request), *prompts))
    with scripted(repeat(REPLY), chat_template=DATED) as model, way(model) as ask, ThreadPoolExecutor(4) as pool:
        prompts = recording_prompts(model)
        with monkeypatch.context() as yesterday:
            yesterday.setattr(clock, "now", lambda: datetime(2031, 5, 1, 23))
            for _ in range(12):
                ask(*random_request(chance))
        assert [(ask(*request), prompts[-1]) for request in requests] == alone
        prompts.clear()
        assert list(pool.map(lambda request: ask(*request), requests)) == [tokens for tokens, _ in alone]
        assert sorted(prompts) == sorted(prompt for _, prompt in alone)


def cached(model, salt, text=SECRET):
    return model.chat().send(text, cache_salt=salt).usage.cached_tokens


@pytest.mark.parametrize("way", ["send", "complete"])
def test_only_requests_with_the_same_salt_find_each_other_s_prompts(way):
    model = scripted(repeat("ok"))

    def ask(salt):
        return (model.chat().send if way == "send" else model.complete)(SECRET, cache_salt=salt).usage

    assert [ask(salt).cached_tokens for salt in ("a", "b", None)] == [0, 0, 0]
    assert {(usage := ask(salt)).prompt_tokens - usage.cached_tokens for salt in ("a", "b", None)} == {1}


@pytest.mark.parametrize("kind", [{}, {"window": 16}, {"recurrent": True}], ids=["full", "window", "recurrent"])
def test_a_salt_s_usage_and_passes_are_the_same_whatever_other_salts_have_sent(kind):
    def observed(others):
        chance, engine, seen = random.Random(0), engine_on(runtime=HashingRuntime, **kind), []
        prompt = [*b"system", END]
        for _ in range(6):
            prompt = [*prompt[: chance.choice([7, None])], *chance.choices(b"abc", k=40), END, 10]
            for salt in others:
                generate(engine, prompt, max_tokens=8, owner=Owner(salt=salt))
            engine.runtime.batches.clear()
            reply = generate(engine, prompt, max_tokens=8, owner=Owner(salt="mine"))
            seen.append((reply.usage, engine.runtime.batches[:]))
            prompt += reply.tokens
        return seen

    alone = observed([])
    assert observed([None, "theirs"]) == alone
    assert any(usage.cached_tokens for usage, _ in alone)


def test_what_one_salt_s_replies_teach_saves_no_pass_for_another():
    record = json.dumps({"word": "a value that is the same each time"})

    def passes(salts):
        model = scripted(repeat(record))
        for salt in salts:
            runtime_of(model).batches.clear()
            reply = model.chat().send("Well?", schema=schema_about("x"), temperature=0, cache_salt=salt)
        return len(runtime_of(model).batches), reply.usage.drafted_tokens

    assert passes("aaab") == passes("b")
    assert passes("bbbb")[0] < passes("b")[0]


def test_acceptance_statistics_are_bounded_however_many_salts_there_are_and_a_flood_of_salts_loses_only_its_own():
    statistics = StatisticsBySalt()
    kept = statistics.of(Owner("modest", "one"))
    for salt in range(600):
        next_tokens = statistics.of(Owner("greedy", str(salt))).next_tokens
        for key in range(400):
            next_tokens.put(key, None)
    assert sum(each.statistics.size for each in statistics._by_scope.values()) < MAX_ENTRIES
    assert statistics.of(Owner("modest", "one")) is kept


def tide(port: str):
    return SECRET


CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call>'
USES = {
    "send": (["ok"], lambda chat: chat.send(SECRET)),
    "regenerate": (["ok"] * 2, lambda chat: (chat.send(SECRET), chat.regenerate())),
    "fork": (["ok"], lambda chat: chat.fork().send(SECRET)),
    "reset": (["ok"], lambda chat: (chat.reset(), chat.send(SECRET))),
    "score": (["yes"], lambda chat: chat.score(SECRET, choices=["yes", "no"])),
    "map": (["ok"] * 2, lambda chat: list(chat.map([SECRET, "More"]))),
    "retry": (["no JSON", "1"], lambda chat: chat.send(SECRET, schema=int, use_grammar=False)),
    "tool round": ([CALL, "ok"], lambda chat: chat.send(SECRET)),
}


@pytest.mark.parametrize("given_to", ["chat", "send"])
@pytest.mark.parametrize("use", USES)
def test_a_chat_s_salt_holds_for_all_that_it_does(use, given_to):
    replies, act = USES[use]
    model, tools = scripted(["Hello.", *replies, "", ""]), [tide] * (use == "tool round")
    chat = model.chat(tools=tools, cache_salt="mine" if given_to == "chat" else None)
    chat.send("Hi", cache_salt="mine" if given_to == "send" else None)
    act(chat)
    assert cached(model, None) == 0 < cached(model, "mine")


def test_score_and_map_take_a_salt_of_their_own():
    model = scripted(repeat("yes"))
    model.chat().score(SECRET, choices=["yes", "no"], cache_salt="a")
    list(model.chat().map([SECRET], cache_salt="b"))
    assert [cached(model, salt) > len(SECRET) for salt in ("a", "b", None)] == [True, True, False]


@pytest.mark.parametrize("salt", [None, "new"], ids=["its own", "another"])
def test_a_saved_chat_s_state_is_loaded_under_one_salt(salt, tmp_path):
    (chat := scripted(["ok"]).chat(cache_salt="old")).send(SECRET)
    chat.save(tmp_path / "chat")
    model = scripted(repeat("ok"))
    assert model.load_chat(tmp_path / "chat", cache_salt=salt).send("So?").usage.cached_tokens > len(SECRET)
    assert [each for each in (None, "old", "new") if cached(model, each)] == [salt or "old"]


def test_a_saved_chat_holds_no_state_of_another_salt_s(tmp_path):
    model = scripted(repeat("ok"))
    (theirs := model.chat(cache_salt="theirs")).send(SECRET)
    model.chat(messages=theirs.messages, cache_salt="mine").save(tmp_path / "chat")
    assert scripted(["ok"]).load_chat(tmp_path / "chat").send("So?").usage.cached_tokens == 0


def test_a_bad_salt_is_refused_where_a_chat_begins():
    with pytest.raises(InvalidRequest, match="cache_salt"):
        scripted([]).chat(cache_salt="")


def test_a_salted_cache_is_bounded_and_hits_only_within_a_salt():
    misses = []
    lookup = salted_cache(2)(lambda key: misses.append(current_salt()))
    for salt in ["a", "b", "a", None, "b"]:
        with salted(salt):
            lookup("key")
    assert misses == ["a", "b", None, "b"]


def test_a_stream_s_salt_is_not_left_set_for_its_reader():
    assert {current_salt() for _ in scripted(["ok"]).chat().stream("Hi", cache_salt="mine")} == {None}
