"""What real clients send is honoured or refused, and never ignored."""

import json
import re
import time

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from starlette.testclient import TestClient
from support.fakes import recording_prompts
from support.requesting import CALL, HELLO, THINKER, TIDE, chunks, client_of, deltas, post, post_to

from rabbet._server.app import create_app
from rabbet._server.generation import aliases, fields, protocol
from rabbet._server.settings import Settings
from rabbet.testing import scripted

SEVEN = {"const": 7}
AS_FORMAT = {"type": "json_schema", "json_schema": {"name": "count", "schema": SEVEN}}
THOUGHT = "<think>Easy.</think>Nine."


def text_of(response):
    [choice] = response.json()["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def recording_requests(model):
    requests, start = [], model.backend.start
    model.backend.start = lambda turn, queue: (requests.append(turn.options), start(turn, queue))[1]
    return requests


@pytest.fixture(scope="module")
def chatty():
    """Asks on either route, of a model that would rather talk."""
    client = client_of(scripted(iter(lambda: "Well, let me see.", None)))

    def ask(body, route="chat/completions"):
        prompt = {"prompt": "Once"} if route == "completions" else {"messages": HELLO}
        return client.post(f"/v1/{route}", json=prompt | body)

    return ask


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"guided_json": SEVEN}, "7"),
        ({"guided_json": json.dumps(SEVEN), "response_format": {"type": "json_object"}}, "7"),
        ({"guided_regex": "o{20}"}, "o" * 20),
        ({"guided_choice": ["a.b|c (d)/\\\n-é🦉"]}, "a.b|c (d)/\\\n-é🦉"),
        ({"guided_choice": ["No", "Well"]}, "Well"),
        ({"guided_grammar": 'root ::= "owl"', "guided_decoding_backend": "xgrammar"}, "owl"),
        ({"structured_outputs": {"json": SEVEN, "regex": None, "disable_any_whitespace": False}}, "7"),
        ({"structured_outputs": {"regex": "owl"}}, "owl"),
        ({"structured_outputs": {"choice": ["owl"]}}, "owl"),
        ({"structured_outputs": {"grammar": 'root ::= "owl"'}}, "owl"),
        ({"ebnf": 'root ::= "owl"'}, "owl"),
        ({"json_schema": json.dumps(SEVEN)}, "7"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SEVEN, "strict": "true"}}}, "7"),
        ({"format": SEVEN, "response_format": AS_FORMAT}, "7"),
        ({"n_predict": 4, "max_tokens": 4}, "Well"),
        ({"max_completion_tokens": 4}, "Well"),
        ({"stop_sequences": [","]}, "Well"),
    ],
)
def test_other_servers_fields_are_honoured(chatty, route, body, text):
    assert text_of(chatty(body, route)).strip(" ") == text


@pytest.mark.parametrize("body", [{"format": "json"}, {"structured_outputs": {"json_object": True}}])
def test_any_object_can_be_asked_for(chatty, body):
    assert text_of(chatty(body | {"max_tokens": 8, "close_on_length": True})).startswith("{")


def function(**keys):
    return {"tools": [{"type": "function", "function": {"name": "tide", **keys}}]}


