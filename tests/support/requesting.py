"""Requests to the routes, with no port."""

import json

from starlette.testclient import TestClient

from rabbet._server.app import create_app
from rabbet._server.settings import Settings
from rabbet.testing import scripted
from rabbet.testing._models import CHATML

HELLO = [{"role": "user", "content": "Hello"}]
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
THINKER = (
    CHATML.replace(
        "{{ message.content }}",
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
        "{{ message.content }}",
    )
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
)


def client_of(model):
    return TestClient(create_app(model, Settings(name="fake")), base_url="http://localhost")


def post(replies, **body):
    return post_to(scripted(replies, context=2048), **body)


def post_to(model, /, **body):
    return client_of(model).post("/v1/chat/completions", json={"messages": HELLO, **body})


def chunks(response):
    return [
        json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line.startswith("data: {")
    ]


def deltas(response, key):
    return [delta[key] for chunk in chunks(response) if key in (delta := chunk["choices"][0]["delta"])]
