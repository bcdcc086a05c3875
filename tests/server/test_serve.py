import asyncio
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat
from pathlib import Path

import httpx
import pytest
from support.serving import serving

import rabbet
from rabbet._cli.app import dispatch
from rabbet._server import serve
from rabbet.testing import scripted

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SOAK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "soak"))

# The real command, on a model that dawdles over a reply until a line on standard input hurries it.
PROGRAM = """
import itertools, os, threading
import rabbet, rabbet.testing
from rabbet._cli.main import main

model, hurry = rabbet.testing.scripted(itertools.repeat("la" * 150)), threading.Event()
runtime = model.backend._engine.runtime
runtime.decode = lambda feeds, decode=runtime.decode: (hurry.wait(0.2), decode(feeds))[1]
threading.Thread(target=lambda: (os.read(0, 1), hurry.set()), daemon=True).start()
rabbet.load = lambda *_, **__: model
"""


@contextmanager
def running(*flags, prepare=""):
    command = [sys.executable, "-c", f"{PROGRAM}{prepare}\nmain()", "serve", "fake.gguf", "--port", "0", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1].removesuffix("/v1")
            with httpx.Client(base_url=url, timeout=60, verify=False) as client:
                yield server, client
        finally:
            server.kill()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def holds(client, count):
    return f"\nrabbet_requests_admitted {count}.0\n" in client.get("/metrics").text


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port))


def refuses(client):
    try:
        connect(client).close()
    except ConnectionError:
        return True
    return False


def events(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@contextmanager
def two_replies_under_way(client):
    """The lines of a streamed one, and the future of a whole one."""
    with ThreadPoolExecutor() as pool, client.stream("POST", CHAT, json=HELLO | {"stream": True}) as streamed:
        whole = pool.submit(client.post, CHAT, json=HELLO)
        wait_for(lambda: holds(client, 2))
        yield streamed.iter_lines(), whole


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_replies_finish_and_admits_no_more(sent):
    with running() as (server, client), two_replies_under_way(client) as (lines, whole):
        server.send_signal(sent)
        wait_for(lambda: refuses(client))
        server.stdin.close()
        assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events(lines)) == "la" * 150
        assert whole.result().json()["choices"][0]["message"]["content"] == "la" * 150
        assert (server.wait(60), server.stderr.read()) == (0, "")


def test_replies_that_outlast_the_drain_end_in_errors():
    with running("--drain", "0.2") as (server, client), two_replies_under_way(client) as (lines, whole):
        server.terminate()
        assert events(lines)[-1]["error"]["type"] == whole.result().json()["error"]["type"] == "server_error"
        assert server.wait(60) == 1
        assert server.stderr.read() == "rabbet: the 0.2 s of --drain ran out; requests cut short: 2\n"


def test_a_second_signal_ends_it_at_once():
    with running("--drain", "600") as (server, client), client.stream("POST", CHAT, json=HELLO | {"stream": True}):
        server.terminate()
        wait_for(lambda: refuses(client))
        server.terminate()
        assert server.wait(60) == 128 + signal.SIGTERM


def test_unfinished_requests_do_not_hold_the_drain():
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n".encode()
    with running("--drain", "600") as (server, client), connect(client), connect(client) as one, connect(client) as two:
        one.sendall(head)
        two.sendall(head + b'\r\n{"messages"')
        assert client.get("/health").status_code == 200
        server.terminate()
        assert (server.wait(60), server.stderr.read()) == (0, "")


def test_an_unexpected_error_is_logged_without_the_prompt_or_the_key():
    prepare = """
import logging
from rabbet._server.metrics import Metrics

def faulty_chat(*_, messages, **__):
    logging.getLogger("pillow").error("could not read %s", messages)
    raise TypeError(str(messages))

def faulty_render(_):
    prompt = "Hello"
    try:
        raise KeyError(prompt)
    except KeyError as error:
        raise ExceptionGroup(prompt, [ValueError(prompt)]) from error

model.chat, Metrics.render = faulty_chat, faulty_render
"""
    with running("--api-key", "s3cret", prepare=prepare) as (server, client):
        client.headers["Authorization"] = "Bearer s3cret"
        assert client.post(CHAT, json=HELLO).status_code == client.get("/metrics").status_code == 500
        server.terminate()
        log = server.stderr.read()
    for part in (
        "pillow",
        "TypeError",
        "in faulty_chat",
        "ExceptionGroup",
        "ValueError",
        "KeyError",
        "in faulty_render",
    ):
        assert part in log
    assert "Hello" not in log and "s3cret" not in log


@pytest.fixture
def settings_for(monkeypatch):
    """Runs the command up to where it would serve."""
    served = []
    monkeypatch.delenv("RABBET_API_KEY", raising=False)
    monkeypatch.setattr(rabbet, "load", lambda *_, **__: None)
    monkeypatch.setattr(serve, "serve", lambda _, settings, __, announce: (served.append(settings), announce()))
    return lambda *flags, model="fake.gguf": dispatch(["serve", model, "--port", "0", *flags]) or served.pop()


