"""Servers that are busy, slow, broken or wrong, and what becomes of the key."""

import asyncio
import gc
import logging
import os
import socket
import threading
import time
import traceback
from email.utils import formatdate

import pytest
from support.mock_server import BREAK, DONE, HANG, Whole, delta, error, mock_server, says

import rabbet
from rabbet._backends.remote import backoff
from rabbet._backends.remote.errors import read_retry_after

KEY = "sk-open-sesame"
FAILURE = {"error": {"message": "the engine died", "code": 500}}


@pytest.fixture
def pauses(monkeypatch):
    """Those that are asked for, at their true length. None is waited out."""
    asked = []

    class Clock:
        @staticmethod
        async def sleep(seconds):
            asked.append(seconds)

    monkeypatch.setattr(backoff, "asyncio", Clock)
    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0.5)
    return asked


def remote_threads():
    return {thread for thread in threading.enumerate() if thread.name == "rabbet-remote"}


@pytest.mark.parametrize(
    "fault",
    [
        error(429, "slow down"),
        error(500, "oops"),
        Whole(b"<html>Bad gateway</html>", 502),
        BREAK,
        [delta(role="assistant"), BREAK],
        [delta(role="assistant"), FAILURE, DONE],
        [DONE],
    ],
)
def test_a_fault_before_the_first_event_is_tried_again(connect, fault):
    mock, model = connect(fault, fault, says("Hi"))
    assert [type(event) for event in model.chat().stream("Hello")] == [rabbet.TextDelta, rabbet.Finish]
    assert mock.bodies[0] == mock.bodies[2]


@pytest.mark.parametrize(("status", "tries"), [(500, 6), (429, 9), (503, 9), (401, 1), (404, 1), (400, 1), (501, 1)])
def test_pauses_grow_and_tries_end(connect, pauses, status, tries):
    mock, model = connect(lambda *_: error(status, "no"))
    with pytest.raises(rabbet.RabbetError, match=f"answered {status}: no"):
        model.chat().send("Hello")
    assert len(mock.bodies) == tries
    assert all(0.5 <= pause / min(0.5 * 2**index, 16) <= 1 for index, pause in enumerate(pauses))


def test_retry_after_is_obeyed_within_bounds(connect, pauses):
    def busy(wait):
        return error(429, "busy", {"Retry-After": wait})

    _, model = connect(busy("7"), busy(formatdate(time.time() + 100, usegmt=True)), says("Hi"), busy("86400"))
    assert model.chat().send("Hello").text == "Hi"
    assert 7 <= pauses[0] <= 7.25 and 60 < pauses[1] < 101
    with pytest.raises(rabbet.BackendError, match="wait of 86400 s"):
        model.chat().send("Hello")
    for answer, options in ((busy("7"), {"timeout": 6}), (error(429, "pay", code="insufficient_quota"), {})):
        with pytest.raises(rabbet.BackendError, match="429"):
            connect(answer, **options)[1].chat().send("Hello")
    assert len(pauses) == 2
    assert {read_retry_after(text) for text in ("", "soon", "-1", "nan", "Wed, 21 Oct 2015 07:28:00 GMT")} == {0}


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ([BREAK], "connection broke"),
        ([], "ended before"),
        ([DONE], "ended before"),
        ([FAILURE, DONE], "the engine died"),
        ([delta("abort"), DONE], "abort"),
        ([delta("content_filter"), DONE], "content_filter"),
        (['{"choices": [{"del'], "JSON"),
        ([delta(content=5)], "shape"),
        ([{"choices": "none"}], "shape"),
    ],
)
def test_half_a_reply_is_an_error_and_leaves_the_chat_as_it_was(connect, ending, cause):
    _, model = connect([delta(content="12"), *ending], says("Hi"))
    chat = model.chat()
    with pytest.raises(rabbet.BackendError, match=cause):
        chat.send("Hello", schema=int)
    assert chat.messages == [] and chat.send("Hello").text == "Hi"


