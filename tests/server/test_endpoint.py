"""The path that every API shares."""

import gc
from itertools import repeat

import httpx
import pytest
from support.requesting import HELLO, chunks, client_of
from support.serving import serving
from support.waiting import until

from rabbet import TextDelta
from rabbet._core.errors import InvalidRequest
from rabbet._server import app
from rabbet._server.api import Api, Encoder, Route
from rabbet._server.sse import frame
from rabbet.testing import scripted


class Words(Encoder):
    def __init__(self, context, body):
        if "ask" not in body:
            raise InvalidRequest("ask something")
        self.streams, self.streamed = [context.model.chat().stream(body["ask"])], body.get("live", False)

    def whole(self, events):
        return {"words": self.replies[0].text}

    def start(self):
        return []

    def encode(self, index, event):
        return [frame({"words": event.text})] if isinstance(event, TextDelta) else []

    def end(self):
        return []

    def fail(self, error):
        return []


def test_another_api_needs_only_routes_an_encoder_and_a_shape_for_errors(monkeypatch):
    api = Api([Route("POST", "/ask", Words, dict, dict, "Asks")], lambda error, status: {"oops": status}, dict)
    monkeypatch.setattr(app, "APIS", [*app.APIS, lambda _: api])
    client = client_of(scripted(repeat("Rising")))
    assert client.post("/ask", json={"ask": "Tide?"}).json() == {"words": "Rising"}
    streamed = client.post("/ask", json={"ask": "Tide?", "live": True})
    assert "".join(chunk["words"] for chunk in chunks(streamed)) == "Rising"
    refused = [
        client.post("/ask", json={}),
        client.get("/ask"),
        client.post("/ask", headers={"Origin": "http://localhost:1"}),
    ]
    assert [response.json() for response in refused] == [{"oops": 400}, {"oops": 405}, {"oops": 403}]
    assert 'route="/ask",status="200"} 2.0' in client.get("/metrics").text
    assert "/ask" in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("chat/completions", {"messages": HELLO}, 200),
        ("chat/completions", {"messages": HELLO, "stream": True}, 200),
        ("chat/completions", {"messages": HELLO, "temperature": -1}, 400),
        ("chat/completions", {"messages": HELLO, "n": 0}, 400),
        ("chat/completions", {"messages": HELLO * 999, "n": 2}, 400),
        ("chat/completions", {"messages": HELLO, "json_schema": {"type": "null"}, "use_grammar": False}, 400),
        ("responses", {"input": HELLO * 999, "stream": True}, 400),
    ],
)
def test_a_body_is_freed_without_the_garbage_collector(route, body, status):
    """A body can have 32 MiB, and Python collects by the count of objects, not by their size."""

    def is_held():
        return any(type(each) is dict and each.get("user") == "the marked one" for each in gc.get_objects())

    with scripted(repeat("Fine."), context=1024) as model, serving(model) as url:
        gc.collect()
        gc.disable()
        try:
            sent = httpx.post(f"{url}/v1/{route}", json=body | {"user": "the marked one"}, verify=False)
            assert sent.status_code == status
            until(lambda: not is_held())
        finally:
            gc.enable()