@pytest.mark.parametrize(
    ("body", "field", "remedy"),
    [
        ({"respones_format": AS_FORMAT}, "respones_format", "response_format"),
        ({"responce_fromat": AS_FORMAT}, "responce_fromat", "response_format"),
        ({"responseFormat": AS_FORMAT}, "responseFormat", "response_format"),
        ({"maxTokens": 5}, "maxTokens", "max_tokens"),
        ({"topP": 0.5}, "topP", "top_p"),
        ({"tool": [TIDE]}, "tool", "tools"),
        ({"guided_jsn": SEVEN}, "guided_jsn", "guided_json"),
        ({"cache-salt": "a"}, "cache-salt", "cache_salt"),
        ({"schema": SEVEN}, "schema", "response_format"),
        ({"text": {"format": AS_FORMAT}}, "text", "response_format"),
        ({"system": "Be brief."}, "system", "messages"),
        ({"extra_body": {"guided_json": SEVEN}}, "extra_body.guided_json", "guided_json, at the top"),
        ({"extraBody": {"topK": 5}}, "extraBody.topK", "top_k, at the top"),
        ({"options": {"num_ctx": 9, "temperature": 0}}, "options.temperature", "temperature, at the top"),
        ({"stream_options": {"includeUsage": True}}, "stream_options.includeUsage", "include_usage"),
        (
            {"response_format": {"type": "json_object", "shema": SEVEN}},
            "response_format.shema",
            "response_format.schema",
        ),
        (
            {"response_format": {"type": "json_schema", "jsonSchema": SEVEN}},
            "response_format.jsonSchema",
            "json_schema",
        ),
        ({"response_format": AS_FORMAT | {"type": "json_object"}}, "response_format.json_schema", '"json_schema"'),
        ({"response_format": AS_FORMAT | {"type": "text"}}, "response_format.json_schema", '"json_schema"'),
        ({"response_format": {"type": "json_object", "value": SEVEN}}, "response_format.value", '"schema"'),
        ({"response_format": {"type": "json_schema", "json_schema": SEVEN}}, "response_format", '"schema"'),
        (function(paramters=SEVEN), "tools[0].function.paramters", "function.parameters"),
        (function(inputSchema=SEVEN), "tools[0].function.inputSchema", "function.parameters"),
        (function(parameters={"properties": {}}, required=["a"]), "tools[0].function.required", "parameters.required"),
        ({"messages": [{"role": "assistant", "toolCalls": [1]}]}, "messages[0].toolCalls", "tool_calls"),
        ({"messages": [HELLO[0] | {"images": ["aGk="]}]}, "messages[0].images", "image_url"),
        ({"guided_grammar": 'start: "a" | "b"'}, "guided_grammar", "not GBNF"),
        ({"guided_regex": "(["}, "guided_regex", "malformed"),
        ({"guided_json": "schema.json"}, "guided_json", "JSON Schema"),
        ({"guided_json": {"type": "bird"}}, "guided_json", "/type"),
        ({"guided_json": {"const": 1}, "response_format": AS_FORMAT}, "guided_json", "another schema"),
        ({"guided_choice": []}, "guided_choice", "one or more"),
        ({"guided_choice": ["a"], "guided_regex": "b"}, "guided_regex", "guided_choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag", ".json"),
        ({"n_predict": 0}, "n_predict", "at least 1"),
        ({"ignore_eos": True}, "ignore_eos", "not supported"),
        ({"min_tokens": 5}, "min_tokens", "not supported"),
        ({"mirostat": 2}, "mirostat", "not supported"),
        ({"stop_token_ids": [2]}, "stop_token_ids", "not supported"),
        ({"continue_final_message": True}, "continue_final_message", "assistant's"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "assistant's"),
        ({"logit_bias": [["Hello", 1]]}, "logit_bias", "its id"),
        ({"logit_bias": [[1]]}, "logit_bias", "pairs"),
        ({"prediction": {"type": "content"}}, "prediction", "content"),
        ({"verbosity": "terse"}, "verbosity", "low"),
    ],
)
def test_what_would_be_ignored_is_refused_with_the_remedy(chatty, body, field, remedy):
    error = chatty(body).json()["error"]
    assert error["param"] == field and remedy in error["message"]


@pytest.mark.parametrize("field", [{"tools": [TIDE]}, {"think": True}, {"verbosity": "low"}, {"top_logprobs": 2}])
def test_a_chat_s_field_is_refused_for_raw_text(chatty, field):
    assert [chatty(field, "completions").json()["error"]["param"]] == [*field]


ORDINARY = {
    "model": "any", "user": "ada", "metadata": {"temperature": "warm"}, "store": True, "service_tier": "auto",
    "prompt_cache_key": "a", "promptCacheKey": "a", "safety_identifier": "a", "session_id": "a", "chat_id": "a",
    "message_id": "a", "tool_ids": [], "models": ["b"], "provider": {"order": []}, "usage": {"include": True},
    "keep_alive": "5m", "options": {"num_ctx": 8192}, "extra_body": {}, "priority": 0, "id_slot": -1,
    "timings_per_token": True, "return_progress": True, "stream_reasoning": True, "tool_stream": True,
    "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "xtc_threshold": 0.1, "dry_base": 1.75, "typical_p": 1,
    "min_tokens": 0, "min_keep": 0, "n_keep": 0, "ignore_eos": False, "stop_token_ids": [], "length_penalty": 1,
    "stop": "", "logit_bias": [], "format": "", "tools": [], "response_format": {}, "verbosity": "medium",
    "add_generation_prompt": True, "reasoning_format": "auto", "structured_outputs": {}, "max_tokens": 4,
}  # fmt: skip


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_fields_that_ask_for_nothing_are_accepted(chatty, route):
    assert text_of(chatty(ORDINARY, route)) == "Well"
    names = {*CompletionCreateParamsStreaming.__annotations__, *fields._NEUTRAL, *aliases.NAMES, *ORDINARY}
    nulls = dict.fromkeys(
        names - {"messages", "prompt"} | protocol.SHARED_OPTIONS | {"stream", "stream_options"} | {"maxTokens"}
    )
    assert text_of(chatty(nulls | {"max_tokens": 4}, route)) == "Well"


