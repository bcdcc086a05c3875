"""Holds a client to the cases in sdks/cases, whose README describes them."""

import json
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import yaml
from support.fakes import recording_prompts
from support.llama_source import template
from support.serving import serving
from support.sse_proxy import proxying
from support.waiting import Brake, until

import rabbet
from rabbet.testing import scripted

CASES = yaml.safe_load((Path(__file__).parents[2] / "sdks/cases/cases.yaml").read_text(encoding="utf-8"))["cases"]


@contextmanager
def running(command):
    """A runner that is a program. Any other kind needs the same three functions."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def write(line):
            process.stdin.write(line.encode() + b"\n")
            process.stdin.flush()

        def outcome():
            line = process.stdout.readline()
            assert line, "the runner has ended"
            return json.loads(line)

        try:
            yield SimpleNamespace(
                start=lambda job: write(json.dumps(job)), cancel=lambda: write("cancel"), outcome=outcome
            )
        finally:
            process.kill()


def check(name, runner):
    case = CASES[name]
    script, settings = case.get("script", []), dict(case.get("server", {}))
    chat_template = template(settings.pop("template")) if "template" in settings else None
    hold_after = settings.pop("hold_after", 5)
    with ExitStack() as stack:
        model = stack.enter_context(
            scripted(script, chat_template=chat_template, context=settings.pop("context", 4096))
        )
        prompts = recording_prompts(model)
        job = _job(case["job"], stack.enter_context(_reached(model, settings, case.get("wire"))))
        if "cancel" in job:
            outcome = _cancelled(model, hold_after, job, runner)
        else:
            runner.start(job)
            outcome = runner.outcome()

    expected = case["expect"]
    assert ("error" in outcome) == ("error" in expected), outcome
    assert _holds(outcome, expected), f"{outcome} does not hold {expected}"
    assert "value" not in expected or _holds(expected["value"], outcome["value"]) or "has" in expected["value"]
    if job["call"] == "stream":
        _check_events(outcome, case.get("partials"), script)
    assert min(len(prompts), len(script)) == case.get("attempts", len(script))  # asking past the script is an error
    place = 0
    for text in case.get("prompt", ()):
        place = prompts[-1].find(text, place)
        assert place >= 0, f"{text!r} is not in its place in {prompts[-1]!r}"


def _job(given, url):
    """With its schemas as text."""
    job = {**given, "url": url}
    if "schema" in job:
        job["schema"] = json.dumps(job["schema"])
    if "tools" in job:
        job["tools"] = [{**tool, "parameters": json.dumps(tool["parameters"])} for tool in job["tools"]]
    return job


@contextmanager
def _reached(model, settings, wire):
    """Gives the base URL. A page of any origin may call it."""
    with ExitStack() as stack:
        if wire == "closed":
            (holder := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{holder.getsockname()[1]}"
        else:
            others = {name: stack.enter_context(scripted([])) for name in settings.pop("models", ())}
            served = rabbet.ModelPool(others) if others else model
            url = stack.enter_context(serving(served, origins=("*",), **settings))
            url = stack.enter_context(proxying(url, wire)) if wire else url
        yield f"{url}/v1"


def _cancelled(model, hold_after, job, runner):
    """The model is held still, so only the client can end the reply."""
    engine, brake, stopped = model.backend._engine, Brake(model, hold_after), threading.Event()

    def submit(request, submit=engine.submit):
        cancel = submit(request)
        return lambda: (cancel(), stopped.set())

    engine.submit = submit
    try:
        runner.start(job)
        if job["cancel"] == "signal":  # A client that leaves may do so before the model is held.
            assert brake.holding.wait(20), "the model was never asked"
            runner.cancel()
        outcome = runner.outcome()
        assert stopped.wait(20), "the server was not told to stop"
    finally:
        brake.release()
    until(lambda: engine.scheduler.is_idle)
    assert 0 < len(brake.batches) <= hold_after + 1
    return outcome


def _holds(seen, expected):
    """An object may hold more than is expected of it, unless nothing is."""
    match expected:
        case {"has": text}:
            return isinstance(seen, str) and text in seen
        case dict() if expected:
            return isinstance(seen, dict) and all(_holds(seen.get(key), each) for key, each in expected.items())
        case list():
            return isinstance(seen, list) and len(seen) == len(expected) and all(map(_holds, seen, expected))
    return seen == expected and isinstance(seen, bool) == isinstance(expected, bool)


def _check_events(outcome, partials, script):
    attempts = [[]]
    for event in outcome.get("events", ()):
        if event["type"] == "retry":
            assert event["attempt"] == len(attempts) and event["reason"]
            attempts.append([])
        else:
            attempts[-1].append(event)

    def of_type(kind, events=attempts[-1]):
        return [event for event in events if event["type"] == kind]

    if reply := outcome.get("reply"):
        channels = {}
        for event in of_type("channel"):
            channels[event["channel"]] = channels.get(event["channel"], "") + event["text"]
        assert "".join(event["text"] for event in of_type("text")) == reply["text"]
        assert channels == reply["channels"]
        assert _holds(
            of_type("tool_call"), [{key: c[key] for key in ("name", "arguments")} for c in reply["tool_calls"]]
        )
    if partials is None:
        return
    assert len(attempts) == len(partials)
    for events, wanted, text in zip(attempts, partials, [*script, ""], strict=False):
        values = [event["value"] for event in of_type("partial", events)]
        remaining = iter(values)
        assert all(value in remaining for value in wanted), f"{values} lacks one of {wanted}"
        whole = json.loads(text[max(0, text.find("{")) :]) if wanted else None
        assert all(wanted and _leads_to(value, whole) for value in values), f"{values} do not all lead to {whole}"


def _leads_to(partial, whole):
    """Whether `partial` is `whole` as far as it was written. Not all clients keep the order of keys."""
    match partial, whole:
        case str(), str():
            return whole.startswith(partial)
        case list(), list():
            return len(partial) <= len(whole) and _only_last_is_open(partial, whole)
        case dict(), dict():
            keys = list(whole)[: len(partial)]
            return partial.keys() == set(keys) and _only_last_is_open(
                *([each[k] for k in keys] for each in (partial, whole))
            )
    return partial == whole


def _only_last_is_open(parts, wholes):
    return not parts or (parts[:-1] == wholes[: len(parts) - 1] and _leads_to(parts[-1], wholes[len(parts) - 1]))
