import json
import subprocess
import sys

import httpx
import openai
import pydantic
import pytest
from fakes import recording_prompts
from fastapi.testclient import TestClient

from rabbet._server.app import create_app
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


def post(replies, **body):
    return post_to(scripted(replies, context=2048), **body)


def post_to(model, **body):
    return TestClient(create_app(model, "fake")).post("/v1/chat/completions", json={"messages": HELLO, **body})


def chunks(response):
    return [json.loads(line.removeprefix("data: ")) for line in response.text.strip().split("\n\n")[:-1]]


def deltas(response, key):
    return [delta[key] for chunk in chunks(response) if key in (delta := chunk["choices"][0]["delta"])]


def test_the_openai_client_gets_records_from_a_real_model(smollm):
    class Person(pydantic.BaseModel):
        name: str
        city: str

    command = [sys.executable, "-m", "rabbet", "serve", smollm, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert httpx.get(url.replace("/v1", "/health"), timeout=60).json() == {"status": "ok"}
            completions = openai.OpenAI(base_url=url, api_key="none").chat.completions
            request = {"model": "any", "messages": [{"role": "user", "content": "Ada Moreau lives in Lyon."}]}
            whole = completions.parse(**request, response_format=Person, temperature=0)
            with completions.stream(**request, response_format=Person, temperature=0) as stream:
                streamed = stream.get_final_completion()
        finally:
            server.terminate()
    assert (
        whole.choices[0].message.parsed == streamed.choices[0].message.parsed == Person(name="Ada Moreau", city="Lyon")
    )


def test_options_reach_the_engine():
    body = post(
        ["abcdef"], max_completion_tokens=3, logprobs=True, top_logprobs=2, logit_bias={"200": -5}, n=None
    ).json()
    [choice] = body["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abc", "length")
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [2, 2, 2]
    assert body["usage"]["completion_tokens"] == 3


def test_a_stream_ends_with_its_usage():
    *_, finish, usage, done = (
        post(["Hi"], stream=True, stream_options={"include_usage": True}).text.strip().split("\n\n")
    )
    assert '"finish_reason": "stop"' in finish and '"choices": []' in usage and done == "data: [DONE]"


def test_streamed_calls_join_into_the_unstreamed_ones():
    [choice] = post([CALL], tools=[TIDE]).json()["choices"]
    [whole] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert json.loads(whole["function"]["arguments"]) == {"port": "Brest"}
    [first], *pieces = deltas(post([CALL], tools=[TIDE], stream=True), "tool_calls")
    assert first.pop("id") and first == {"index": 0, "type": "function", "function": {"name": "tide", "arguments": ""}}
    assert all(piece.keys() == {"index", "function"} and [*piece["function"]] == ["arguments"] for [piece] in pieces)
    assert "".join(piece["function"]["arguments"] for [piece] in pieces) == whole["function"]["arguments"]


def test_a_cut_call_is_sent_as_far_as_it_got():
    request = {"tools": [TIDE], "max_tokens": len(CALL) + 1 + CALL.index("est")}
    [choice] = post([f"{CALL}\n{CALL}"], **request).json()["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][1]["function"]["arguments"] == '{"port": "Br'
    assert chunks(post([f"{CALL}\n{CALL}"], **request, stream=True))[-1]["choices"][0]["finish_reason"] == "length"


def test_the_choice_of_calls_is_obeyed():
    def calls(reply, **body):
        return len(post([reply], tools=[TIDE], **body).json()["choices"][0]["message"].get("tool_calls", []))

    assert calls(f"{CALL}\n{CALL}") == 2
    assert calls(f"{CALL}\n{CALL}", parallel_tool_calls=False) == 1
    assert calls(CALL, tool_choice="none", max_tokens=100) == 0


def test_relaxed_keywords_are_reported():
    parameters = {"type": "object", "properties": {"port": {"type": "string", "pattern": "^(?!Cork)"}}}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    [relaxed] = post([CALL], tools=tools).json()["relaxed"]
    assert relaxed.startswith("tide: /properties/port")
    assert chunks(post([CALL], tools=tools, stream=True))[-1]["relaxed"] == [relaxed]


def test_reasoning_has_its_own_field_a_budget_and_a_switch():
    model = scripted(["<think>Easy.</think>Nine."] * 3 + ["Nine."], chat_template="{{ mood }}" + THINKER)
    prompts = recording_prompts(model)
    message = post_to(model).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Easy.", "Nine.")
    assert "".join(deltas(post_to(model, stream=True), "reasoning_content")) == "Easy."
    assert post_to(model, reasoning_budget_tokens=2).json()["choices"][0]["message"]["reasoning_content"] == "Ea"
    post_to(model, chat_template_kwargs={"enable_thinking": False, "mood": "calm"})
    assert "calm" in prompts[-1] and prompts[-1].endswith("<think></think>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": "Hello"}, "messages"),
        ({"messages": []}, "no message"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "x" * 2100}]}, "context of 2048"),
        ({"temperature": "hot"}, "temperature"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": "tide"}, "tools must be a list"),
        ({"tools": [TIDE], "tool_choice": {"type": "function", "function": {"name": "ping"}}}, "ping"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": 5}}, "enable_thinking"),
        ({"reasoning_budget_tokens": -2}, "reasoning_budget_tokens"),
        ({"n": 2}, "n is not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "schema.json"}}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}}, "/type"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(body, cause, stream):
    response = post([], stream=stream, **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
