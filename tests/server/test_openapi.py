"""`/openapi.json` describes what the routes really take and give."""

import json
import re
from functools import cache
from itertools import repeat

import jsonschema_rs
import pytest
from starlette.testclient import TestClient
from support.client_bodies import CHATS, CLAUDE_CODE, MESSAGES_TIDE, RESPONSES
from support.requesting import CALL, HELLO, THINKER, TIDE, chunks, client_of

from rabbet._core.options import Options
from rabbet._server.app import create_app
from rabbet._server.settings import Settings
from rabbet.testing import scripted

CHAT, TEXT, RESPOND, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
PROMPTS = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Once"},
    RESPOND: {"input": "Hello"},
    MESSAGES: {"messages": HELLO},
}
FLAT_TIDE = {"type": "function", **TIDE["function"]}
WORD = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
PLAN = {"name": "plan", "opener": "<p>", "closer": "</p>"}


@pytest.fixture(scope="module")
def client():
    return client_of(scripted(repeat("1"), context=4096))


@pytest.fixture(scope="module")
def document(client):
    return client.get("/openapi.json").json()


@pytest.fixture(scope="module")
def errors(document):
    """Gives the ways in which a value does not fit the schema of a `content`."""

    @cache
    def validator(schema, closed):
        """If `closed`, a field that a shape leaves out is an error, unless its description says that there are more."""
        shapes = {
            name: shape | {"additionalProperties": False} if closed and "description" not in shape else shape
            for name, shape in document["components"]["schemas"].items()
        }
        return jsonschema_rs.Draft202012Validator(json.loads(schema) | {"components": {"schemas": shapes}})

    def find(content, value, closed=False):
        found = validator(json.dumps(content["schema"]), closed).iter_errors(value)
        return [f"{error.instance_path}: {error.message}" for error in found]

    return find


@pytest.fixture
def request_errors(document, errors):
    return lambda path, body: errors(
        document["paths"][path]["post"]["requestBody"]["content"]["application/json"], body
    )


@pytest.fixture
def response_errors(document, errors):
    def find(path, response):
        kind = response.headers["content-type"].partition(";")[0]
        operation = document["paths"][path][response.request.method.lower()]
        content = operation["responses"][str(response.status_code)]["content"][kind]
        first, *rest = chunks(response) if kind == "text/event-stream" else [response.json()]
        return [error for value in (first, *rest) for error in errors(content, value, closed=True)]

    return find


def test_it_has_every_route_and_every_reference_resolves(client, document):
    served = {(method, route.path_format) for route in client.app.routes for method in route.methods - {"HEAD"}}
    assert {(method.upper(), path) for path, methods in document["paths"].items() for method in methods} == served
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) == {
        *document["components"]["schemas"]
    }
    assert all(map(jsonschema_rs.meta.is_valid, document["components"]["schemas"].values()))


def test_nested_shapes_keep_their_names(document):
    """Generated clients name their classes after them."""
    assert {"InputMessage", "Channel", "ResponseFormat", "TextOptions"} <= document["components"]["schemas"].keys()


