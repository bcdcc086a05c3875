"""The server with several clients, slow ones and a faltering engine."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from support.fakes import runtime_of
from support.requesting import CALL, HELLO, TIDE
from support.serving import serving
from support.waiting import Brake, until

from rabbet._schemas import compiler
from rabbet._server.openai import chat
from rabbet.testing import noise, scripted

ROUTE = "/v1/chat/completions"
WORDS = ["walrus", "lantern", "cobalt", "meadow"]


def ask(url, **body):
    return httpx.post(
        url + ROUTE, json={"messages": HELLO, **body}, timeout=60, verify=False
    )  # certificates load slowly


@contextmanager
def unread(url, **body):
    """A request whose response nobody reads. The client hangs up at the end."""
    content = json.dumps({"messages": HELLO, **body})
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", httpx.URL(url).port))
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall((head + content).encode())
        yield


def sequences(model):
    engine = model.backend._engine
    return [*engine.scheduler.running, *engine.scheduler.waiting]


def cancels(model):
    """Gains an event for each request that the engine is given, which is set when that is cancelled."""
    events, engine = [], model.backend._engine
    submit = engine.submit

    def recording(request):
        events.append((cancel := submit(request)).__self__)
        return cancel

    engine.submit = recording
    return events


def test_threads_and_then_clients_each_get_their_own_word(model):
    def messages(word):
        shots = [("user", "Repeat: pebble"), ("assistant", "pebble"), ("user", f"Repeat: {word}")]
        return [{"role": role, "content": content} for role, content in shots]

    options = {"temperature": 0, "regex": "|".join(WORDS)}
    with ThreadPoolExecutor(4) as pool, serving(model) as url:
        replies = list(pool.map(lambda word: model.chat(messages=messages(word)).send(**options), WORDS))
        bodies = list(pool.map(lambda word: ask(url, messages=messages(word), **options).json(), WORDS))
    assert [(reply.text, reply.finish_reason) for reply in replies] == [(word, "stop") for word in WORDS]
    assert [body["choices"][0]["message"]["content"] for body in bodies] == WORDS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "mid-reply"])
def test_a_hang_up_stops_work_within_one_batch(stage, stream):
    model = noise()
    brake, cancelled = Brake(model, free=3 if stage == "mid-reply" else 0), cancels(model)
    prompt = [{"role": "user", "content": "x" * (2000 if stage == "prefill" else 1)}]
    with serving(model) as url, ThreadPoolExecutor(1) as pool:
        if stage == "queued":
            ahead = pool.submit(ask, url, max_tokens=1)
            assert brake.holding.wait(30)
        with unread(url, messages=prompt, regex="[a-z]{900}", stream=stream):
            until(lambda: brake.holding.is_set() and len(cancelled) == 1 + (stage == "queued"))
        assert cancelled[-1].wait(30)
        before = len(brake.batches)
        brake.release()
        until(lambda: len(brake.batches) > before and not sequences(model))
        assert stage != "queued" or ahead.result().is_success
        assert len(brake.batches) == before + 1
        assert len(ask(url, regex="[a-z]{40}").json()["choices"][0]["message"]["content"]) == 40


@pytest.mark.parametrize("stage", ["queued", "prefill", "held back"])
def test_keep_alives_flow_while_the_engine_stalls(stage):
    model = scripted(["Ahead."] * (stage == "queued") + ["Wait.\n" + CALL])
    brake = Brake(model, free=9 if stage == "held back" else 0)
    request = {"messages": HELLO, "tools": [TIDE], "stream": True}
    with serving(model, keep_alive=0.02) as url, ThreadPoolExecutor(1) as pool:
        if stage == "queued":
            pool.submit(ask, url)
            assert brake.holding.wait(30)
        with httpx.stream("POST", url + ROUTE, json=request, verify=False) as response:
            lines, comments = response.iter_lines(), 0
            while comments < 3:
                comments += next(lines).startswith(":") and brake.holding.is_set()
            brake.release()
            rest = "".join(lines)
    assert '"name": "tide"' in rest and rest.endswith("[DONE]")


def test_a_failure_mid_stream_is_an_error_event_and_the_next_request_works():
    model = scripted(["abcdef", "Fine."])
    runtime = runtime_of(model)
    decode = runtime.decode
    runtime.decode = lambda feeds: 1 / 0 if len(runtime.batches) == 3 else decode(feeds)
    with serving(model) as url:
        completions, seen = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions, []
        with pytest.raises(openai.APIError, match="generation failed"):
            for chunk in completions.create(model="any", messages=HELLO, stream=True):
                seen += chunk.choices
        assert "".join(choice.delta.content for choice in seen) == "abc" and not any(c.finish_reason for c in seen)
        runtime.decode = decode
        assert completions.create(model="any", messages=HELLO).choices[0].message.content == "Fine."


def test_a_full_queue_answers_429_until_a_place_is_free():
    model = noise()
    brake, submitted = Brake(model, free=0), cancels(model)
    with serving(model, queue=2) as url, ThreadPoolExecutor(2) as pool:
        held = [pool.submit(ask, url, max_tokens=1) for _ in range(2)]
        until(lambda: len(submitted) == 2)
        refused = ask(url)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert httpx.get(f"{url}/health", verify=False).is_success
        brake.release()
        assert all(each.result().is_success for each in held) and ask(url, max_tokens=1).is_success


def test_requests_that_outgrow_the_cache_wait_and_all_finish():
    with serving(noise(context=300)) as url, ThreadPoolExecutor(6) as pool:
        bodies = pool.map(lambda _: ask(url, regex="[a-z]{200}").json(), range(6))
        assert [len(body["choices"][0]["message"]["content"]) for body in bodies] == [200] * 6


def test_slow_schemas_stall_nobody_else(monkeypatch):
    compile_, waiting, done = compiler.compile, [], threading.Event()
    monkeypatch.setattr(compiler, "compile", lambda root: (waiting.append(1), done.wait(30), compile_(root))[-1])
    with serving(noise()) as url, ThreadPoolExecutor(40) as pool:
        slow = [pool.submit(ask, url, json_schema={"const": f"slow {n}"}) for n in range(40)]
        until(lambda: len(waiting) == 40)
        assert ask(url, max_tokens=3).is_success and not any(each.done() for each in slow)
        done.set()
        assert all(each.result().is_success for each in slow)


def test_a_response_that_is_slow_to_encode_stalls_nobody_else(monkeypatch):
    encoding, done = threading.Event(), threading.Event()
    monkeypatch.setattr(chat, "write_logprobs", lambda _: (encoding.set(), done.wait(30), [])[-1])
    with serving(noise()) as url, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(ask, url, logprobs=True, max_tokens=3)
        assert encoding.wait(30)
        assert ask(url, max_tokens=3).is_success and not slow.done()
        done.set()
        assert slow.result().is_success


def test_a_reader_who_stalls_holds_up_nobody_and_is_dropped(monkeypatch):
    monkeypatch.setattr("rabbet._server.connection.MIN_RATE", 1 << 40)
    flood = {"regex": "[a-z]{400}", "n": 16, "logprobs": True, "top_logprobs": 20, "stream": True}
    with serving(noise(context=8192), write_timeout=0.5) as url, unread(url, **flood):
        assert ask(url, max_tokens=3).is_success
        until(lambda: 'status="499"' in httpx.get(f"{url}/metrics", verify=False).text)
