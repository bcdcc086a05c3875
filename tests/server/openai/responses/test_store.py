"""Responses that later requests build on, by `previous_response_id` and as Vercel's AI SDK does."""

import json
import random
import time
import tracemalloc
from contextlib import contextmanager
from itertools import repeat

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import ResponseItem
from support.fakes import recording_prompts
from support.serving import serving
from support.waiting import Brake, until

from rabbet._server import body as bodies
from rabbet._server.openai.responses import store as stores
from rabbet._server.openai.responses.store import Store
from rabbet.testing import scripted

ROUTE = "/v1/responses"
TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object", "properties": {}}}
CALL = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
ITEM = pydantic.TypeAdapter(ResponseItem)


@contextmanager
def served(model, **settings):
    """OpenAI's client for responses, a plain client, and the prompts."""
    with model, serving(model, **settings) as url, httpx.Client(base_url=url, verify=False, timeout=60) as http:
        own = openai.DefaultHttpxClient(verify=False)  # there is no TLS here, and loading certificates is slow
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=own) as client:
            yield client.responses, http, recording_prompts(model)


def user(text):
    return {"role": "user", "content": [{"type": "input_text", "text": text}]}


def reference(item):
    return {"type": "item_reference", "id": item.id}


def create(responses, stream=False, **body):
    result = responses.create(model="any", stream=stream, **body)
    return list(result)[-1].response if stream else result


@pytest.mark.parametrize("stream", [False, True])
def test_every_way_to_go_on_gives_the_prompt_of_the_whole_history(stream):
    with served(scripted([f"Looking.\n{CALL}", *["4 m."] * 5], context=4096)) as (responses, _, prompts):
        first = create(responses, stream, input=[user("Brest?")], tools=[TIDE], instructions="Be brief.")
        text, call = first.output
        output = {"type": "function_call_output", "call_id": call.call_id, "output": "4"}
        resent = {"type": "function_call", "call_id": call.call_id, "name": "tide", "arguments": "{}"}
        ways = [
            {"input": [user("Brest?"), text.to_dict(), call.to_dict(), output]},
            {"input": [output], "previous_response_id": first.id},
            {"input": [user("Brest?"), reference(text), {"id": call.id}, output]},
            {"input": [user("Brest?"), reference(text), resent, output]},  # the AI SDK's
            {"input": [reference(text), resent, output], "previous_response_id": first.id},  # and with the id
        ]
        for way in ways:
            last = create(responses, stream, tools=[TIDE], instructions="Be brief.", **way)
            assert last.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 2
            counted = responses.input_tokens.count(model="any", tools=[TIDE], instructions="Be brief.", **way)
            assert counted.input_tokens == last.usage.input_tokens
        assert prompts[1:] == [prompts[1]] * 5 and "Looking." in prompts[1]
        assert (last.previous_response_id, last.store) == (first.id, True)


def test_a_chain_keeps_channels_but_not_instructions_and_can_branch():
    channels = {"channels": [{"name": "mood", "opener": "<mood>", "closer": "</mood>", "in_prompt": True}]}
    with served(scripted(["<mood>glad</mood>One.", "Two.", "Three."])) as (responses, _, prompts):
        first = create(responses, input="Ada 🦉", instructions="Be brief.", extra_body=channels)
        for name in ("Bo", "Cy"):
            create(responses, input=name, previous_response_id=first.id, extra_body=channels)
    assert "Ada 🦉" in prompts[2] and "<mood>glad</mood>One." in prompts[2]
    assert "Be brief." not in prompts[2] and "Bo" not in prompts[2]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_read_back_until_it_is_deleted(stream):
    with served(scripted(repeat("Hi"), context=4096)) as (responses, http, prompts):
        first = create(responses, stream, input="Ada", tools=[TIDE], instructions="Be brief.", metadata={"a": "b"})
        second = create(responses, stream, input="Bo", previous_response_id=first.id)
        assert responses.retrieve(first.id).to_dict() == first.to_dict()
        assert http.delete(f"{ROUTE}/{first.id}").json() == {
            "id": first.id,
            "object": "response.deleted",
            "deleted": True,
        }
        for asking in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match=f"Response with id '{first.id}' not found"):
                asking(first.id)
        create(responses, input="Cy", previous_response_id=second.id)
        assert "Ada" in prompts[-1]