def test_an_option_is_described_as_the_library_declares_it(document):
    declared = Options.model_json_schema()["properties"]
    fields = document["components"]["schemas"]["ChatRequest"]["properties"]
    for name in ("temperature", "stop", "seed", "fallback", "reasoning_effort", "tool_choice"):
        assert declared[name] in (fields[name], *fields[name]["anyOf"])
    assert fields.keys().isdisjoint(("thinking", "max_tool_rounds", "keep_partial"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "reply"),
    [
        (CHAT, {"n": 2, "top_k": -1, "max_tokens": -1, "stop": None, "stream_options": {"include_usage": True}}, "Hi"),
        (CHAT, {"tools": [TIDE], "logprobs": True, "top_logprobs": 2}, f"<think>Hm.</think>Wait.\n{CALL}"),
        (CHAT, {"json_schema": WORD, "logprobs": True, "logit_bias": [[5, False]]}, '{"word": "Hello"}'),
        (CHAT, {"json_schema": WORD, "max_tokens": 15, "close_on_length": True}, '{"word": "Hello there"}'),
        (CHAT, {"json_schema": WORD, "use_grammar": False, "fallback": "raw", "channels": [PLAN]}, "<p>a</p>No"),
        (TEXT, {"prompt": ["a", "b"], "echo": True, "logit_bias": {"5": 1}}, "Hi"),
        (TEXT, {"logprobs": 2, "prediction": {"type": "content", "content": "Hi"}}, "Hi"),
        (RESPOND, {"tools": [FLAT_TIDE], "include": ["reasoning.encrypted_content"]}, f"<think>Hm.</think>So.\n{CALL}"),
        (RESPOND, {"text": {"format": {"type": "json_schema", "schema": WORD}}, "top_logprobs": 1}, '{"word": "a"}'),
        (RESPOND, {"max_output_tokens": 2, "tools": [{"type": "web_search"}]}, "Hello"),
        (MESSAGES, {"tools": [MESSAGES_TIDE], "thinking": {"type": "adaptive"}}, f"<think>Hm.</think>So.\n{CALL}"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": WORD}}}, '{"word": "Hello"}'),
    ],
)
def test_requests_and_their_responses_fit(request_errors, response_errors, path, body, reply, stream):
    body = PROMPTS[path] | body | {"model": "any", "stream": stream}
    response = client_of(scripted(repeat(reply), context=2048, chat_template=THINKER)).post(path, json=body)
    assert response.is_success and not request_errors(path, body)
    assert not response_errors(path, response)


def test_what_real_clients_send_fits(request_errors):
    for path, bodies in ((CHAT, CHATS), (RESPOND, RESPONSES), (MESSAGES, {"Claude Code": CLAUDE_CODE})):
        assert not [error for body in bodies.values() for error in request_errors(path, PROMPTS[path] | body)]


@pytest.mark.parametrize("path", PROMPTS)
def test_a_value_that_it_rules_out_is_refused_under_its_name(client, document, request_errors, path):
    name = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[
        -1
    ]
    lenient = {"model", "add_generation_prompt", "continue_final_message"} | (
        {"stream_options"} if path == RESPOND else set()
    )
    for field in document["components"]["schemas"][name]["properties"].keys() - lenient:
        for value in (-200, "seven"):
            if request_errors(path, body := PROMPTS[path] | {field: value}):
                response = client.post(path, json=body)
                assert (field, response.status_code, response.json()["error"]["param"]) == (field, 400, field)


def test_the_other_routes_and_errors_fit(client, response_errors):
    stored = f"{RESPOND}/{client.post(RESPOND, json=PROMPTS[RESPOND]).json()['id']}"
    impossible = {"json_schema": WORD, "use_grammar": False, "max_retries": 0}
    for path, status, response in [
        (f"{CHAT}/input_tokens", 200, client.post(f"{CHAT}/input_tokens", json=PROMPTS[CHAT])),
        (f"{RESPOND}/input_tokens", 200, client.post(f"{RESPOND}/input_tokens", json=PROMPTS[RESPOND])),
        (f"{MESSAGES}/count_tokens", 200, client.post(f"{MESSAGES}/count_tokens", json=PROMPTS[MESSAGES])),
        (MESSAGES, 400, client.post(MESSAGES, json=PROMPTS[MESSAGES] | impossible)),
        ("/v1/gbnf", 200, client.post("/v1/gbnf", json={"schema": WORD})),
        ("/v1/gbnf", 400, client.post("/v1/gbnf", json={"schema": {"type": "bird"}})),
        (CHAT, 400, client.post(CHAT, json=PROMPTS[CHAT] | impossible)),
        ("/v1/models", 200, client.get("/v1/models")),
        ("/v1/models", 403, client.get("/v1/models", headers={"Origin": "http://localhost:1"})),
        ("/v1/models/{model}", 200, client.get("/v1/models/any/name")),
        (RESPOND + "/{id}", 200, client.get(stored)),
        (RESPOND + "/{id}/input_items", 200, client.get(f"{stored}/input_items?limit=1")),
        (RESPOND + "/{id}", 200, client.delete(stored)),
        (RESPOND + "/{id}", 404, client.get(stored)),
    ]:
        assert response.status_code == status
        assert not response_errors(path, response)


def test_it_says_which_routes_need_the_key():
    client = TestClient(create_app(scripted([]), Settings(name="fake", api_keys=("k",))), base_url="http://localhost")
    document = client.get("/openapi.json", headers={"Authorization": "Bearer k"}).json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            assert (client.request(method, path).status_code == 401) == ("security" in operation)
