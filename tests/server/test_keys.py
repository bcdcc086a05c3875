"""What one key, or one `cache_salt`, can learn of another's requests."""

from itertools import repeat

import pytest
from starlette.testclient import TestClient

from rabbet._schemas import compiler
from rabbet._server.access_control import client_of
from rabbet._server.app import create_app
from rabbet._server.settings import Settings
from rabbet.testing import scripted

SECRET = "The code for the safe in the harbour office is 4711."
CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": SECRET}]},
    "/v1/completions": {"prompt": SECRET},
    "/v1/responses": {"input": SECRET},
}
KEYS = ("ada", "bo")


def new_client(reply="Hi", **settings):
    app = create_app(scripted(repeat(reply), context=4096), Settings(name="fake", **settings))
    return TestClient(app, base_url="http://localhost")


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


def cached(client, route, key, **fields):
    usage = client.post(route, json=BODIES[route] | fields, headers=bearing(key)).json()["usage"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("keys", [(), KEYS[:1], KEYS])
def test_only_the_same_key_and_salt_share_a_prompt(route, keys):
    client = new_client(api_keys=keys)
    askers = [(key, salt) for key in keys or ["any"] for salt in (None, "one", "two", "None")]
    assert [cached(client, route, key, cache_salt=salt) for key, salt in askers] == [0] * len(askers)
    assert all(cached(client, route, key, cache_salt=salt) > 40 for key, salt in askers)


@pytest.mark.parametrize("route", [*BODIES, f"{CHAT}/input_tokens"])
@pytest.mark.parametrize("salt", ["", 7, ["a"], "x" * 2000])
def test_a_bad_salt_is_refused_before_it_is_mixed_with_the_key(route, salt):
    body = BODIES.get(route, BODIES[CHAT]) | {"cache_salt": salt}
    response = new_client(api_keys=KEYS).post(route, json=body, headers=bearing("ada"))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "cache_salt")


def test_values_that_one_key_s_replies_held_are_not_drafted_for_another():
    schema = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
    body = {"messages": [{"role": "user", "content": "?"}], "json_schema": schema}
    client = new_client('{"code": "quixotic-4711"}', api_keys=KEYS)
    *ada, bo = (
        client.post(CHAT, json=body, headers=bearing(key)).json()["usage"]["extra"]["drafted_tokens"]
        for key in ["ada"] * 8 + ["bo"]
    )
    assert bo == ada[0] < ada[-1]


@pytest.mark.parametrize("route", [CHAT, f"{CHAT}/input_tokens", "/v1/gbnf"])
def test_the_time_to_compile_does_not_tell_that_another_key_has_sent_a_schema(route, monkeypatch):
    compile_, compiled, counts = compiler.compile, [], []
    monkeypatch.setattr(compiler, "compile", lambda root: (compiled.append(1), compile_(root))[-1])
    schema, client = {"enum": ["Hi", route]}, new_client(api_keys=KEYS)
    for key in KEYS:
        body = {"schema": schema} if route == "/v1/gbnf" else BODIES[CHAT] | {"json_schema": schema}
        assert client.post(route, json=body, headers=bearing(key)).is_success
        counts.append(len(compiled))
    assert counts[1] == 2 * counts[0] > 0


def test_a_key_s_metrics_tell_nothing_of_another_s_requests():
    client = new_client(api_keys=KEYS, metrics_key="operator")
    before = client.get("/metrics", headers=bearing("bo")).text
    tokens = client.post(CHAT, json=BODIES[CHAT], headers=bearing("ada")).json()["usage"]["prompt_tokens"]
    assert client.get("/metrics", headers=bearing("bo")).text == before
    ada, operator = (client.get("/metrics", headers=bearing(key)).text for key in ("ada", "operator"))
    assert all(f"\nrabbet_prompt_tokens_total {tokens}.0\n" in text for text in (ada, operator))
    assert "process_resident_memory_bytes" in operator and "process_resident_memory_bytes" not in ada


def test_the_metrics_key_opens_the_metrics_and_nothing_else():
    keyed, keyless = new_client(api_keys=KEYS, metrics_key="operator"), new_client(metrics_key="operator")
    assert keyed.post(CHAT, json=BODIES[CHAT], headers=bearing("operator")).status_code == 401
    for client in (keyed, keyless):
        assert [client.get("/metrics", headers=bearing(key)).status_code for key in ("operator", "cy")] == [200, 401]


def test_a_client_is_a_key_among_several_and_otherwise_a_network():
    def name(address, key="ada", keys=()):
        return client_of({"client": (address, 1), "headers": [(b"authorization", f"Bearer {key}".encode())]}, keys).name

    assert name("192.0.2.1", keys=KEYS) == name("192.0.2.2", keys=KEYS) != name("192.0.2.1", "bo", KEYS)
    assert name("192.0.2.1", keys=KEYS[:1]) == name("::ffff:192.0.2.1") != name("::ffff:192.0.2.2")
    assert name("2001:db8::1") == name("2001:db8::ffff:2") != name("2001:db8:0:1::1")