def test_a_whole_reply_counts_however_its_stream_ends(connect):
    unstreamed = Whole({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
    _, model = connect([delta("stop", content="Hi"), BREAK], [delta("stop", content="Hi")], unstreamed)
    assert [model.chat().send("Hello").text for _ in range(3)] == ["Hi"] * 3


def test_finish_reasons_in_other_words(connect):
    mock, model = connect(*(says("Hi", reason=word) for word in ("end_turn", "stop_sequence", "max_tokens")))
    assert [model.chat().send("Hello").finish_reason for _ in range(3)] == ["stop", "stop", "length"]
    mock, model = connect(lambda *_: says(reason="content_filter"))
    with pytest.raises(rabbet.BackendError, match="content_filter"):
        model.chat().send("Hello")
    assert len(mock.bodies) == 1


def test_loading_outlasts_a_gateway_s_fault(pauses):
    with mock_server(pages={"/v1/models": error(502, "no")}) as mock, pytest.raises(rabbet.ModelError, match="502"):
        rabbet.load(mock.url)
    assert len(pauses) == 5


@pytest.mark.parametrize("answer", [HANG, [delta(content="Hi"), HANG]])
def test_silence_times_out(answer):
    with mock_server(answer) as mock, rabbet.load(mock.url) as model:
        connection = model.backend._connection  # shortened only now, or a busy machine could fail to load
        connection.timeout = connection._http.timeout.read = 0.1
        with pytest.raises(rabbet.BackendError, match=r"silent for 0\.1 s"):
            model.chat().send("Hello")
        assert mock.hung_up.wait(30) and len(mock.bodies) == 1


@pytest.mark.parametrize("overflow", ["error", "drop_turns"])
@pytest.mark.parametrize("answer", [HANG, [delta(content="Hi"), HANG]], ids=["waiting", "streaming"])
def test_cancel_closes_the_connection(connect, answer, overflow):
    mock, model = connect(answer, owner="vllm", card={"max_model_len": 100})
    stream = model.chat(overflow=overflow).stream("Hello")
    threading.Thread(target=lambda: mock.hanging.wait(30) and stream.cancel()).start()
    assert stream.reply.finish_reason == "cancelled" and mock.hung_up.wait(30)


def test_cancel_ends_a_pause(connect):
    def busy(*_):
        threading.Timer(0.05, stream.cancel).start()
        return error(429, "busy", {"Retry-After": "100"})

    mock, model = connect(busy)
    stream = model.chat().stream("Hello")
    assert stream.reply.finish_reason == "cancelled" and len(mock.bodies) == 1


def test_a_dropped_stream_and_a_cancelled_task_hang_up(connect):
    mock, model = connect([delta(content="Hi"), HANG])
    next(model.chat().stream("Hello"))
    assert mock.hung_up.wait(30)
    mock, model = connect(HANG)

    async def give_up():
        task = asyncio.create_task(model.chat().asend("Hello"))
        await asyncio.to_thread(mock.hanging.wait, 30)
        task.cancel()

    asyncio.run(give_up())
    assert mock.hung_up.wait(30)


def test_closing_or_dropping_a_model_ends_its_work_and_its_thread():
    before = remote_threads()
    with mock_server([delta(content="Hi"), HANG]) as mock:
        model = rabbet.load(mock.url)
        next(stream := model.chat().stream("Hello"))
        model.close()
        for late in (lambda: stream.reply, lambda: model.chat().send("Hello")):
            with pytest.raises(rabbet.BackendError, match="closed"):
                late()
        assert mock.hung_up.wait(30)
        rabbet.load(mock.url)
        gc.collect()
    assert remote_threads() <= before


def test_two_hundred_turns_wait_together_on_one_thread(connect):
    together, before = threading.Barrier(200, timeout=60), remote_threads()

    def echo(_, body):
        together.wait()
        return says(body["messages"][0]["content"])

    _, model = connect(echo)

    async def ask_all():
        return await asyncio.gather(*(model.chat().asend(str(number)) for number in range(200)))

    assert [int(reply.text) for reply in asyncio.run(ask_all())] == list(range(200))
    assert len(remote_threads() - before) == 1


def test_a_forked_process_is_told_to_load_again(connect, monkeypatch):
    _, model = connect()
    with monkeypatch.context() as patched, pytest.raises(rabbet.BackendError, match="fork"):
        patched.setattr(os, "getpid", lambda: -1)
        model.chat().send("Hello")


def test_nothing_listens():
    with socket.socket() as unused, pytest.raises(rabbet.ModelError, match="cannot connect"):
        unused.bind(("127.0.0.1", 0))
        rabbet.load(f"http://127.0.0.1:{unused.getsockname()[1]}/v1")


@pytest.mark.parametrize(
    ("variables", "given", "sent"),
    [
        ({"OPENAI_API_KEY": KEY, "RABBET_API_KEY": KEY}, None, None),
        ({"RABBET_REMOTE_API_KEY": f"{KEY}\r\n"}, None, f"Bearer {KEY}"),
        ({"RABBET_REMOTE_API_KEY": "other"}, KEY, f"Bearer {KEY}"),
        ({"RABBET_REMOTE_API_KEY": KEY}, "", None),
    ],
)
def test_which_key_is_sent(connect, monkeypatch, variables, given, sent):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    mock, model = connect(says("Hi"), api_key=given)
    model.chat().send("Hello")
    assert [headers["Authorization"] for headers in mock.headers] == [sent, sent]


@pytest.mark.parametrize("in_url", [False, True])
@pytest.mark.parametrize(
    "answer",
    [
        error(401, f"{KEY} is wrong"),
        error(400, f"the schema is bad, {KEY}", param=KEY),
        error(500, "x" * 390 + KEY),
        [delta(content="1"), {"error": KEY}],
        [delta(KEY, content="1")],
        Whole(b"", 307, {"Location": f"/{KEY}"}),
    ],
)
def test_a_secret_is_never_shown(caplog, answer, in_url):
    caplog.set_level(logging.INFO)
    with mock_server(lambda *_: answer) as mock:
        url, key = (mock.url.replace("//", f"//ada:{KEY}@"), None) if in_url else (mock.url, KEY)
        with rabbet.load(url, api_key=key) as model, pytest.raises(rabbet.RabbetError) as caught:
            model.chat().send("Hello", schema=int)
    chain, link = [], caught.value
    while link:
        chain += [repr(link), repr(vars(link)), *traceback.format_exception(link)]
        link = link.__context__
    shown = [*chain, caplog.text, repr(model.backend._connection.address), repr(model.backend.inspect())]
    assert KEY[:8] not in "".join(shown)
    assert mock.headers[0]["Authorization"] == ("Basic YWRhOnNrLW9wZW4tc2VzYW1l" if in_url else f"Bearer {KEY}")


@pytest.mark.parametrize(
    ("url", "key"),
    [
        (f"http://ada:{KEY}/x@127.0.0.1:PORT/v1", None),
        (f"http://127.0.0.1:PORT/{KEY}@127.0.0.1/v1", None),
        (f"http://127.0.0.1:PORT/v1?key={KEY}", None),
        (f"http://ada:{KEY}@127.0.0.1:PORT/v1", "second"),
        (f"http://ada:{KEY}@/v1", None),
        ("http://127.0.0.1:PORT/v1", f"{KEY}\nX-More: 1"),
    ],
)
def test_a_malformed_secret_is_refused_unquoted(url, key):
    with mock_server() as mock, pytest.raises(rabbet.InvalidRequest) as caught:
        rabbet.load(url.replace("PORT", str(mock.server_port)), api_key=key)
    assert KEY not in "".join(traceback.format_exception(caught.value)) and not mock.headers


def test_neither_a_redirect_nor_a_proxy_leads_elsewhere(connect, monkeypatch):
    with mock_server() as elsewhere:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, elsewhere.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        _, model = connect(Whole(b"", 307, {"Location": f"{elsewhere.url}/chat/completions"}), api_key=KEY)
        with pytest.raises(rabbet.BackendError, match=f"redirect to {elsewhere.url}"):
            model.chat().send("Hello")
    assert not elsewhere.headers