def test_flags_reach_the_settings(settings_for, monkeypatch):
    monkeypatch.setenv("RABBET_API_KEY", "from-outside")
    assert settings_for().api_keys == ("from-outside",)
    origins = ["--allow-origin", "http://localhost:5173/", "--allow-origin", "tauri://localhost"]
    settings = settings_for(*origins, "--allow-host=LLM", "--api-key=k", "--queue=3", "--drain=1.5", "--name=owl")
    assert settings.origins == ("http://localhost:5173", "tauri://localhost") and "llm" in settings.hosts
    assert (settings.api_keys, settings.queue, settings.drain, settings.name) == (("k",), 3, 1.5, "owl")
    assert (settings.store, settings_for("--store=2").store) == (128 << 20, 2 << 20)


def test_several_keys_come_from_flags_files_or_the_variable(settings_for, monkeypatch, tmp_path):
    monkeypatch.setenv("RABBET_API_KEY", "a,b\r\n\nc\n")
    monkeypatch.setenv("RABBET_METRICS_KEY", "m")
    assert (settings_for().api_keys, settings_for().metrics_key) == (("a,b", "c"), "m")
    (file := tmp_path / "keys").write_bytes("\ufeff# Zoë's\r\nada\r\n\r\n  bo \nx".encode())
    assert settings_for(f"--api-key-file={file}").api_keys == ("ada", "bo", "x")
    settings = settings_for("--api-key=x", "--api-key=y", f"--api-key-file={file}", "--metrics-key=n")
    assert (settings.api_keys, settings.metrics_key) == (("x", "y", "ada", "bo"), "n")
    assert "ada" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "cannot read"), ("# none yet\n", "holds no key"), ("k\ns3cret ada\n", "line 2 of")]
)
def test_a_bad_key_file_does_not_open_the_server(settings_for, capsys, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "keys").write_text(text)
    assert settings_for(f"--api-key-file={tmp_path / 'keys'}") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and "s3cret" not in line


def test_the_words_of_a_passphrase_do_not_become_keys(settings_for, monkeypatch, capsys):
    monkeypatch.setenv("RABBET_API_KEY", "correct horse")
    assert settings_for() == 1
    assert "holds a space" in capsys.readouterr().err


def test_a_flood_of_connections_leaves_files_for_others():
    prepare = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200))"
    with running(prepare=prepare) as (server, client), ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(connect(client))
        assert client.get("/health").is_success and client.get("/").is_success
        server.terminate()
        assert (server.wait(60), server.stderr.read()) == (0, "")


def test_the_name_is_never_a_path(settings_for, tmp_path):
    (tmp_path / "owl-1.5b").mkdir()
    names = {tmp_path / "owl-1.5b.gguf": "owl-1.5b", tmp_path / "owl-1.5b": "owl-1.5b", "a/owl:Q8_0": "a/owl:Q8_0"}
    assert {model: settings_for(model=os.fspath(model)).name for model in names} == names


@pytest.mark.parametrize(("loopback", "flags", "warned"), [(True, [], 0), (False, [], 1), (False, ["--api-key=k"], 0)])
def test_an_open_server_beyond_loopback_warns(settings_for, monkeypatch, capsys, loopback, flags, warned):
    if not loopback:
        monkeypatch.setattr(serve, "is_loopback", lambda _: False)
    settings = settings_for(*flags)
    assert (settings.loopback, bool(settings.hosts)) == (loopback, loopback)
    assert capsys.readouterr().err.count("Warning: anyone") == warned


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--api-key=", "--api-key is empty"),
        ("--api-key=s3cret\r", "a line ending"),
        ("--api-key=\ufeffs3cret", "BOM"),
        ("--allow-origin=localhost:5173", "not an origin"),
        ("--allow-host=http://llm", "not a host name"),
        ("--metrics-key=", "--metrics-key is empty"),
        ("--queue=0", "--queue"),
        ("--store=-1", "--store"),
        ("--drain=-1", "--drain"),
        ("--drain=nan", "--drain"),
        ("--name= ", "--name"),
    ],
)
def test_a_bad_flag_is_refused_in_one_line(settings_for, capsys, flag, cause):
    assert settings_for(flag) in (1, 2)
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and "s3cret" not in line


def test_an_empty_key_in_the_environment_does_not_open_the_server(settings_for, monkeypatch, capsys):
    monkeypatch.setenv("RABBET_API_KEY", "")
    assert settings_for() == 1
    assert "RABBET_API_KEY is empty" in capsys.readouterr().err


def test_a_short_soak_finds_no_fault():
    with scripted(repeat("")) as model, serving(model) as url:
        report = asyncio.run(SOAK["soak"](url, lambda: 1, requests=80, clients=16))
    assert report["passed"], report
    assert (report["statuses"][200], sum(report["statuses"].values()), report["abandoned"]) == (64, 72, 8)


def test_the_soak_sees_a_mixed_up_reply():
    def seen(*texts, prompt_tokens=9):
        choices = [{"index": index, "text": text} for index, text in enumerate(texts)]
        return bool(SOAK["mix_up"]([{"choices": choices, "usage": {"prompt_tokens": prompt_tokens}}], "Z1Z", 2, 9))

    assert not seen("Z1Z", "Z1Z")
    assert seen("Z1Z") and seen("Z1Z", "Z11Z") and seen("Z1Z", "Z1Z Z2Z") and seen("Z1Z", "Z1Z", prompt_tokens=8)
