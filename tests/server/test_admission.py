"""Clients that dawdle or flood, beside one that does neither."""

import json
import random
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import repeat

import httpx
import pytest
from support.requesting import HELLO
from support.serving import serving
from support.waiting import Brake, until

from rabbet._server import body as bodies
from rabbet._server import connection, serve
from rabbet._server.admission import Quota
from rabbet._server.api import HttpError
from rabbet._server.openai import chat
from rabbet.testing import noise, scripted

ROUTE = "/v1/chat/completions"
KEYS = ("greedy", "modest")
BODY = json.dumps({"messages": HELLO}).encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def head(length, key="greedy", route=ROUTE):
    lines = [f"POST {route} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {key}", f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


@contextmanager
def served(model, **settings):
    with model, serving(model, **settings) as url, httpx.Client(base_url=url, verify=False, timeout=60) as client:
        yield client


@contextmanager
def connected(client, sent=b"", source="127.0.0.1"):
    with socket.socket() as peer:
        peer.settimeout(30)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        peer.bind((source, 0))
        peer.connect(("127.0.0.1", client.base_url.port))
        peer.sendall(sent)
        yield peer


def request(key="greedy", **body):
    content = json.dumps({"messages": HELLO, **body}).encode()
    return head(len(content), key) + content


def ask(client, key, **body):
    return client.post(ROUTE, json={"messages": HELLO, **body}, headers={"Authorization": f"Bearer {key}"})


def metrics(client, key="greedy"):
    return client.get("/metrics", headers={"Authorization": f"Bearer {key}"}).text


def holds(client, count, key="greedy"):
    return f"\nrabbet_requests_admitted {count}.0\n" in metrics(client, key)


def until_closed(peer, trickle=b""):
    """All that the server sends, while it gets `trickle` again and again."""
    received, deadline = b"", time.monotonic() + 20
    with suppress(ConnectionError):
        while True:
            assert time.monotonic() < deadline
            if not select.select([peer], [], [], 0.02)[0]:
                peer.sendall(trickle)
            elif piece := peer.recv(1 << 16):
                received += piece
            else:
                break
    return received


@pytest.mark.parametrize(
    ("sent", "trickle", "limit", "answer"),
    [
        (b"", b"", "header_timeout", b""),
        (b"GET /health HTTP/1.1\r\nX: ", b"x", "header_timeout", b""),
        (HEALTH + b"GET /health HTTP/1.1\r\nX: ", b"x", "header_timeout", b"HTTP/1.1 200"),
        (head(9999, "wrong"), b" ", "header_timeout", b"HTTP/1.1 401"),
        (head(9999, route="/absent"), b" ", "header_timeout", b"HTTP/1.1 404"),
        (head(9999), b" ", "body_timeout", b"HTTP/1.1 408"),
        (HEALTH, b"", "idle_timeout", b"HTTP/1.1 200"),
    ],
)
def test_a_connection_that_keeps_the_server_waiting_is_closed(sent, trickle, limit, answer):
    limits = dict.fromkeys(["header_timeout", "body_timeout", "idle_timeout"], 600) | {limit: 0.3}
    with served(noise(), api_keys=KEYS, **limits) as client, connected(client, sent) as peer:
        assert until_closed(peer, trickle)[:12] == answer


def test_a_steady_upload_and_a_long_reply_outlast_the_limits(monkeypatch):
    monkeypatch.setattr(bodies, "MIN_RATE", 10)
    brake = Brake(model := scripted(["Fine."]), free=0)
    limits = dict.fromkeys(["header_timeout", "body_timeout", "idle_timeout", "write_timeout"], 0.6)
    with served(model, **limits) as client, connected(client, head(len(BODY) + 400)) as peer:
        for piece in [*[b" " * 20] * 20, BODY]:
            peer.sendall(piece)
            assert not select.select([peer], [], [], 0.04)[0]
        assert brake.holding.wait(30) and not select.select([peer], [], [], 0.8)[0]
        brake.release()
        assert b'"content": "Fine."' in until_closed(peer)


def test_slow_senders_are_not_admitted():
    with served(scripted(repeat("Fine.")), queue=2) as client, ExitStack() as stack:
        slow = [stack.enter_context(connected(client, head(len(BODY)) + BODY[:5])) for _ in range(6)]
        assert holds(client, 0) and ask(client, "any").is_success
        slow[0].sendall(BODY[5:])
        assert slow[0].recv(12) == b"HTTP/1.1 200"


def test_one_client_s_unfinished_bodies_are_bounded_and_leave_room_for_others(monkeypatch):
    monkeypatch.setattr("rabbet._server.admission.MAX_BODY", 1000)
    with served(scripted(repeat("Fine.")), queue=2, api_keys=KEYS) as client, ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(connected(client, head(2000) + b" " * 1000))
        until(lambda: ask(client, "greedy").status_code == 429)
        assert ask(client, "modest").is_success
        stack.close()
        until(lambda: ask(client, "greedy").is_success)


@pytest.mark.parametrize(("timeout", "admitted"), [(600, 1), (0.3, 0)])
def test_an_unread_response_stays_admitted_until_the_client_is_dropped(monkeypatch, timeout, admitted):
    monkeypatch.setattr(connection, "MIN_RATE", 1 << 40)
    monkeypatch.setattr(chat, "write_logprobs", lambda _: ["x" * (16 << 20)])
    with (
        served(noise(), write_timeout=timeout) as client,
        connected(client, request(logprobs=True, max_tokens=1)) as peer,
    ):
        assert peer.recv(12) == b"HTTP/1.1 200"
        until(lambda: holds(client, admitted))
        assert admitted or len(until_closed(peer)) < 16 << 20


@pytest.mark.parametrize("sent", [b"", b"POST ", head(99), HEALTH], ids=["silent", "headers", "body", "idle"])
def test_surplus_connections_give_way_to_replies_and_newcomers(monkeypatch, sent):
    monkeypatch.setattr(serve, "connection_limit", lambda _: 8)
    brake = Brake(model := scripted(repeat("Fine.")), free=0)
    limits = dict.fromkeys(["header_timeout", "body_timeout", "idle_timeout"], 600)
    with served(model, **limits) as client, ExitStack() as stack:
        answered = stack.enter_context(connected(client, request()))
        assert brake.holding.wait(30)
        flood = [stack.enter_context(connected(client, sent)) for _ in range(30)]
        until_closed(flood[0])
        brake.release()
        assert answered.recv(12) == b"HTTP/1.1 200" and ask(client, "any").is_success


def test_of_a_burst_of_connections_the_oldest_give_way(monkeypatch):
    monkeypatch.setattr(serve, "connection_limit", lambda _: 2)
    with served(scripted([]), header_timeout=600) as client, ExitStack() as stack:
        *_, last_dropped, older, newer = [stack.enter_context(connected(client)) for _ in range(12)]
        until_closed(last_dropped)
        for peer in (older, newer):
            peer.sendall(HEALTH)
            assert peer.recv(12) == b"HTTP/1.1 200"


def test_surplus_connections_are_taken_from_the_address_with_the_most(monkeypatch):
    monkeypatch.setattr(serve, "connection_limit", lambda _: 8)
    with served(scripted(["Fine."])) as client, ExitStack() as stack:
        oldest = stack.enter_context(connected(client, head(len(BODY))))
        try:
            flood = [stack.enter_context(connected(client, source="127.0.0.2")) for _ in range(30)]
        except OSError:
            pytest.skip("this system's loopback has one address")
        until_closed(flood[20])
        oldest.sendall(BODY)
        assert oldest.recv(12) == b"HTTP/1.1 200"


def test_one_client_may_fill_the_queue_and_another_still_gets_in():
    brake = Brake(model := noise(), free=0)
    with served(model, queue=6, api_keys=KEYS) as client, ThreadPoolExecutor(9) as pool:
        admitted = [pool.submit(ask, client, "greedy", max_tokens=1) for _ in range(6)]
        until(lambda: holds(client, 6))
        admitted += [pool.submit(ask, client, "modest", max_tokens=1) for _ in range(3)]
        until(lambda: holds(client, 3, "modest"))
        assert [ask(client, key).status_code for key in KEYS] == [429, 429]
        brake.release()
        assert all(each.result().is_success for each in admitted)


@pytest.mark.parametrize("header", ["User-Agent", "Authorization", "X-Forwarded-For"])
def test_on_loopback_without_keys_one_program_s_flood_leaves_room_for_another(header):
    def post(**headers):
        return client.post(ROUTE, json={"messages": HELLO, "max_tokens": 1}, headers=headers)

    brake = Brake(model := noise(), free=0)
    with served(model, queue=2) as client, ThreadPoolExecutor(3) as pool:
        admitted = [pool.submit(post) for _ in range(2)]
        until(lambda: holds(client, 2))
        admitted.append(pool.submit(post, **{header: "another"}))
        until(lambda: admitted[-1].done() or holds(client, 3))
        assert post().status_code == 429
        brake.release()
        assert all(each.result().is_success for each in admitted)


def test_clients_that_never_let_up_end_with_equal_shares_of_a_bounded_queue():
    rng, quota, held = random.Random(0), Quota(24, "full"), []
    for clients in ("a", "ab", "abc", "abcdef"):
        for _ in range(300):
            if held:
                quota.release(held.pop(rng.randrange(len(held))), 1)
            for client in clients:  # the first is always the quickest to ask
                with suppress(HttpError):
                    while True:
                        quota.take(client, 1)
                        held.append(client)
            assert quota.held.total() == len(held) <= 48
        assert min(quota.held[client] for client in clients) == 24 // len(clients)
        assert quota.held.total() <= 26


@contextmanager
def slow_starts(model):
    """A list that gains an entry as each reply with a regex begins to be prepared, which lasts to the end."""
    start, begun, done = model.backend.start, [], threading.Event()

    def slow(turn, queue):
        if turn.options.regex:
            begun.append(1)
            assert done.wait(60)
        start(turn, queue)

    model.backend.start = slow
    try:
        yield begun
    finally:
        done.set()


@pytest.mark.parametrize(("keys", "running"), [((), 7), (KEYS, 4)])
def test_slow_grammars_with_many_choices_leave_threads_for_others(keys, running):
    with served(model := noise(), queue=8, api_keys=keys) as client, ExitStack() as stack, slow_starts(model) as begun:
        for _ in range(7):
            stack.enter_context(connected(client, request(regex="a", n=16)))
        until(lambda: holds(client, 7) and len(begun) >= running)
        assert ask(client, "modest", max_tokens=3).is_success
        assert len(begun) == running


def test_hanging_up_does_not_release_a_request_whose_work_goes_on():
    with served(model := noise(), queue=2, api_keys=KEYS) as client:
        with slow_starts(model) as begun:
            with connected(client, request(regex="a", n=16)), connected(client, request(regex="a", n=16)):
                until(lambda: len(begun) == 2)
            until(lambda: 'status="499"} 2.0' in metrics(client))
            assert [ask(client, key, max_tokens=1).status_code for key in KEYS] == [429, 200]
        until(lambda: holds(client, 0))
        assert len(begun) == 2


def test_a_flood_of_long_replies_does_not_keep_another_client_from_the_engine():
    brake = Brake(model := noise(context=4096), free=0)
    with served(model, api_keys=KEYS) as client, ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(connected(client, request(regex="[a-z]{900}", n=16)))
        until(lambda: holds(client, 4) and brake.holding.is_set())
        engine = model.backend._engine
        submit, names = engine.submit, []
        engine.submit = lambda asked: (names.append(asked.owner.client), submit(asked))[-1]
        modest = stack.enter_context(connected(client, request("modest", max_tokens=2)))
        until(lambda: "key 1" in names)
        brake.release()
        assert modest.recv(12) == b"HTTP/1.1 200"
        assert "rabbet_replies_total{" not in metrics(client)
