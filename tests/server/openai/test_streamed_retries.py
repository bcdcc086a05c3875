"""`stream_options.include_retries`. The cases in sdks/cases use it too, through the typed clients."""

import json

import httpx
import pytest
from support.serving import serving

from rabbet.testing import scripted

OPTIONS = {"json_schema": {"type": "integer"}, "use_grammar": False, "stream_options": {"include_retries": True}}
CHAT = {"messages": [{"role": "user", "content": "How many?"}], **OPTIONS}


@pytest.fixture
def post():
    with scripted(["Many.", "7"]) as model, serving(model) as url:
        yield lambda path, body: httpx.post(f"{url}/v1/{path}", json=body)


def test_a_failed_attempt_is_sent_and_then_taken_back(post):
    lines = post("chat/completions", CHAT | {"stream": True}).text.splitlines()
    choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    pieces = [
        f"<{each['retry']['attempt']}>" if "retry" in each else each["delta"].get("content", "") for each in choices
    ]
    assert "".join(pieces) == "Many.<1>7"


def test_a_whole_reply_is_the_last_attempt(post):
    assert post("chat/completions", CHAT).json()["choices"][0]["message"]["content"] == "7"


def test_text_completions_refuse_it(post):
    error = post("completions", {"prompt": "How many?", "stream": True, **OPTIONS}).json()["error"]
    assert error["param"] == "stream_options.include_retries"
