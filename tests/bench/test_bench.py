import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from typing import get_args

import psutil
import pytest
from support.serving import serving

from rabbet import testing
from rabbet._bench.client import Server, read_server
from rabbet._bench.race import connected, race, race_cases
from rabbet._bench.report import row_json
from rabbet._bench.workloads import Case, Name, workload
from rabbet._core.errors import InvalidRequest, RequestFailed

BENCH = [sys.executable, "-m", "rabbet", "bench"]
SOME_TEXT = (200, {"choices": [{"message": {"content": "Hi"}}], "usage": {"completion_tokens": 5}})
# `rabbet bench`, whose own `rabbet serve` loads a fake model once it has been given the right options.
FAKE_SERVE = """
import rabbet, rabbet._cli.main
rabbet.load = lambda _, **given: (given["threads"], given["context"]) == (1, 1024) and rabbet.testing.noise()
rabbet._cli.main.main()
"""
FAKE_BENCH = f"""
import sys, rabbet._bench.race, rabbet._cli.main
rabbet._bench.race.RABBET_SERVE = (sys.executable, "-c", {FAKE_SERVE!r}, "serve")
rabbet._cli.main.main()
"""


@contextmanager
def rival(answer):
    """A server whose status and JSON come from `answer(body, headers)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def test_every_gold_answer_fits_its_schema():
    for case in workload("records") + workload("clients") + workload("document"):
        _, gold = case.check.args
        free_text = {"summary": "Fine."} if "stars" in gold else {}
        tally = case.check({"content": json.dumps(gold | free_text)})
        assert tally["valid"] == 1 and tally["right"] == tally["fields"] > 0
    for case in workload("calls") + workload("agent"):
        _, gold = case.check.args
        arguments = json.dumps({"subject": "Hi", "body": "Hello", **gold["arguments"]})
        tally = case.check({"tool_calls": [{"function": {"name": gold["name"], "arguments": arguments}}]})
        assert tally["valid"] == 1 and tally["right"] == tally["fields"] > 0


def test_wrong_answers_lose_their_fields():
    record, call = workload("records")[0], workload("calls")[0]
    gold = record.check.args[1]
    assert record.check({"content": json.dumps(gold | {"nights": 9})}) == {"valid": 1, "fields": 6, "right": 5}
    for content in (json.dumps(gold | {"room": "attic"}), "{", None):
        assert record.check({"content": content}) == {"valid": 0, "fields": 6, "right": 0}
    for calls in (None, [{"function": {"name": "get_forecast", "arguments": "{}"}}]):
        assert call.check({"tool_calls": calls}) == {"valid": 0, "fields": 4, "right": 0}


def test_a_rewrite_that_changes_nothing_is_not_all_right():
    for case in workload("rewrite") + workload("file"):
        tally = case.check({"content": case.body["messages"][0]["content"]})
        assert 0.7 * tally["fields"] < tally["right"] < tally["fields"]


def test_no_request_comes_twice():
    bodies = [json.dumps(case.body) for name in get_args(Name) for case in workload(name)]
    assert len(set(bodies)) == len(bodies)


def test_chats_take_turns_and_only_later_turns_are_timed():
    cases = workload("chats")
    assert [case.timed for case in cases] == [False] * 8 + [True] * 16
    for chat in range(8):
        for before, after in pairwise(case.body["messages"] for case in cases[chat::8]):
            assert after[: len(before)] == before and len(after) == len(before) + 2


def test_each_of_the_agents_prompts_adds_the_right_call_and_its_result():
    cases = workload("agent")
    assert len(cases) == 10
    for before, after in pairwise(cases):
        *history, call, result = after.body["messages"]
        tally = before.check(call)
        assert history == before.body["messages"] and tally["right"] == tally["fields"]
        assert result["tool_call_id"] == call["tool_calls"][0]["id"] and json.loads(result["content"])


def test_a_slow_reply_does_not_hold_up_the_next_request():
    last, overtaken = threading.Event(), []

    def answer(body, _):
        if body.get("user") == 0:
            overtaken.append(last.wait(30))
        elif body.get("user") == 4:
            last.set()
        return SOME_TEXT

    with rival(answer) as url, connected([Server("other", url)]) as clients:
        result = race_cases(clients, [Case({"user": number}) for number in range(5)], "tokens", 2)["other"]
    assert overtaken == [True] and len(result.answers) == result.tally["requests"] == 5


@pytest.mark.parametrize("name", get_args(Name))
def test_rabbet_takes_every_workload(name):
    requests = sum(case.timed for case in workload(name, 1))
    with testing.noise() as model, serving(model) as url, connected([Server("rabbet", f"{url}/v1")]) as clients:
        result = race(clients, name, 1)["rabbet"]
    assert (result.refusal, result.tally["requests"]) == (None, requests)


def test_servers_read_the_same_requests_and_take_turns_to_go_first():
    seen = []
    with (
        rival(lambda body, _: seen.append(body) or SOME_TEXT) as url,
        connected([Server("rabbet", url, "a"), Server("other", url, "b")]) as clients,
    ):
        row = race(clients, "prose", 3)
    assert "".join(body.pop("model") for body in seen) == "ab" + "abbaab"
    assert seen[::2] == seen[1::2] and seen[-1]["include_schema_in_prompt"] is False
    assert seen[-1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert row["other"].tally["tokens"] == 15
    row["rabbet"].seconds, row["other"].seconds = 2, 5
    assert row_json(row)["speedup"] == {"other": 2.5}


def test_a_strict_server_gets_standard_fields_and_its_key(monkeypatch):
    def answer(body, headers):
        accepted = "include_schema_in_prompt" not in body and headers["Authorization"] == "Bearer sesame"
        return SOME_TEXT if accepted and body["model"] == "a:b" else (400, {"error": {"message": "not sesame"}})

    monkeypatch.setenv("RIVAL_KEY", "sesame")
    with rival(answer) as url:
        with connected([read_server(f"{url}/,model=a:b,key=RIVAL_KEY")]) as clients:
            assert [result.tally["tokens"] for result in race(clients, "prose", 1).values()] == [5]
        with (
            pytest.raises(RequestFailed, match=r"HTTP 400 not \.\.\.$"),
            connected([read_server(f"{url},key=RIVAL_KEY")]),
        ):
            pass


@pytest.mark.parametrize("name", ["clients", "chats"])
@pytest.mark.parametrize("reply", [[], {"choices": []}, {"choices": [{"message": None}]}])
def test_a_malformed_reply_is_a_refusal(name, reply):
    with (
        rival(lambda body, _: SOME_TEXT if len(body["messages"]) == 1 else (200, reply)) as url,
        connected([Server("other", url)]) as clients,
    ):
        assert race(clients, name, 1)["other"].refusal == "the reply is not a chat completion"


@pytest.mark.parametrize(
    "text", ["", "here:80", "http://", "http://a:port", "http://a,mode=b", "http://a,key=UNSET_KEY"]
)
def test_a_malformed_server_is_refused(text):
    with pytest.raises(InvalidRequest):
        read_server(text)


def test_the_table_has_rates_ratios_and_refusals(smollm):
    def answer(body, _):
        return (500, {"error": {"message": "no [/schemas] here"}}) if "response_format" in body else SOME_TEXT

    with rival(answer) as url:
        flags = ["--only=records", "--only=prose", "--size=1", "--threads=1", "--context=1024", f"--against={url}"]
        command = [sys.executable, "-c", FAKE_BENCH, "bench", smollm, *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    _, records, validity, prose, *memory = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, "")
    assert records.endswith("refused: HTTP 500 no [/schemas] here") and "/4 valid" in validity
    assert "(rabbet " in prose and (sys.platform != "linux" or memory[0].endswith(" MiB"))


def test_a_workload_that_rabbet_refuses_fails_the_command(smollm):
    command = [*BENCH, smollm, "--only=document", "--threads=1", "--context=512"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (1, "rabbet: the model refused document: give a longer --context\n")
    assert "refused: HTTP 400" in done.stdout


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_server_too(smollm, ending):
    asked = threading.Semaphore(0)
    with (
        rival(lambda *_: asked.release() or SOME_TEXT) as url,
        subprocess.Popen([*BENCH, smollm, "--threads=1", f"--against={url}"]) as bench,
    ):
        assert asked.acquire(timeout=60)
        while bench.poll() is None and not (children := psutil.Process(bench.pid).children()):
            time.sleep(0.05)
        time.sleep(0.3)
        bench.send_signal(ending)
    assert bench.returncode == 130 and not children[0].is_running()
