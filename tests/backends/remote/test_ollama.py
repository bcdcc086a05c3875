"""Ollama's two routes, on mocks whose shapes follow its source."""

import base64
import json
import os

import pytest
from support.mock_server import DONE, Whole, delta, mock_server, ollama_says, says

import rabbet

GIF = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
LOADED = {"/api/ps": Whole({"models": [{"name": "other", "context_length": 9}, {"name": "m", "context_length": 64}]})}
COUNTED = {"message": "request (90 tokens) exceeds the available context size (64 tokens), try increasing it"}


def ollama(refusal):
    """As the real one, it cuts a long prompt unless its own route is told not to."""

    def answer(path, body):
        if path != "/api/chat":
            return says("I saw the end.")
        return refusal if body.get("truncate") is False else ollama_says("I saw the end.")

    return answer


@pytest.mark.parametrize(
    "refusal",
    [
        Whole({"error": "the input length exceeds the context length"}, 400),
        Whole({"error": "the input length exceeds the context length"}, 500),
        Whole({"error": json.dumps({"error": COUNTED})}, 400),
        Whole(
            b'{"error": "the input length exceeds the context length"}\n', 200, {"Content-Type": "application/x-ndjson"}
        ),
    ],
)
def test_a_long_prompt_is_an_overflow(connect, refusal):
    mock, model = connect(ollama(refusal), owner="library", pages=LOADED)
    with pytest.raises(rabbet.ContextOverflow) as caught:
        model.chat().send("word " * 70, schema=int)
    assert caught.value.context == 64 < caught.value.prompt_tokens and len(mock.bodies) == 1


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, {}),
        ({"top_k": 0, "min_p": 0, "max_tokens": 5}, {"options": {"top_k": 0, "min_p": 0, "num_predict": 5}}),
        ({"repetition_penalty": 1, "stop": "b"}, {"options": {"repeat_penalty": 1, "stop": ["b"]}}),
        ({"thinking": False}, {"think": False}),
        ({"thinking": True, "reasoning_effort": "low"}, {"think": "low"}),
        ({"reasoning_effort": "none"}, {"think": False}),
        (
            {"schema": int, "include_schema_in_prompt": False},
            {"format": {"type": "integer"}, "options": {"temperature": 0, "repeat_penalty": 1}},
        ),
    ],
)
def test_what_is_sent(connect, options, sent):
    mock, model = connect(ollama_says("1"), owner="library")
    model.chat().send("Hello", **options)
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
    assert mock.bodies == [{**asked, "truncate": False, "shift": False, **sent}]


def test_a_tool_loop_with_reasoning_and_an_image(connect):
    def tide(port: str):
        return f"4 m at {port}"

    calls = [{"function": {"index": n, "name": "tide", "arguments": {"port": "Brest"}}} for n in range(2)]
    counts = {"prompt_eval_count": 9, "eval_count": 3}
    first = ollama_says({"thinking": "Hm\x85."}, {"tool_calls": calls}, **counts)
    mock, model = connect(first, ollama_says("4", " m", reason="length", **counts), owner="library")
    reply = model.chat(tools=[tide]).send("Tide?", images=[base64.b64decode(GIF)])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm\x85.", "4 m", "length")
    assert reply.usage == rabbet.Usage(prompt_tokens=18, completion_tokens=6)
    asked, called, *results = mock.bodies[1]["messages"]
    assert asked == {"role": "user", "content": "Tide?", "images": [GIF]} and called["thinking"] == "Hm\x85."
    assert [call["function"]["arguments"] for call in called["tool_calls"]] == [{"port": "Brest"}] * 2
    assert [(result["tool_name"], result["content"]) for result in results] == [("tide", "4 m at Brest")] * 2


@pytest.mark.parametrize(("pages", "kind"), [({"/api/version": Whole({"version": "0.24.0"})}, "ollama"), ({}, "other")])
def test_it_is_known_under_any_owner(pages, kind):
    with mock_server(owner="ada", models=["ada/tiny:latest"], pages=pages) as mock, rabbet.load(mock.url) as model:
        assert model.capabilities["server"] == kind


WITHOUT_ITS_OWN_ROUTE = [
    {"/api/version": Whole({"version": "0.12.5"})},
    {"/api/version": Whole({"version": "0.0.0"})},  # built from source, of any age
    {"/api/version": Whole({}, 404)},
    {"/api/version": Whole({}, 503)},
    {"/api/chat": Whole({}, 404)},
]
CONTEXT = 2048


def cutting(kept=CONTEXT, *, counts_cached=True):
    """Ollama's OpenAI route, where a word is a token."""
    cached = []

    def answer(path, body):
        texts = [message["content"].split() for message in body["messages"]]
        while len(texts) > 1 and sum(map(len, texts)) > CONTEXT:
            del texts[0]
        words = [word for text in texts for word in text]
        words = words[-kept:] if len(words) > CONTEXT else words
        unread = max(1, len(words) - len(os.path.commonprefix([cached, words])))  # noqa: RUF071
        cached[:] = words
        usage = {"usage": {"prompt_tokens": len(words) if counts_cached else unread}, "system_fingerprint": "fp_ollama"}
        return [delta("stop", content="Yes."), usage, DONE] if body["stream"] else Whole(usage)

    return answer


@pytest.mark.parametrize("pages", WITHOUT_ITS_OWN_ROUTE)
def test_without_its_own_route_openai_s_is_used(connect, pages):
    mock, model = connect(cutting(), owner="library", pages=pages)
    assert model.chat().send("Hello", thinking=False, max_tokens=5).text == "Yes."
    assert (mock.paths, model.capabilities["server"]) == (["/v1/chat/completions"], "ollama")
    assert (mock.bodies[0]["reasoning_effort"], mock.bodies[0]["max_tokens"]) == ("none", 5)


def test_its_own_route_is_used_from_the_first_version_that_can_refuse(connect):
    mock, model = connect(ollama_says("Yes."), owner="library", pages={"/api/version": Whole({"version": "0.12.6"})})
    assert model.chat().send("Hello").text == "Yes." and mock.paths == ["/api/chat"]


@pytest.mark.parametrize("owner", ["library", "someone"])
@pytest.mark.parametrize(
    ("lengths", "kept"),
    [([9000], CONTEXT), ([CONTEXT + 1], CONTEXT), ([2100], CONTEXT - 1), ([2100], 1026), ([2040, 5, 20], CONTEXT)],
)
def test_a_prompt_that_openai_s_route_has_cut_is_an_overflow(connect, owner, lengths, kept):
    _, model = connect(cutting(kept), owner=owner, pages=WITHOUT_ITS_OWN_ROUTE[0])
    *earlier, last = ("word " * length for length in lengths)
    chat = model.chat(messages=[{"role": ("user", "assistant")[n], "content": t} for n, t in enumerate(earlier)])
    with pytest.raises(rabbet.ContextOverflow):
        chat.send(last)
    assert len(chat.messages) == len(earlier)


@pytest.mark.parametrize("counts_cached", [True, False])
@pytest.mark.parametrize("length", [1024, 1300, 1536, 2000])
def test_a_whole_prompt_is_no_overflow_whatever_its_count(connect, length, counts_cached):
    _, model = connect(cutting(counts_cached=counts_cached), owner="library", pages=WITHOUT_ITS_OWN_ROUTE[2])
    for _ in range(2):
        chat = model.chat()
        assert [chat.send(text).text for text in ("word " * length, "more " * 20)] == ["Yes."] * 2
