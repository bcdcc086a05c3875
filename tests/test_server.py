import subprocess
import sys

import httpx
import openai
import pydantic
import pytest
from fastapi.testclient import TestClient

from rabbet._server.app import create_app
from rabbet.testing import scripted

HELLO = [{"role": "user", "content": "Hello"}]


def post(replies, **body):
    client = TestClient(create_app(scripted(replies, context=512), "fake"))
    return client.post("/v1/chat/completions", json={"messages": HELLO, **body})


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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": "Hello"}, "messages"),
        ({"messages": []}, "no message"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "x" * 700}]}, "context of 512"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 2}, "n is not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "schema.json"}}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}}, "/type"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(body, cause, stream):
    response = post([], stream=stream, **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
