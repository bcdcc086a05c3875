"""The same code and the same promises on SmolLM2: in this process, behind rabbet's server, and behind llama-server."""

import asyncio
import json
import math
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from support.serving import serving

import rabbet

TEMPLATE = Path(__file__).with_name("brief.jinja")
LLAMA_SERVER = Path(__file__).parents[3] / "build" / "llama-server" / "bin" / "llama-server"
CONTEXT = 512
CAPITAL = "The capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 10}
TIDES = [
    {"role": "user", "content": "Dover?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "tide", "arguments": '{"port": "Dover"}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "5 m"},
]


def tide(port: Literal["Brest"]):
    """The height of the tide."""
    return f"6 m in {port}"


@dataclass
class Person:
    name: str
    city: str


@contextmanager
def llama_server(gguf):
    if not LLAMA_SERVER.exists():
        pytest.skip("needs the llama-server that scripts/install-for-tests installs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --ctx-size {2 * CONTEXT} --parallel 2 --threads 1 --api-key sesame"
    command = [LLAMA_SERVER, "--model", gguf, "--chat-template-file", TEMPLATE, "--log-disable", *flags.split()]
    with subprocess.Popen(command) as server:
        try:
            while not listens(port):
                assert server.poll() is None
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"  # it may still be loading, which `load` waits out
        finally:
            server.kill()


def url_of(model):
    return model.backend.inspect().facts["URL"]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def local(smollm):
    with rabbet.load(smollm, context=CONTEXT, chat_template=TEMPLATE, threads=1) as model:
        yield model


@pytest.fixture(scope="module", params=[None, "rabbet", "llama-server"], ids=lambda kind: kind or "local")
def model(request, local, smollm):
    if request.param is None:
        yield local
        return
    server = serving(local, api_key="sesame") if request.param == "rabbet" else llama_server(smollm)
    with server as url, rabbet.load(url, api_key="sesame") as remote:
        assert remote.capabilities["server"] == request.param
        yield remote


def test_another_dialect_makes_another_local_model(local, smollm):
    with rabbet.load(smollm, context=CONTEXT, chat_template=TEMPLATE, threads=1, dialect={"ends": ["END"]}) as other:
        assert other.backend.identity() != local.backend.identity()


def test_it_declares_what_it_can_do(model):
    able = model.capabilities
    assert (able["context"], able["grammar"], able["tools"], able["images"]) == (CONTEXT, True, True, False)
    assert able["slots"] > 1
    if able["server"]:  # and declares nothing to a wrong key
        with pytest.raises(rabbet.ModelError, match="check the key"):
            rabbet.load(url_of(model), api_key="barley")
    with pytest.raises(rabbet.Unsupported, match="text only"):
        model.chat(messages=[rabbet.Message("user", (rabbet.Image(b"", "image/png"),))]).send()


def test_a_reply_is_its_stream_folded_up_and_the_next_turn_reads_only_what_is_new(model):
    chat = model.chat()
    counted, stream = chat.count_tokens(CAPITAL), chat.stream(CAPITAL, **GREEDY)
    *deltas, finish = stream
    reply = stream.reply
    assert "Paris" in reply.text == "".join(delta.text for delta in deltas) == chat.messages[-1].text
    assert (finish.reason, finish.usage) == (reply.finish_reason, reply.usage)
    assert reply.usage.prompt_tokens == counted == 14
    again = chat.send("And of Italy?", temperature=0, max_tokens=2)
    assert (again.finish_reason, again.usage.completion_tokens) == ("length", 2)
    assert again.usage.cached_tokens >= counted


def test_a_value_streams_and_has_its_type(model):
    stream = model.chat().stream("Ada Moreau lives in Lyon.", schema=Person, temperature=0, logprobs=True)
    updates = {event.path: event.value for event in stream if isinstance(event, rabbet.ValueUpdate) and event.complete}
    reply = stream.reply
    assert reply.value == Person("Ada Moreau", "Lyon") and reply.text[0] + reply.text[-1] == "{}"
    assert updates == {"/name": "Ada Moreau", "/city": "Lyon", "": json.loads(reply.text)}
    assert 0.1 < reply.confidence["/city"] <= 1


def test_a_value_that_is_cut_off_is_none(model):
    reply = model.chat().send("Ada", schema=Person, include_schema_in_prompt=False, temperature=0, max_tokens=2)
    assert (reply.finish_reason, reply.valid) == ("length", False)


@pytest.mark.parametrize(
    "schema",
    [{"type": "string", "pattern": "a(?=b)"}, {"type": "integer", "minimum": 3, "multipleOf": 1234567}],
    ids=["refused by llama-server", "ignored by llama-server"],
)
def test_no_value_is_passed_off_as_valid(model, schema):
    reply = model.chat().send("7", schema=schema, include_schema_in_prompt=False, fallback="raw", **GREEDY)
    assert reply.text
    if reply.valid:
        assert "ab" in reply.value if isinstance(reply.value, str) else reply.value % 1234567 == 0


def test_a_validator_s_refusal_is_retried_and_then_raised(model):
    @dataclass
    class Never:
        ok: bool

        def __post_init__(self):
            raise ValueError("never")

    chat, retries = model.chat(), []
    with pytest.raises(rabbet.InvalidOutput, match="never"):
        for event in chat.stream("Ok?", schema=Never, include_schema_in_prompt=False, temperature=0, max_retries=1):
            retries += [event.attempt] if isinstance(event, rabbet.Retry) else []
    assert (retries, chat.messages) == ([1], [])


def test_a_grammar_and_logprobs(model):
    reply = model.chat().send("Say yes.", grammar='root ::= "Yes" | "No"', temperature=0, logprobs=2)
    assert reply.value == "Yes" == b"".join(token.bytes for token in reply.logprobs).decode()
    best, second = reply.logprobs[0].top
    assert -math.inf < second.logprob <= best.logprob <= 0


def test_a_call_runs_and_the_model_goes_on(model):
    chat = model.chat(messages=TIDES, tools=[tide])
    events = list(chat.stream("Brest?", tool_choice="tide", temperature=0, max_tokens=32, max_tool_rounds=1))
    result = next(event for event in events if isinstance(event, rabbet.ToolResult))
    start, *pieces, end = events[: events.index(result)]
    assert (start.index, start.name, start.id) == (0, "tide", end.call.id)
    assert json.loads("".join(piece.text for piece in pieces)) == end.call.arguments == {"port": "Brest"}
    assert result.text == "6 m in Brest"
    assert [message.role for message in chat.messages[3:]] == ["user", "assistant", "tool", "assistant"]


def test_openai_s_own_fields_are_enough_for_a_stream_a_value_and_a_call(model):
    if model.capabilities["server"]:
        model = rabbet.load(url_of(model), api_key="sesame", capabilities={"server": "other"})
    options = {"temperature": 0, "max_tokens": 32, "max_retries": 0}
    *deltas, _ = model.chat().stream(CAPITAL, schema=Literal["Paris"], include_schema_in_prompt=False, **options)
    assert "".join(delta.text for delta in deltas if isinstance(delta, rabbet.TextDelta)) == '"Paris"'
    chat = model.chat(messages=TIDES, tools=[tide])
    reply = chat.send("Brest?", tool_choice="required", parallel_tool_calls=False, max_tool_rounds=0, **options)
    assert [call.arguments for call in reply.tool_calls] == [{"port": "Brest"}]


def test_stop_strings_channels_and_a_begun_answer(model):
    reply = model.chat().send(CAPITAL, stop=" Fra", **GREEDY)
    assert (reply.text, reply.finish_reason, reply.usage.prompt_tokens) == ("The capital of", "stop", 14)
    reply = model.chat(channels=[rabbet.Channel("what", "The ", " of")]).send(CAPITAL, stop="capital", **GREEDY)
    assert reply.channels == {"what": "capital"} and reply.text.startswith(" France")
    begun = [{"role": "user", "content": CAPITAL}, {"role": "assistant", "content": "The capital of France is"}]
    chat = model.chat(messages=begun)
    assert chat.send(temperature=0, max_tokens=1).text == " Paris"
    assert chat.messages[-1].text == "The capital of France is Paris"


def test_a_stop_string_that_cuts_a_value_leaves_none(model):
    options = {"include_schema_in_prompt": False, "fallback": "raw", **GREEDY}
    reply = model.chat().send("Say 123.", schema={"const": 123}, stop="3", **options)
    with pytest.raises(rabbet.InvalidOutput, match="stop string"):
        _ = reply.value


def test_raw_completion(model):
    reply = model.complete("One, two, three,", temperature=0, max_tokens=2, logprobs=True)
    assert reply.text == " four," == "".join(token.token for token in reply.logprobs)
    assert model.complete("One, two, three,", schema=Literal["x"], fallback="raw", **GREEDY).text.strip() == '"x"'


def test_a_seed_repeats(model):
    def story(seed):
        return model.chat().send("A story:", seed=seed, temperature=2, min_p=0, max_tokens=4, cache_prompt=False).text

    assert story(-2) == story(-2) != story(2)


def test_a_full_context(model):
    with pytest.raises(rabbet.ContextOverflow) as caught:
        model.chat().send("word " * CONTEXT)
    assert caught.value.prompt_tokens > caught.value.context == CONTEXT
    history = [rabbet.Message("user", "word " * CONTEXT), rabbet.Message("assistant", "Yes.")]
    reply = model.chat(messages=history, overflow="drop_turns").send(CAPITAL, temperature=0, max_tokens=1)
    assert (reply.dropped.messages, reply.usage.prompt_tokens) == (tuple(history), 14)
    assert reply.dropped.tokens >= CONTEXT


def test_cancel_leaves_the_chat_as_it_was_and_replies_at_once_do_not_mix(model):
    chat = model.chat()
    stream = chat.stream("Count to 300.", temperature=0)
    next(stream)
    stream.cancel()
    assert (stream.reply.finish_reason, chat.messages) == ("cancelled", [])

    async def repeat_all(words):
        sends = [model.chat().asend("Say it.", grammar=f'root ::= "{word}"', temperature=0) for word in words]
        return [reply.value for reply in await asyncio.gather(*sends)]

    assert asyncio.run(repeat_all(["one", "two", "three"])) == ["one", "two", "three"]