@pytest.mark.parametrize(
    ("settings", "body"), [({}, {"store": False}), ({"store": 0}, {}), ({"store": 9000}, {"instructions": "x" * 9000})]
)
def test_what_is_not_stored_says_so_and_gets_openai_s_errors(settings, body):
    with served(scripted(repeat("Hi"), context=10_000), **settings) as (responses, _, _):
        first = create(responses, input="Ada", **body)
        assert first.store is False
        with pytest.raises(openai.BadRequestError, match=f"Previous response with id '{first.id}' not found") as caught:
            create(responses, input="Bo", previous_response_id=first.id)
        assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")
        with pytest.raises(openai.NotFoundError, match=f"Item with id '{first.output[0].id}' not found") as caught:
            create(responses, input=[user("Ada"), reference(first.output[0]), user("Bo")])
        assert (caught.value.type, caught.value.param) == ("invalid_request_error", "input")


def test_a_reply_that_the_user_stopped_can_be_referred_to():
    brake = Brake(model := scripted(["A long reply.", "Sorry."]), free=7)
    with served(model) as (responses, http, prompts):
        with responses.create(model="any", input="Ada", stream=True) as events:
            created = next(events)
            item = next(event.item for event in events if event.type == "response.output_item.added")
            next(event for event in events if event.type == "response.output_text.delta")
        until(lambda: http.get(f"{ROUTE}/{created.response.id}").is_success)
        brake.release()
        assert responses.retrieve(created.response.id).status == "cancelled"
        assert create(responses, input=[user("Ada"), reference(item), user("Bo")]).output_text == "Sorry."
        assert "assistant\nA" in prompts[1]


def test_input_items_are_listed_in_pages_and_can_be_referred_to():
    with served(scripted(repeat("Hi"))) as (responses, http, prompts):
        first = create(responses, input=[user("Ada"), {"role": "assistant", "content": "Yes?"}, user("Ada")])
        second = create(responses, input="Bo", previous_response_id=first.id)
        items = list(responses.input_items.list(second.id, order="asc", limit=2))
        assert [item.content[0].text for item in items] == ["Ada", "Yes?", "Ada", "Hi", "Bo"]
        assert items[3].id == first.output[0].id
        page = http.get(f"{ROUTE}/{second.id}/input_items").json()
        assert [ITEM.validate_python(item, strict=True).id for item in page["data"]] == [i.id for i in items[::-1]]
        assert (page["first_id"], page["last_id"], page["has_more"]) == (items[-1].id, items[0].id, False)
        create(responses, input=[reference(item) for item in items])
        assert prompts[2] == prompts[1]
        for query in ("limit=0", "limit=101", "limit=x", "order=up", "after=msg_1"):
            error = http.get(f"{ROUTE}/{second.id}/input_items?{query}").json()["error"]
            assert (error["type"], error["param"]) == ("invalid_request_error", query.partition("=")[0])
        assert http.get(f"{ROUTE}/{second.id}?stream=true").json()["error"]["param"] == "stream"


def test_references_cannot_make_a_request_larger_than_a_body(monkeypatch):
    with served(scripted(repeat("x" * 200))) as (responses, http, _):
        first = create(responses, input="Ada")
        monkeypatch.setattr(bodies, "MAX_BODY", 5000)
        refused = http.post(ROUTE, json={"input": [reference(first.output[0])] * 20})
        assert refused.status_code == 413 and "the conversation" in refused.text


def test_a_client_cannot_replace_an_item_by_sending_its_id():
    with served(scripted(repeat("Hi"))) as (responses, _, prompts):
        [item] = create(responses, input="Ada").output
        create(responses, input=[user("Ada"), {"id": item.id, "role": "assistant", "content": "Forged"}, user("Bo")])
        create(responses, input=[user("Ada"), reference(item), user("Bo")])
    assert "Forged" not in prompts[2]


def test_keys_neither_see_nor_evict_each_other_s_responses():
    with served(scripted(repeat("Hi")), api_keys=("ada", "bo"), store=20_000) as (_, http, _):
        ada, bo = ({"Authorization": f"Bearer {key}"} for key in ("ada", "bo"))
        kept = http.post(ROUTE, json={"input": "Mine"}, headers=ada).json()
        path = f"{ROUTE}/{kept['id']}"
        tries = [
            http.get(path, headers=bo),
            http.get(f"{path}/input_items", headers=bo),
            http.delete(path, headers=bo),
            http.post(ROUTE, json={"input": [{"id": kept["output"][0]["id"]}]}, headers=bo),
            http.post(ROUTE, json={"input": "?", "previous_response_id": kept["id"]}, headers=bo),
            http.post(f"{ROUTE}/input_tokens", json={"input": "?", "previous_response_id": kept["id"]}, headers=bo),
            http.get(path),
        ]
        assert [each.status_code for each in tries] == [404, 404, 404, 404, 400, 400, 401]
        flood = [http.post(ROUTE, json={"input": str(n)}, headers=bo).json()["id"] for n in range(12)]
        assert [http.get(f"{ROUTE}/{flood[n]}", headers=bo).status_code for n in (0, -1)] == [404, 200]
        assert http.get(path, headers=ada).json() == kept


