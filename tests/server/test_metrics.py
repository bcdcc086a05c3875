from itertools import repeat

from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from rabbet._server.app import create_app
from rabbet._server.metrics import Metrics
from rabbet._server.settings import Settings
from rabbet.testing import scripted

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello, and what is the tide doing at Brest?"}]}


def samples(text):
    families = text_string_to_metric_families(text)
    return {" ".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}


def new_client():
    return TestClient(create_app(scripted(repeat("Rising")), Settings(name="fake")), base_url="http://localhost")


def test_the_counters_add_up_what_clients_were_told():
    client = new_client()
    options = [{}, {"n": 2, "max_tokens": 3}, {"regex": "The tide is (high|low)"}]
    usages = [client.post(CHAT, json=HELLO | each).json()["usage"] for each in options]
    response = client.get("/metrics")
    seen = samples(response.text)
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert seen["rabbet_prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert seen["rabbet_completion_tokens_total"] == sum(usage["completion_tokens"] for usage in usages)
    assert seen["rabbet_cached_tokens_total"] == sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages) > 0
    assert seen["rabbet_forced_tokens_total"] == sum(usage["extra"]["forced_tokens"] for usage in usages) > 0
    assert (seen["rabbet_replies_total stop"], seen["rabbet_replies_total length"]) == (2, 2)
    assert seen["rabbet_request_duration_seconds_count"] == seen["rabbet_time_to_first_token_seconds_count"] == 3
    assert seen["rabbet_request_duration_seconds_sum"] > seen["rabbet_time_to_first_token_seconds_sum"] > 0


def test_each_prompt_of_a_list_counts_once():
    client = new_client()
    usage = client.post("/v1/completions", json={"prompt": ["The tide", "At Brest it is"], "n": 2}).json()["usage"]
    assert samples(client.get("/metrics").text)["rabbet_prompt_tokens_total"] == usage["prompt_tokens"]


def test_requests_are_counted_by_known_routes_alone():
    client = new_client()
    for route, body in [(CHAT, HELLO), (CHAT, HELLO | {"stream": True}), (CHAT, {}), ("/v1/made-up", {})]:
        client.post(route, json=body)
    text = client.get("/metrics").text
    assert [samples(text)[f"rabbet_requests_total {CHAT} {status}"] for status in (200, 400)] == [2, 1]
    assert "made-up" not in text


def test_gauges_are_read_at_each_scrape_and_servers_share_nothing():
    held = [3]
    metrics, other = Metrics(lambda: held[0]), Metrics(lambda: 0)
    other.count(CHAT, 499)
    held[0] = 5
    seen = samples(metrics.render().decode())
    assert seen["rabbet_requests_admitted"] == 5
    assert seen["process_resident_memory_bytes"] > 1 << 20
    assert f"rabbet_requests_total {CHAT} 499" not in seen
