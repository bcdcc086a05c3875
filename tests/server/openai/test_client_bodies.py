"""What clients send unasked, after their sources, is taken for no mistake."""

import pytest
from support.client_bodies import CHATS, RESPONSES
from support.requesting import HELLO, client_of

from rabbet.testing import scripted


@pytest.fixture(scope="module")
def client():
    return client_of(scripted(iter(lambda: "1", None), context=4096))


@pytest.mark.parametrize("name", [*CHATS, *RESPONSES])
def test_it_is_answered(client, name):
    route, body = (
        ("chat/completions", {"messages": HELLO} | CHATS[name])
        if name in CHATS
        else ("responses", {"input": HELLO} | RESPONSES[name])
    )
    assert "error" not in {key for key, value in client.post(f"/v1/{route}", json=body).json().items() if value}


def test_a_second_spelling_that_asks_for_something_else_is_refused(client):
    response = client.post("/v1/chat/completions", json={"messages": HELLO, "maxTokens": 5, "max_tokens": 9})
    assert response.json()["error"]["param"] == "maxTokens"