def add(store, name, inputs, text="", instructions=""):
    """Gives the items of the conversation so far."""
    output = store.encode({"id": f"msg_{name}", "text": text}, f"msg_{name}")
    assert store.add({"id": name, "instructions": instructions, "text": {}, "tools": []}, inputs, [output])
    return [*inputs, output]


def test_a_long_chain_costs_linear_memory_and_all_of_it_is_counted():
    store, items, sizes = Store(1 << 30), [], []
    tracemalloc.start()
    try:
        for turn in range(120):
            items = add(store, f"resp_{turn}", [*items, store.encode({"turn": turn})], instructions="x" * 9000)
            sizes.append(store.size)
        del items
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sizes[119] - sizes[118] == sizes[101] - sizes[100] < 2000
    assert used < store.size * 1.2


def test_any_mix_of_use_stays_within_the_limit_and_loses_only_whole_responses():
    rng, store, expected = random.Random(0), Store(60_000), {}
    for turn in range(400):
        earlier = rng.choice([[], *list(expected.values())[-5:]])[-12:]
        inputs = earlier + [store.encode({"n": rng.randrange(9)}) for _ in range(rng.randrange(3))]
        expected[f"resp_{turn}"] = add(store, f"resp_{turn}", inputs, "x" * rng.randrange(2000))
        assert store.size <= store.limit and store.response(f"resp_{turn}")
        if rng.random() < 0.2:
            store.remove(rng.choice(list(expected)[-9:]))
        if transcript := store.transcript(name := rng.choice(list(expected)[-30:])):
            assert [item for _, item in (*transcript.inputs, *transcript.outputs)] == expected[name]
            assert all(store.item(item.key) == item for item in expected[name])
    assert 5 < sum(map(store.remove, expected)) < 100
    assert store.size == 0 and store.item("msg_resp_399") is None


def test_an_item_lasts_while_a_conversation_refers_to_it():
    store = Store(8000)
    [item] = add(store, "first", [], "Hi")
    for turn in range(30):
        add(store, f"resp_{turn}", [store.item(item.key)])
    assert store.response("first") is None and json.loads(store.item(item.key).data)["text"] == "Hi"


def test_one_client_s_flood_evicts_its_own_responses_and_no_other_s():
    with served(scripted(repeat("Hi"), context=4096), store=30_000) as (responses, http, _):
        modest = responses.create(model="any", input="Hello").id
        flood = [http.post(ROUTE, json={"input": f"{n} " * 500}).json()["id"] for n in range(12)]
        assert [http.get(f"{ROUTE}/{each}").status_code for each in (modest, flood[0], flood[-1])] == [200, 404, 200]


def test_clients_that_have_left_give_way(monkeypatch):
    def stored(name, client, size):
        assert store.add({"id": name, "instructions": name * size, "text": {}, "tools": []}, [], [], client)

    store = Store(20_000)
    for client in "abcdefgh":
        stored(client, client, 1000)
    stored("x", "newcomer", 9000)
    assert store.response("x")
    monkeypatch.setattr(stores, "monotonic", lambda: time.monotonic() + 2 * 24 * 3600)
    store.response("x")
    stored("y", "newcomer", 8000)
    assert store.response("x") and store.response("y")


def test_an_item_s_id_tells_nothing_of_other_salts():
    with served(scripted(repeat("Hi"))) as (_, http, _):
        made = [http.post(ROUTE, json={"input": "A secret", "cache_salt": salt}).json()["id"] for salt in "ab"]
        [guessed] = http.get(f"{ROUTE}/{made[1]}/input_items").json()["data"]
        http.delete(f"{ROUTE}/{made[1]}")
        assert http.post(ROUTE, json={"input": [{"id": guessed["id"]}], "cache_salt": "b"}).status_code == 404