def test_nested_fields_may_be_null(chatty):
    body = {
        "response_format": {"type": "text", "json_schema": None},
        "tools": [{"type": None, "function": {"name": "tide", "parameters": None, "strict": None}}],
        "channels": [{"name": "plan", "opener": "<p>", "closer": "</p>", "in_prompt": None}],
        "logit_bias": {"5": None},
        "reasoning": {"effort": None},
    }
    assert text_of(chatty(body)) == "Well, let me see."


def test_what_stands_beside_a_function_is_read():
    tool = {"type": "function", "function": {"name": "tide"}, "parameters": {"properties": {"port": SEVEN}}}
    [call] = post([CALL], tools=[tool]).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"port": 7}


@pytest.mark.parametrize(
    ("body", "thinking", "effort"),
    [
        ({"think": False}, False, None),
        ({"think": "low"}, None, "low"),
        ({"enable_thinking": False}, False, None),
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, 9, None),
        ({"thinking_token_budget": 9}, 9, None),
        ({"reasoning": {"effort": "high", "summary": "auto"}}, None, "high"),
    ],
)
def test_other_ways_to_ask_for_reasoning(body, thinking, effort):
    requests = recording_requests(model := scripted(["Nine."]))
    assert post_to(model, **body).is_success
    assert (requests[0].thinking, requests[0].reasoning_effort) == (thinking, effort)


def test_reasoning_can_be_left_out_of_the_reply():
    model = scripted([THOUGHT] * 2, chat_template=THINKER)
    assert "Easy" not in (whole := post_to(model, include_reasoning=False)).text and text_of(whole) == "Nine."
    streamed = post_to(model, reasoning={"exclude": True}, stream=True)
    assert not deltas(streamed, "reasoning_content") and "".join(deltas(streamed, "content")) == "Nine."


def test_a_seed_of_minus_one_is_none_for_every_choice():
    requests = recording_requests(model := scripted(["a"] * 3))
    assert post_to(model, seed=-1, n=3).is_success
    assert [options.sampling for options in requests] == [{}] * 3


def test_biases_may_be_pairs():
    requests = recording_requests(model := scripted(["a"]))
    assert post_to(model, logit_bias=[[98, 1.5], [99, False]]).is_success
    assert requests[0].sampling == {"logit_bias": {98: 1.5, 99: -100}}


@pytest.mark.parametrize("content", ["ab", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]])
def test_a_prediction_and_a_salt_reach_the_model(content):
    requests = recording_requests(model := scripted(["ac"]))
    assert text_of(post_to(model, prediction={"type": "content", "content": content}, cache_salt="s")) == "ac"
    assert requests[0].prediction == "ab" and requests[0].cache_salt


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Name birds."}]])
def test_verbosity_is_told_to_the_model_and_moves_no_source(system):
    prompts = recording_prompts(model := scripted(['"Hello"'] * 3))
    for verbosity in ("low", "medium", "high"):
        body = post_to(model, messages=system + HELLO, verbosity=verbosity, json_schema={"type": "string"}).json()
        assert body["choices"][0]["sources"][""]["message"] == len(system)
    assert [("brief" in prompt, "thorough" in prompt) for prompt in prompts] == [(1, 0), (0, 0), (0, 1)]


TOO_LONG = {"model": "any", "messages": [{"role": "user", "content": "x" * 600}]}


def recognised(message):
    """LiteLLM looks for a phrase, once it has ruled out a rate limit. opencode and pi share a pattern."""
    litellm = "this model's maximum context length is" in message.lower() and not re.search("429|rate.?limit", message)
    return litellm and re.search(r"maximum context length is \d+ tokens", message)


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_compact_recognise_an_overflow(stream):
    response = client_of(scripted([], context=512)).post("/v1/chat/completions", json=TOO_LONG | {"stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded") and recognised(error["message"])


def test_they_recognise_it_in_a_stream_that_has_begun():
    model = scripted([], context=512)
    start = model.backend.start
    model.backend.start = lambda *arguments: (time.sleep(0.05), start(*arguments))
    http = TestClient(create_app(model, Settings(name="fake", keep_alive=0.005)), base_url="http://localhost")
    event = chunks(http.post("/v1/chat/completions", json=TOO_LONG | {"stream": True}))[-1]
    assert (event["type"], event["error"]["code"]) == ("error", "context_length_exceeded")  # as opencode reads it
    client = openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=http)
    with pytest.raises(openai.APIError) as caught:  # LiteLLM and pi read the message of OpenAI's packages
        list(client.chat.completions.create(**TOO_LONG, stream=True))
    assert recognised(str(caught.value))
